"""A model of torch's caching allocator, which decides when a card is full and which tensors reuse the same memory."""

import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field

import torch

from ..machine import DRIVER_BYTES, GIB
from .recorder import CURRENT, MACHINE, RECORDER, synchronize_device

MIB = 2**20


@dataclass(eq=False)
class Block:
    segment: range  # the addresses that one cudaMalloc gave
    address: int
    size: int
    pool: tuple  # a block returns to the stream that allocated it, and small blocks stay apart
    freed_at: dict = field(default_factory=dict)  # where each thread that had used a part of it was by then
    threads: set = field(default_factory=set)  # that have queued work on it
    other_streams: set = field(default_factory=set)  # from Tensor.record_stream


def _round_up(size, unit):
    return -(-size // unit) * unit


class Allocator:
    """Best fit with splitting. Segments go back to the driver only on request, or when the card is full."""

    def __init__(self):
        self.capacity = self.limit = MACHINE.card.gib * GIB - DRIVER_BYTES
        self.reserved = self.peak = self._allocated = 0
        self._dropped = deque()
        self._free = defaultdict(list)
        self._awaiting_streams = []
        self._next_address = 2**60  # no host address is this high, so a stray access ends the process
        self._lock = threading.RLock()

    @property
    def allocated(self):
        self._collect()
        return self._allocated

    def allocate(self, size):
        size = _round_up(size, 512)
        pool = CURRENT.stream, size <= MIB
        with self._lock:
            self._collect()
            block = self._best_fit(pool, size) or self._new_segment(pool, size)
            if not block:
                self.empty_cache()
                block = self._best_fit(pool, size) or self._new_segment(pool, size)
            if not block:
                RECORDER.on_thread(host="shortage")
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB, with {self._allocated / GIB:.2f} "
                    f"allocated and {self.reserved / GIB:.2f} of {self.limit / GIB:.2f} reserved."
                )
            if frees := [step for thread, step in block.freed_at.items() if thread != threading.get_ident()]:
                RECORDER.on_thread(tuple(frees), host="reuse")
            if block.size - size > (0 if size <= MIB else MIB):
                rest = Block(block.segment, block.address + size, block.size - size, pool, block.freed_at)
                self._free[pool].append(rest)
                block.size = size
            self._allocated += block.size
            self.peak = max(self.peak, self._allocated)
            return block

    def free(self, block):
        """The garbage collector calls this at any moment, even inside `allocate`, so it only takes note.

        Every thread has let go of the tensor by now, so whatever they waited for until now comes before its reuse.
        """
        threads = block.threads | {threading.get_ident()}
        block.freed_at = {thread: RECORDER.latest_step.get(thread) for thread in threads}
        self._dropped.append(block)

    def empty_cache(self):
        with self._lock:
            self.synchronize()  # as cudaFree does
            for blocks in self._free.values():
                self.reserved -= sum(block.size for block in blocks if block.size == len(block.segment))
                blocks[:] = [block for block in blocks if block.size < len(block.segment)]

    def synchronize(self):
        """A block that other streams used is free again only from here on. torch would notice that sooner."""
        with self._lock:
            self._collect()
            synchronize_device()
            while self._awaiting_streams:
                self._release(self._awaiting_streams.pop())

    def _best_fit(self, pool, size):
        fitting = [block for block in self._free[pool] if block.size >= size]
        block = min(fitting, key=lambda block: (block.size, block.address), default=None)
        if block:
            self._free[pool].remove(block)
        return block

    def _new_segment(self, pool, size):
        length = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)
        if self.reserved + length > self.limit:
            return None
        segment = range(self._next_address, self._next_address + length)
        self._next_address = segment.stop
        self.reserved += length
        return Block(segment, segment.start, length, pool)

    def _collect(self):
        with self._lock:
            while self._dropped:
                block = self._dropped.popleft()
                self._allocated -= block.size
                if block.other_streams:
                    self._awaiting_streams.append(block)
                else:
                    self._release(block)

    def _release(self, block):
        start, stop = block.address, block.address + block.size
        free, freed_at = self._free[block.pool], dict(block.freed_at)
        for neighbour in [other for other in free if other.segment is block.segment]:
            if neighbour.address == stop or neighbour.address + neighbour.size == start:
                start, stop = min(start, neighbour.address), max(stop, neighbour.address + neighbour.size)
                free.remove(neighbour)
                freed_at = neighbour.freed_at | freed_at
        free.append(Block(block.segment, start, stop - start, block.pool, freed_at))


ALLOCATOR = Allocator()
