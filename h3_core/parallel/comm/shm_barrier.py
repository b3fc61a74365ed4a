"""Shared memory and a barrier for ranks of one machine, without torch.distributed.

Many Windows builds of torch have no working gloo and some no torch.distributed at all, and those are the machines that
need the host-staged transport most.
"""

import hmac
import logging
import mmap
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ...errors import H3Error
from ...runtime.sockets import read

log = logging.getLogger("h3_pool")

SHARED_MEMORY = Path("/dev/shm")
KEY_SECONDS = 5.0

T = TypeVar("T")


class ShmBarrier:
    """A group's shared memory, and a barrier over loopback sockets.

    The first member creates the memory and writes its port at the end of it. The others connect there with `key`.
    `name` is the same for all members and unique to the group. It leaves the file system when all have arrived, or
    after an earlier crash with `scratch`.
    """

    def __init__(self, rank: int, size: int, name: str, key: bytes, length: int, scratch: Path, seconds: float) -> None:
        self._first = rank == 0
        self._seconds = seconds
        self._port = slice(length, length + 2)
        with ExitStack() as until_all_arrive:
            self.memory = self._map(name, scratch, self._port.stop, until_all_arrive)
            self._peers = self._accept_members(size - 1, key) if self._first else [self._connect(key)]
        for peer in self._peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.settimeout(seconds)

    def any(self, flag: bool) -> bool:
        """Wait for all members, and tell whether any raised its flag. What they wrote before is visible after."""
        if not self._first:
            self._peers[0].sendall(bytes([flag]))
            return any(read(self._peers[0], 1))
        flags = [flag, *(any(read(peer, 1)) for peer in self._peers)]
        for peer in self._peers:
            peer.sendall(bytes([any(flags)]))
        return any(flags)

    def _map(self, name: str, scratch: Path, length: int, cleanup: ExitStack) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(-1, length, tagname=name)
        in_memory = SHARED_MEMORY / f"{scratch.name}-{name}"
        in_scratch = scratch / name
        if self._first:
            cleanup.callback(in_scratch.unlink, missing_ok=True)
            try:
                _create_file(in_memory, length)
                cleanup.callback(in_memory.unlink, missing_ok=True)
            except OSError:  # there is no /dev/shm, or only a container's small one
                try:
                    _create_outside_shm(in_scratch, length, cleanup)
                except OSError as error:
                    raise H3Error(
                        f"There is no room for {length // 2**20} MiB of shared memory, in {SHARED_MEMORY} or in "
                        f"{scratch}: {error.strerror}. Enlarge the first, free some space in the second, or set TMPDIR."
                    ) from None
        path = self._wait_for(lambda: next(filter(Path.exists, (in_memory, in_scratch)), None))
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), length)

    def _accept_members(self, count: int, key: bytes) -> list[socket.socket]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(self._seconds)
            self.memory[self._port] = listener.getsockname()[1].to_bytes(2, "big")
            return [_accept(listener, key) for _ in range(count)]

    def _connect(self, key: bytes) -> socket.socket:
        self._wait_for(lambda: any(self.memory[self._port]))
        time.sleep(0.001)  # the two bytes need not have become visible together
        port = int.from_bytes(self.memory[self._port], "big")
        connection = socket.create_connection(("127.0.0.1", port), self._seconds)
        connection.sendall(key)
        return connection

    def _wait_for(self, look: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + self._seconds
        while not (result := look()):
            if time.monotonic() > deadline:
                raise TimeoutError("the first rank of the group did not arrive")
            time.sleep(0.005)
        return result


def _create_outside_shm(path: Path, length: int, cleanup: ExitStack) -> None:
    """Make `path` a link to anonymous memory, because a GPU's driver cannot page-lock a file on a disk."""
    try:
        descriptor = os.memfd_create("h3-pool-exchange")
    except (AttributeError, OSError):  # macOS has none, and a sandbox may forbid it
        log.warning("There is no shared memory, so ranks exchange through a file. Enlarge /dev/shm if there is one.")
        _create_file(path, length)
        return
    cleanup.callback(os.close, descriptor)
    os.ftruncate(descriptor, length)
    path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


def _create_file(path: Path, length: int) -> None:
    """Write every page now: touching one that a full file system cannot back would kill the process."""
    draft = path.with_suffix(".draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for start in range(0, length, 2**22):
                file.write(bytes(min(2**22, length - start)))
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _accept(listener: socket.socket, key: bytes) -> socket.socket:
    while True:
        connection, _ = listener.accept()
        connection.settimeout(KEY_SECONDS)
        try:
            if hmac.compare_digest(read(connection, len(key)), key):
                return connection
        except OSError:
            pass  # a stranger
        connection.close()
