"""Shared memory and a barrier for ranks of one machine, without torch.distributed.

Many Windows builds of torch have no working gloo and some no torch.distributed at all, and those are the machines that
need the host-staged transport most.
"""

import hmac
import mmap
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ...runtime.sockets import read

SHARED_MEMORY = Path("/dev/shm")
KEY_SECONDS = 5.0

T = TypeVar("T")


class ShmBarrier:
    """The first member creates the memory and announces its loopback port there; the others connect to it with `key`.

    `name` is the same for all members and unique to the group. It leaves the file system when all have arrived, or
    after an earlier crash with `scratch`.
    """

    def __init__(self, rank: int, size: int, name: str, key: bytes, length: int, scratch: Path, seconds: float) -> None:
        self._first, self._seconds = rank == 0, seconds
        paths = SHARED_MEMORY / f"{scratch.name}-{name}", scratch / name
        port = slice(length, length + 2)
        try:
            self.memory = self._map(name, paths, port.stop)
            if self._first:
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    listener.settimeout(seconds)
                    self.memory[port] = listener.getsockname()[1].to_bytes(2, "big")
                    self._peers = [_accept(listener, key) for _ in range(size - 1)]
            else:
                self._wait_for(lambda: any(self.memory[port]))
                time.sleep(0.001)  # the two bytes need not have become visible together
                self._peers = [
                    socket.create_connection(("127.0.0.1", int.from_bytes(self.memory[port], "big")), seconds)
                ]
                self._peers[0].sendall(key)
        finally:
            for path in paths if self._first else ():
                path.unlink(missing_ok=True)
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

    def _map(self, name: str, paths: tuple[Path, Path], length: int) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(-1, length, tagname=name)
        if self._first:
            try:
                _create(paths[0], length)
            except OSError:  # no /dev/shm, or a container's small one
                _create(paths[1], length)
        with self._wait_for(lambda: next((path for path in paths if path.exists()), None)).open("r+b") as file:
            return mmap.mmap(file.fileno(), length)

    def _wait_for(self, look: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + self._seconds
        while not (found := look()):
            if time.monotonic() > deadline:
                raise TimeoutError("the first rank of the group did not arrive")
            time.sleep(0.005)
        return found


def _create(path: Path, length: int) -> None:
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
