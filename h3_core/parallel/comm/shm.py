"""The host-staged transport: ranks of one machine exchange through shared memory, with no NCCL and no peer access.

Every rank owns an outbox with a slot for each member. An exchange goes in rounds: fill the slots, meet at the barrier,
and read the peers' slots. Outboxes have two halves that are used in turn, so one barrier a round is enough: nobody can
be refilling a half that a slower rank still reads.

A rank fills the next round's slots while it reads the last round's, also from one exchange to the next. That keeps both
directions of its link busy.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...runtime.devices import Device, Fence
from ..layout import divide
from .shm_barrier import ShmBarrier

OUTBOX_BYTES = 32 * 2**20  # Smaller slots get the first bytes across sooner, and larger ones need fewer rounds.


class ShmCommunicator:
    """A group on shared memory. `open_barrier` opens the group's barrier, with that many bytes of shared memory."""

    def __init__(self, rank: int, size: int, device: Device, open_barrier: Callable[[int], ShmBarrier]) -> None:
        self.rank = rank
        self.size = size
        self._device = device
        self._slot_bytes = OUTBOX_BYTES // (2 * size) // mmap.PAGESIZE * mmap.PAGESIZE
        length = 2 * size**2 * self._slot_bytes
        self._barrier = open_barrier(length)
        memory = torch.frombuffer(self._barrier.memory, dtype=torch.uint8, count=length)
        device.pin(memory)
        self._slots = memory.view(2, size, size, self._slot_bytes)  # [half, sender, receiver, byte]
        self._half = 0
        self._background = ThreadPoolExecutor(1)

    def _pieces(self, by_peer: dict[int, Tensor]) -> dict[int, list[Tensor]]:
        """Cut each peer's bytes into one piece a round. Equal pieces keep the two directions of the link in step."""
        return {
            peer: list(x.view(torch.uint8).chunk(math.ceil(x.nbytes / self._slot_bytes)))
            for peer, x in by_peer.items()
            if x.numel()
        }

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Fence:
        """Send and receive flat tensors, by peer. The last copies are still under way until the fence is passed."""
        outgoing, incoming = self._pieces(sends), self._pieces(receives)
        arriving: list[tuple[Tensor, Tensor]] = []
        more = True
        while more:
            slots = self._slots[self._half]
            self._half = 1 - self._half
            leaving = [(slots[self.rank, peer, : len(piece)], piece) for peer, piece in _next_pieces(outgoing)]
            self._device.copy_both_ways(leaving, arriving)
            more = self._barrier.any(any(outgoing.values()))
            arriving = [(piece, slots[peer, self.rank, : len(piece)]) for peer, piece in _next_pieces(incoming)]
        # The next round waits for these before it reaches its barrier, so no peer refills their slots too early.
        return self._device.start_arriving(arriving)

    def _in_background(
        self, sends: dict[int, Tensor], receives: dict[int, Tensor], result: Tensor
    ) -> Callable[[], Tensor]:
        side_stream = self._device.side_stream()

        def transfer() -> Fence:
            with side_stream():
                return self._exchange(sends, receives)

        started = self._background.submit(transfer)

        def wait() -> Tensor:
            fence = started.result()
            fence()
            return result

        return wait

    def _by_peer(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> tuple[dict[int, Tensor], dict[int, Tensor], Tensor]:
        """Return what goes to each peer, where each peer's part lands, and the result. This rank's part is copied."""
        received = send.new_empty(sum(receive_sizes))
        sends = dict(enumerate(send.split(list(send_sizes))))
        receives = dict(enumerate(received.split(list(receive_sizes))))
        receives.pop(self.rank).copy_(sends.pop(self.rank))
        return sends, receives, received

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        sends, receives, received = self._by_peer(send, send_sizes, receive_sizes)
        fence = self._exchange(sends, receives)
        fence()
        return received

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        return self._in_background(*self._by_peer(send, send_sizes, receive_sizes))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Each member sums one part for everybody, so that all end with the same bits."""
        flat = x.view(-1)
        sizes = [len(part) for part in divide(len(flat), [1] * self.size, least=0)]
        parts = dict(enumerate(flat.split(sizes)))
        local = parts.pop(self.rank)
        local.copy_(self.all_to_all(flat, sizes, [len(local)] * self.size).view(self.size, len(local)).sum(0))
        fence = self._exchange(dict.fromkeys(parts, local), parts)
        fence()
        return x

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        received = send.new_empty(receive_size)
        following, preceding = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        return self._in_background({following: send}, {preceding: received}, received)


def _next_pieces(pieces: dict[int, list[Tensor]]) -> list[tuple[int, Tensor]]:
    """Take the next piece of each peer that still has one."""
    return [(peer, remaining.pop(0)) for peer, remaining in pieces.items() if remaining]
