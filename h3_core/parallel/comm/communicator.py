"""A communicator: the collectives that a group of ranks can make, and their form on torch.distributed."""

from __future__ import annotations  # some builds of torch have no distributed classes

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Communicator(Protocol):
    """A group of ranks. `rank` counts within the group."""

    rank: int
    size: int

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        """Send consecutive runs of a flat tensor to each member, and return the runs received, joined."""

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Start the same in the background. Calling the result waits for it. Until then, only more may be started."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over the members, identical on all of them. It may overwrite `x`."""

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        """Start sending a flat tensor to the next member. The result waits for the previous member's."""


class SingleRank:
    """The group of one."""

    rank, size = 0, 1

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        return send

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        return lambda: send

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        return lambda: send


class TorchCommunicator:
    """A group on NCCL, HCCL or gloo. `wire` is the device whose tensors that library moves."""

    def __init__(self, group: dist.ProcessGroup, wire: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group, self._wire = group, wire

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        return self.all_to_all_async(send, send_sizes, receive_sizes)()

    def all_to_all_async(
        self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], Tensor]:
        received, device = torch.empty(sum(receive_sizes), dtype=send.dtype, device=self._wire), send.device
        sizes, staged = (list(receive_sizes), list(send_sizes)), send.to(self._wire)
        pending: list[Any] = [
            dist.all_to_all_single(received, staged, *sizes, group=self._group, async_op=True),
            staged,
        ]

        def wait() -> Tensor:
            pending[0].wait()
            pending.clear()  # what was sent may now be freed
            return received.to(device)

        return wait

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.to(self._wire)
        dist.all_reduce(total, group=self._group)
        return total.to(x.device)

    def ring_send_recv(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        received = torch.empty(receive_size, dtype=send.dtype, device=self._wire)
        after, before = (dist.get_global_rank(self._group, (self.rank + step) % self.size) for step in (1, -1))
        transfers = [
            dist.P2POp(dist.isend, send.to(self._wire), after, self._group),
            dist.P2POp(dist.irecv, received, before, self._group),
        ]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            transfers.clear()  # held until now so that a staged copy outlives its transfer
            return received.to(send.device)

        return wait
