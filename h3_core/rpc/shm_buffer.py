"""Shared memory between the caller and a worker on its machine. A step's latents cross it much faster than TCP.

It has no name in any file system, so it cannot outlive the two, and only the pages that get used take memory.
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
LEAST_BYTES = 2**16  # that are worth it
ALIGNMENT = 64


class ShmBuffer:
    """One way. Its first byte tells that it is full; then the next message takes the socket, so nobody ever waits."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def put(self, pieces: Sequence[memoryview]) -> bool:
        *starts, end = _places([len(piece) for piece in pieces])
        if not LEAST_BYTES <= end <= BYTES or self._memory[0]:
            return False
        for piece, start in zip(pieces, starts, strict=True):
            self._memory[start : start + len(piece)] = piece
        self._memory[0] = 1
        return True

    def lend(self, likes: Sequence[Tensor]) -> list[Tensor]:
        """Tensors like these, in place. It stays full until the last of them is gone."""
        lent = np.frombuffer(self._memory, np.uint8)
        weakref.finalize(lent, self._memory.__setitem__, 0, 0).atexit = False
        memory, starts = torch.from_numpy(lent), _places([like.nbytes for like in likes])
        pieces = zip(likes, starts, strict=False)
        return [memory[start : start + like.nbytes].view(like.dtype).view(like.shape) for like, start in pieces]


def _places(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=ALIGNMENT))


def create() -> int | str | None:
    """A descriptor for a worker to inherit, or on Windows a name. None where the system has neither."""
    if sys.platform == "win32":
        return f"h3-pool-{secrets.token_hex(16)}"
    try:
        descriptor = os.memfd_create("h3-pool")
    except (AttributeError, OSError):
        return None
    os.ftruncate(descriptor, 2 * BYTES)
    return descriptor


def open_pair(handle: int | str) -> tuple[ShmBuffer, ShmBuffer]:
    """To the worker, and from it."""
    memory = mmap.mmap(handle, 2 * BYTES) if isinstance(handle, int) else mmap.mmap(-1, 2 * BYTES, handle)  # type: ignore[arg-type]
    return ShmBuffer(memoryview(memory)[:BYTES]), ShmBuffer(memoryview(memory)[BYTES:])
