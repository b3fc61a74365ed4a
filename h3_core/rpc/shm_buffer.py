"""Shared memory between the caller and a worker on its machine. A step's latents cross it much faster than TCP.

It has no name in any file system, so it cannot outlive the two processes. Only the pages that get used take memory.
"""

import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

BYTES = 64 * 2**20  # each way
MIN_BYTES = 2**16  # a smaller message is not worth it, and goes through the socket
ALIGNMENT = 64


class ShmBuffer:
    """Carries the tensors of one message at a time, in one direction.

    Its first byte is 1 while it is in use. The next message then goes through the socket, so a sender never waits.
    """

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def put(self, pieces: Sequence[memoryview]) -> bool:
        """Copy the pieces in and return True, unless the buffer is in use or they are too small or too large."""
        *starts, end = _offsets([len(piece) for piece in pieces])
        if not MIN_BYTES <= end <= BYTES or self._memory[0]:
            return False
        for piece, start in zip(pieces, starts, strict=True):
            self._memory[start : start + len(piece)] = piece
        self._memory[0] = 1
        return True

    def lend(self, likes: Sequence[Tensor]) -> list[Tensor]:
        """View the pieces as tensors with the shapes and dtypes of `likes`, without copying.

        The buffer stays in use until the last of these views is gone.
        """
        array = np.frombuffer(self._memory, np.uint8)  # every view keeps it alive
        release = weakref.finalize(array, self._release)
        release.atexit = False
        memory = torch.from_numpy(array)
        *starts, _ = _offsets([like.nbytes for like in likes])
        return [
            memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
            for like, start in zip(likes, starts, strict=True)
        ]

    def _release(self) -> None:
        self._memory[0] = 0


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Return where each piece starts, and where the last ends. The first aligned slot holds the in-use byte."""
    padded_sizes = (size + -size % ALIGNMENT for size in sizes)
    return list(accumulate(padded_sizes, initial=ALIGNMENT))


def create() -> int | str | None:
    """Make the memory for one worker, and return a descriptor for it to inherit, or on Windows a name.

    Return None where the system offers neither.
    """
    if sys.platform == "win32":
        return f"h3-pool-{secrets.token_hex(16)}"
    try:
        descriptor = os.memfd_create("h3-pool")
    except (AttributeError, OSError):
        return None
    os.ftruncate(descriptor, 2 * BYTES)
    return descriptor


def open_pair(handle: int | str) -> tuple[ShmBuffer, ShmBuffer]:
    """Map the memory from `create`, and return the buffer to the worker and the buffer from it."""
    memory = mmap.mmap(handle, 2 * BYTES) if isinstance(handle, int) else _map_by_name(handle)
    return ShmBuffer(memoryview(memory)[:BYTES]), ShmBuffer(memoryview(memory)[BYTES:])


def _map_by_name(name: str) -> mmap.mmap:
    return mmap.mmap(-1, 2 * BYTES, name)  # type: ignore[arg-type]  # only Windows takes a name here
