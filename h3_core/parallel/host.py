"""The host-staged transport: ranks of one machine exchange through shared memory, with no NCCL and no peer access.

Every rank owns an outbox with a slot for each member. An exchange goes in rounds: fill the slots, meet, and read the
peers' slots. Outboxes have two halves used in turn, so one meeting a round is enough: nobody can be refilling a half
that a slower rank still reads.
"""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..devices import Device
from .layout import divide
from .meeting import Meeting

OUTBOX_BYTES = 64 * 2**20


class HostLink:
    """`meet` opens the group's meeting, with that many bytes of shared memory."""

    def __init__(self, rank: int, size: int, device: Device, meet: Callable[[int], Meeting]) -> None:
        self.rank, self.size, self._device = rank, size, device
        self._slot = OUTBOX_BYTES // (2 * size) // mmap.PAGESIZE * mmap.PAGESIZE
        length = 2 * size**2 * self._slot
        self._meeting = meet(length)
        memory = torch.frombuffer(self._meeting.memory, dtype=torch.uint8, count=length)
        device.pin(memory)
        self._slots = memory.view(2, size, size, self._slot)  # [half, sender, receiver, byte]
        self._half = 0
        self._background = ThreadPoolExecutor(1)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        """Flat tensors by peer. Copies to and from host memory block, so a slot is whole when its copy returns."""
        outgoing = {peer: x.view(torch.uint8) for peer, x in sends.items() if x.numel()}
        incoming = {peer: x.view(torch.uint8) for peer, x in receives.items() if x.numel()}
        start, more = 0, True
        while more:
            window, slots = slice(start, start + self._slot), self._slots[self._half]
            for peer, data in outgoing.items():
                slots[self.rank, peer, : len(data[window])].copy_(data[window])
            start += self._slot
            more = self._meeting.any(any(len(data) > start for data in outgoing.values()))
            for peer, data in incoming.items():
                data[window].copy_(slots[peer, self.rank, : len(data[window])])
            self._half = 1 - self._half

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        received = send.new_empty(sum(receive_sizes))
        sends, receives = (
            dict(enumerate(send.split(list(send_sizes)))),
            dict(enumerate(received.split(list(receive_sizes)))),
        )
        receives.pop(self.rank).copy_(sends.pop(self.rank))
        self._exchange(sends, receives)
        return received

    def all_reduce(self, x: Tensor) -> Tensor:
        """Each member sums one run for everybody, so all end with the same bits."""
        flat = x.view(-1)
        sizes = [len(run) for run in divide(len(flat), [1] * self.size, least=0)]
        runs = dict(enumerate(flat.split(sizes)))
        own = runs.pop(self.rank)
        own.copy_(self.all_to_all(flat, sizes, [len(own)] * self.size).view(self.size, len(own)).sum(0))
        self._exchange(dict.fromkeys(runs, own), runs)
        return x

    def pass_on(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        received = send.new_empty(receive_size)
        side_stream = self._device.side_stream()

        def transfer() -> Tensor:
            with side_stream():
                self._exchange({(self.rank + 1) % self.size: send}, {(self.rank - 1) % self.size: received})
            return received

        return self._background.submit(transfer).result
