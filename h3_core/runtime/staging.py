"""Uploading weights through two small page-locked slots.

A copy straight from a mapped file is slow, because the driver stages it itself. It also holds the link until the whole
tensor has crossed, so that an exchange between ranks would queue behind it. Here the host fills one slot while the
other is on the link, and an exchange never waits for more than two pieces.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

SLOT_BYTES = 8 * 2**20  # a power of two, to which torch's allocator of pinned memory would round it up anyway
MIN_STAGED_BYTES = 2**20  # a smaller tensor is copied directly


@dataclass
class _Slot:
    memory: Tensor
    copied: Any = None  # the device's event that follows the last copy out of it


class PinnedUploader:
    """`record_event` records an event on the calling thread's current stream."""

    def __init__(self, record_event: Callable[[], Any]) -> None:
        self._record_event = record_event
        self._lock = threading.Lock()

    @cached_property
    def _slots(self) -> Iterator[_Slot]:
        return itertools.cycle([_Slot(torch.empty(SLOT_BYTES, dtype=torch.uint8, pin_memory=True)) for _ in range(2)])

    def __call__(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of `source`, on the host, to the contiguous `target`. The source is not needed afterwards."""
        if source.is_contiguous():
            target, source = target.view(-1), source.view(-1)
        if source.nbytes < MIN_STAGED_BYTES or source[0].nbytes > SLOT_BYTES:
            target.copy_(source)
            return
        rows = SLOT_BYTES // source[0].nbytes
        for target_piece, piece in zip(target.split(rows), source.split(rows), strict=True):
            with self._lock:
                slot = next(self._slots)
                if slot.copied is not None:
                    slot.copied.synchronize()
                staged = slot.memory[: piece.nbytes].view(piece.dtype).view(piece.shape)
                staged.copy_(piece)
                target_piece.copy_(staged, non_blocking=True)
                slot.copied = self._record_event()
