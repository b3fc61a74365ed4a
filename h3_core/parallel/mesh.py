"""Joining the process group, and the links along each axis of a layout."""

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
TIMEOUT = timedelta(
    minutes=10
)  # for one collective. Ranks load weights outside collectives, so they arrive close together.
PROBE_VALUES = 2**22

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Mesh:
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
    key: str  # likewise, and never shown to anyone else


class ProcessGroups:
    """A rank's connection to the rest. Creating a link is collective: all ranks ask for the same ones in one order."""

    def __init__(self, member: Membership, device: Device, open_store: Callable[[], dist.Store], scratch: Path) -> None:
        self.rank, self.size = member.rank, len(member.machines)
        self._member, self._device, self._scratch = member, device, scratch
        self._links: dict[Groups, Communicator] = {}
        if self.size > 1 and not self._through_host(range(self.size)):
            dist.init_process_group("gloo", store=open_store(), rank=self.rank, world_size=self.size, timeout=TIMEOUT)
        self.world = self.link((tuple(range(self.size)),))

    def _through_host(self, ranks: Sequence[int]) -> bool:
        return self._member.transport == "host" and len({self._member.machines[rank] for rank in ranks}) == 1

    def link(self, groups: Groups) -> Communicator:
        """This rank's link, out of a partition of all ranks."""
        if groups not in self._links:
            links = [self._connect(group, f"{self._member.name}-{len(self._links)}-{group[0]}") for group in groups]
            self._links[groups] = next(link for link in links if link is not None)
        return self._links[groups]

    def _connect(self, ranks: Sequence[int], name: str) -> Communicator | None:
        if len(ranks) == 1:
            return SingleRank() if self.rank in ranks else None
        if self._through_host(ranks):
            if self.rank not in ranks:
                return None
            place, key = (ranks.index(self.rank), len(ranks)), self._member.key.encode()
            meet = partial(ShmBarrier, *place, name, key, scratch=self._scratch, seconds=TIMEOUT.total_seconds())
            return ShmCommunicator(*place, self._device, meet)
        library = "gloo" if self._member.transport == "host" else self._member.transport
        group = dist.new_group(list(ranks), timeout=TIMEOUT, backend=library)
        if not isinstance(group, dist.ProcessGroup):  # this rank is no member
            return None
        return TorchCommunicator(group, torch.device("cpu") if library == "gloo" else self._device.torch)

    def mesh(self, layout: Layout) -> Mesh:
        return Mesh(layout, self.rank, *(self.link(layout.groups(axis)) for axis in ("tensor", "ulysses", "ring")))

    def agree(self, digest: bytes) -> None:
        """Raise on every rank unless all hold the same digest. Exchanges between different plans would hang."""
        own, sizes = torch.tensor(list(digest) * self.size, dtype=torch.int32), [len(digest)] * self.size
        digests = self.world.all_to_all(own.to(self._device.torch), sizes, sizes).cpu().view(self.size, -1)
        if odd := [rank for rank, other in enumerate(digests) if not other.equal(digests[0])]:
            raise H3Error(
                f"Ranks {odd} planned a different run from rank 0: their layout, sequence or weights differ. Use the "
                "same H3 Pool version and the same files on every machine."
            )

    def probe(self, groups: Groups) -> float | None:
        """Check that each exchange delivers, and return the bytes a second that this rank can send."""
        link = self.link(groups)
        if link.size == 1:
            return None
        sizes = [PROBE_VALUES // link.size] * link.size
        mine = torch.full((sum(sizes),), float(link.rank), device=self._device.torch)
        seconds = []
        for _ in range(3):
            self._device.synchronize()
            start = time.perf_counter()
            received = link.all_to_all(mine, sizes, sizes)
            self._device.synchronize()
            seconds.append(time.perf_counter() - start)
        ranks = torch.arange(link.size, dtype=torch.float32, device=mine.device)
        # As VAE tiles travel: in half precision, in unequal packets, and with some of those empty.
        collected = [rank * (link.rank == 0) for rank in range(link.size)]
        tiles = link.all_to_all(mine[: link.rank].half(), [link.rank] + [0] * (link.size - 1), collected)
        delivered = (
            tiles.cpu() == torch.arange(link.size).repeat_interleave(torch.tensor(collected)),
            received.view(link.size, -1) == ranks[:, None],
            link.all_reduce(mine[:1024].clone()) == ranks.sum(),
            link.ring_send_recv(mine[:1024], 1024)() == ranks[link.rank - 1],
        )
        if not all(bool(check.all()) for check in delivered):
            raise H3Error(f"The {self._member.transport} transport delivered wrong data. Use transport=host.")
        return mine.nbytes * (link.size - 1) / link.size / min(seconds)
