"""Joining the process group, and making a communicator for each axis of a layout."""

from __future__ import annotations  # some builds of torch have no distributed classes

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from ..errors import H3Error
from ..runtime.devices import LIBRARIES, Device
from .comm.communicator import Communicator, SingleRank, TorchCommunicator
from .comm.shm import ShmCommunicator
from .comm.shm_barrier import ShmBarrier
from .layout import Layout

TRANSPORTS = ("auto", *LIBRARIES, "host")
# For one collective. Ranks load their weights outside collectives, so they reach each one close together.
TIMEOUT = timedelta(minutes=10)
PROBE_VALUES = 2**22

Groups = tuple[tuple[int, ...], ...]  # a partition of all the ranks


@dataclass(frozen=True)
class Mesh:
    """One rank's place in a layout, with its communicator along each axis."""

    layout: Layout
    rank: int
    tensor: Communicator
    ulysses: Communicator
    ring: Communicator


@dataclass(frozen=True)
class Membership:
    """What a worker needs to know to take its place among the others."""

    rank: int
    machines: tuple[int, ...]  # of each rank
    transport: str
    name: str  # random, and the same for the whole pool
    key: str  # also random and the same for the whole pool, but secret


class ProcessGroups:
    """One rank's communicators with the others.

    Creating a communicator is a collective, so all ranks must ask for the same ones in the same order.
    """

    def __init__(self, member: Membership, device: Device, open_store: Callable[[], dist.Store], scratch: Path) -> None:
        self.rank = member.rank
        self.size = len(member.machines)
        self._member = member
        self._device = device
        self._scratch = scratch
        self._communicators: dict[Groups, Communicator] = {}
        if self.size > 1 and not self._uses_shared_memory(range(self.size)):
            dist.init_process_group("gloo", store=open_store(), rank=self.rank, world_size=self.size, timeout=TIMEOUT)
        self.world = self.communicator((tuple(range(self.size)),))

    def _uses_shared_memory(self, ranks: Sequence[int]) -> bool:
        return self._member.transport == "host" and len({self._member.machines[rank] for rank in ranks}) == 1

    def communicator(self, groups: Groups) -> Communicator:
        """Return the communicator of the group that this rank is in, creating all the groups on first use."""
        if groups not in self._communicators:
            prefix = f"{self._member.name}-{len(self._communicators)}"
            # torch.distributed needs every rank to take part in creating every group, also those that it is not in.
            created = [self._connect(ranks, f"{prefix}-{ranks[0]}") for ranks in groups]
            self._communicators[groups] = next(comm for comm in created if comm is not None)
        return self._communicators[groups]

    def _connect(self, ranks: Sequence[int], name: str) -> Communicator | None:
        """Create one group. Return its communicator, or None if this rank is not in it."""
        if len(ranks) == 1:
            return SingleRank() if self.rank in ranks else None
        if self._uses_shared_memory(ranks):
            if self.rank not in ranks:
                return None
            group_rank = ranks.index(self.rank)
            key = self._member.key.encode()
            make_barrier = partial(
                ShmBarrier, group_rank, len(ranks), name, key, scratch=self._scratch, seconds=TIMEOUT.total_seconds()
            )
            return ShmCommunicator(group_rank, len(ranks), self._device, make_barrier)
        library = "gloo" if self._member.transport == "host" else self._member.transport
        group = dist.new_group(list(ranks), timeout=TIMEOUT, backend=library)
        if not isinstance(group, dist.ProcessGroup):  # this rank is not in it
            return None
        return TorchCommunicator(group, torch.device("cpu") if library == "gloo" else self._device.torch)

    def mesh(self, layout: Layout) -> Mesh:
        return Mesh(
            layout,
            self.rank,
            tensor=self.communicator(layout.groups("tensor")),
            ulysses=self.communicator(layout.groups("ulysses")),
            ring=self.communicator(layout.groups("ring")),
        )

    def agree(self, digest: bytes) -> None:
        """Raise on every rank unless all hold the same digest. Exchanges between different plans would hang."""
        copies = torch.tensor(list(digest) * self.size, dtype=torch.int32)  # one for each rank
        sizes = [len(digest)] * self.size
        digests = self.world.all_to_all(copies.to(self._device.torch), sizes, sizes).cpu().view(self.size, -1)
        if differing := [rank for rank, other in enumerate(digests) if not other.equal(digests[0])]:
            raise H3Error(
                f"Ranks {differing} planned a different run from rank 0: their layout, sequence or weights differ. "
                "Use the same H3 Pool version and the same files on every machine."
            )

    def probe(self, groups: Groups) -> float | None:
        """Check that each kind of exchange delivers the right data, and measure the speed.

        Return the bytes a second that this rank can send, or None if it is alone in its group.
        """
        comm = self.communicator(groups)
        if comm.size == 1:
            return None
        sizes = [PROBE_VALUES // comm.size] * comm.size
        payload = torch.full((sum(sizes),), float(comm.rank), device=self._device.torch)  # each rank sends its number
        seconds = []
        for _ in range(3):
            self._device.synchronize()
            start = time.perf_counter()
            received = comm.all_to_all(payload, sizes, sizes)
            self._device.synchronize()
            seconds.append(time.perf_counter() - start)
        ranks = torch.arange(comm.size, dtype=torch.float32, device=payload.device)
        # VAE tiles travel in half precision, in unequal packets, and some of those are empty. To try that, rank r sends
        # r values to rank 0.
        send_sizes = [comm.rank] + [0] * (comm.size - 1)
        receive_sizes = list(range(comm.size)) if comm.rank == 0 else [0] * comm.size
        gathered = comm.all_to_all(payload[: comm.rank].half(), send_sizes, receive_sizes)
        checks = (
            gathered.cpu() == torch.arange(comm.size).repeat_interleave(torch.tensor(receive_sizes)),
            received.view(comm.size, -1) == ranks[:, None],
            comm.all_reduce(payload[:1024].clone()) == ranks.sum(),
            comm.ring_send_recv(payload[:1024], 1024)() == ranks[comm.rank - 1],
        )
        if not all(bool(check.all()) for check in checks):
            raise H3Error(f"The {self._member.transport} transport delivered wrong data. Use transport=host.")
        bytes_to_others = payload.nbytes * (comm.size - 1) / comm.size
        return bytes_to_others / min(seconds)
