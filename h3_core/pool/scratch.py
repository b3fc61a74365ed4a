"""A private temporary folder. Its owner removes it, or else its sweeper, or else whoever next makes one."""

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
    """A process id means something only on one machine and in one container, and several may share the folder."""
    namespace = Path("/proc/self/ns/pid")
    home = socket.gethostname(), os.readlink(namespace) if namespace.is_symlink() else ""
    return f"h3-pool-{hashlib.sha256(repr(home).encode()).hexdigest()[:8]}-"


class Scratch:
    """With it go the files in shared memory whose names start with its own."""

    def __init__(self) -> None:
        prefix = _prefix()
        try:
            _remove_orphans(prefix)
            self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
        except OSError as error:
            raise H3Error(f"Cannot make a temporary folder: {error}. Free some space, or set TMPDIR.") from None
        self._sweeper = Sweeper(self.path, SHARED_MEMORY / self.path.name)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._sweeper.close()


def _remove_orphans(prefix: str) -> None:
    """After a power cut, or when the sweeper was killed too."""
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*-*"):
        owner = folder.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
            sweep([str(folder), str(SHARED_MEMORY / folder.name)])
