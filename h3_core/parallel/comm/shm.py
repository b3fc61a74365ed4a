"""The host-staged transport: ranks of one machine exchange through shared memory, with no NCCL and no peer access.

Every rank owns an outbox with a slot for each member. An exchange goes in rounds: fill the slots, meet, and read the
peers' slots. Outboxes have two halves used in turn, so one meeting a round is enough: nobody can be refilling a half
that a slower rank still reads. A rank fills the next round's slots while it reads the last one's, which keeps both
directions of its link busy.
"""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...runtime.devices import Device
from ..layout import divide
from .shm_barrier import ShmBarrier

OUTBOX_BYTES = 64 * 2**20


class ShmCommunicator:
    """`meet` opens the group's meeting, with that many bytes of shared memory."""

    def __init__(self, rank: int, size: int, device: Device, meet: Callable[[int], ShmBarrier]) -> None:
        self.rank, self.size, self._device = rank, size, device
        self._slot = OUTBOX_BYTES // (2 * size) // mmap.PAGESIZE * mmap.PAGESIZE
        length = 2 * size**2 * self._slot
        self._barrier = meet(length)
        memory = torch.frombuffer(self._barrier.memory, dtype=torch.uint8, count=length)
        device.pin(memory)
        self._slots = memory.view(2, size, size, self._slot)  # [half, sender, receiver, byte]
        self._half = 0
        self._background = ThreadPoolExecutor(1)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        """Flat tensors by peer."""
        outgoing = {peer: x.view(torch.uint8) for peer, x in sends.items() if x.numel()}
        incoming = {peer: x.view(torch.uint8) for peer, x in receives.items() if x.numel()}
        start, more, arriving = 0, True, list[tuple[Tensor, Tensor]]()
        while more:
            window, slots = slice(start, start + self._slot), self._slots[self._half]
            leaving = [(slots[self.rank, peer, : len(data[window])], data[window]) for peer, data in outgoing.items()]
            self._device.copy_both_ways(leaving, arriving)
            start, self._half = window.stop, 1 - self._half
            more = self._barrier.any(any(len(data) > start for data in outgoing.values()))
            arriving = [(data[window], slots[peer, self.rank, : len(data[window])]) for peer, data in incoming.items()]
        self._device.copy_both_ways([], arriving)

    def _in_background(
        self, sends: dict[int, Tensor], receives: dict[int, Tensor], result: Tensor
    ) -> Callable[[], Tensor]:
        side_stream = self._device.side_stream()

        def transfer() -> Tensor:
            with side_stream():
                self._exchange(sends, receives)
            return result

        done = self._background.submit(transfer)
        return lambda: done.result()  # a frame of this file, by which a waiting rank is told from a hung one

    def _by_peer(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> tuple[dict[int, Tensor], dict[int, Tensor], Tensor]:
        received = send.new_empty(sum(receive_sizes))
        sends, receives = dict(enumerate(send.split([*send_sizes]))), dict(enumerate(received.split([*receive_sizes])))
        receives.pop(self.rank).copy_(sends.pop(self.rank))
        return sends, receives, received

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        sends, receives, received = self._by_peer(send, send_sizes, receive_sizes)
        self._exchange(sends, receives)
        return received

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        return self._in_background(*self._by_peer(send, send_sizes, receive_sizes))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Each member sums one run for everybody, so all end with the same bits."""
        flat = x.view(-1)
        sizes = [len(run) for run in divide(len(flat), [1] * self.size, least=0)]
        runs = dict(enumerate(flat.split(sizes)))
        own = runs.pop(self.rank)
        own.copy_(self.all_to_all(flat, sizes, [len(own)] * self.size).view(self.size, len(own)).sum(0))
        self._exchange(dict.fromkeys(runs, own), runs)
        return x

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        received, after, before = send.new_empty(receive_size), (self.rank + 1) % self.size, (self.rank - 1) % self.size
        return self._in_background({after: send}, {before: received}, received)
