"""Removing temporary files even when their owner is killed.

A small process waits for the owner to end. This file is its script too, so it imports only the standard library.
"""

import glob
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

LOOK_SECONDS = 1.0
SWEEPS = 5  # workers outlive their owner a little: they may still write, and on Windows they lock what they have open


class Sweeper:
    """Whatever starts with one of `prefixes` is removed by `close`, or else when this process ends."""

    def __init__(self, *prefixes: os.PathLike[str]) -> None:
        self._prefixes, self._process = [os.path.abspath(prefix) for prefix in prefixes], None
        command = [sys.executable, "-I", "-S", __file__, *self._prefixes]
        try:  # outside our process group and console, which are often ended as one
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            logging.getLogger("h3_pool").warning("If this process is killed, %s will stay: %s", prefixes[0], error)

    def close(self) -> None:
        sweep(self._prefixes)
        if self._process is not None:
            with self._process as process:
                process.kill()


def sweep(prefixes: Iterable[str]) -> None:
    for path in (path for prefix in prefixes for path in glob.glob(f"{glob.escape(prefix)}*")):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(path)


def _outlive_owner() -> None:
    """The pipe closes as the owner ends, unless it has forked. Where it can fork, an orphan gets a new parent."""
    parent, pipe = os.getppid(), threading.Thread(target=os.read, args=(0, 1), daemon=True)
    pipe.start()
    while pipe.is_alive() and os.getppid() == parent:
        pipe.join(LOOK_SECONDS)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all of a service's processes
    _outlive_owner()
    for _ in range(SWEEPS):
        sweep(sys.argv[1:])
        time.sleep(LOOK_SECONDS)
