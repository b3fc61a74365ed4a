"""A pool's private temporary folder.

The process that made it removes it. If that process is killed, its `Sweeper` does. If both are, the next process to
make such a folder does.
"""

import hashlib
import os
import socket
import tempfile
from pathlib import Path

import psutil

from ..errors import H3Error
from ..parallel.comm.shm_barrier import SHARED_MEMORY
from ..runtime.temp_cleanup import Sweeper, sweep


def _prefix() -> str:
    """Return the start of the folders' names, which identifies this machine and container.

    The owner's process id follows it. That id means nothing elsewhere, and several machines or containers may share
    one directory for temporary files.
    """
    namespace = Path("/proc/self/ns/pid")
    identity = socket.gethostname(), os.readlink(namespace) if namespace.is_symlink() else ""
    return f"h3-pool-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}-"


class Scratch:
    """The folder. Closing it also removes the files in shared memory whose names start with the folder's name."""

    def __init__(self) -> None:
        prefix = _prefix()
        try:
            _remove_orphans(prefix)
            self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
        except OSError as error:
            raise _no_folder(error) from None
        self._sweeper = Sweeper(self.path, SHARED_MEMORY / self.path.name)

    def restore(self) -> None:
        """Make the folder again if a cleaner of temporary files has removed it or its parent."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise _no_folder(error) from None

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._sweeper.close()


def _no_folder(error: OSError) -> H3Error:
    return H3Error(f"Cannot make a temporary folder: {error}. Free some space, or set TMPDIR.")


def _remove_orphans(prefix: str) -> None:
    """Remove the folders whose owner is gone. They remain after a power cut, or if the sweeper was killed too."""
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*-*"):
        owner = folder.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
            sweep([str(folder), str(SHARED_MEMORY / folder.name)])
