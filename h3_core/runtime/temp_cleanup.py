"""Removing temporary files even when the process that made them, their owner, is killed.

A small watcher process waits for the owner to end. This file is also the watcher's script, so it imports only the
standard library.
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

POLL_SECONDS = 1.0
# The watcher sweeps several times, because workers outlive the owner a little. They may still write, and on Windows a
# file that they have open cannot be removed.
SWEEPS = 5


class Sweeper:
    """Removes every path that starts with one of `prefixes`, on `close` or else when this process ends."""

    def __init__(self, *prefixes: os.PathLike[str]) -> None:
        self._prefixes = [os.path.abspath(prefix) for prefix in prefixes]
        self._process = None
        command = [sys.executable, "-I", "-S", __file__, *self._prefixes]
        try:
            # The watcher stays outside our process group and console, whose processes are often killed together.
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
    """Remove the files and folders whose paths start with one of `prefixes`, as far as that is possible."""
    for prefix in prefixes:
        for path in glob.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)


def _wait_for_owner_to_end() -> None:
    """Block until our standard input, a pipe from the owner, closes.

    A fork of the owner would hold the pipe open. So also watch for a new parent process, which an orphan gets on every
    system that can fork.
    """
    owner = os.getppid()
    pipe_reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    pipe_reader.start()
    while pipe_reader.is_alive() and os.getppid() == owner:
        pipe_reader.join(POLL_SECONDS)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all of a service's processes
    _wait_for_owner_to_end()
    for _ in range(SWEEPS):
        sweep(sys.argv[1:])
        time.sleep(POLL_SECONDS)
