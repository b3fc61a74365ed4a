"""A pool's private temporary folder. Its owner removes it, or else its orphaned workers, or else the next pool."""

import hashlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

import psutil

from ..errors import H3Error


def _prefix() -> str:
    """A process id means something only on one machine and in one container, and several may share the folder."""
    namespace = Path("/proc/self/ns/pid")
    home = socket.gethostname(), os.readlink(namespace) if namespace.is_symlink() else ""
    return f"h3-pool-{hashlib.sha256(repr(home).encode()).hexdigest()[:8]}-"


def make_scratch() -> Path:
    prefix = _prefix()
    try:
        for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*-*"):
            owner = folder.name.removeprefix(prefix).partition("-")[0]
            if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
                shutil.rmtree(folder, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
    except OSError as error:
        raise H3Error(f"Cannot make a temporary folder: {error}. Free some space, or set TMPDIR.") from None
