"""Joining the process group, and the links along each axis of a layout."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ..devices import LIBRARIES, Device
from ..errors import H3Error
from .host import HostLink
from .layout import Layout
from .link import Alone, LibraryLink, Link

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
    tensor: Link
    ulysses: Link
    ring: Link


@dataclass(frozen=True)
class Membership:
    """What a worker needs to know to take its place among the others."""

    rank: int
    machines: tuple[int, ...]  # of each rank
    transport: str
    name: str  # random, and the same for the whole pool


class Fabric:
    """A rank's connection to the rest. A gloo group carries agreement; tensors take the chosen transport.

    Creating a link is itself collective, so all ranks ask for the same links in the same order.
    """

    def __init__(self, member: Membership, device: Device, store: dist.Store | None, scratch: Path) -> None:
        self.rank, self.size = member.rank, len(member.machines)
        self._member, self._device, self._scratch = member, device, scratch
        self._links: dict[Groups, Link] = {}
        if self.size > 1:
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)
        self.world = self.link((tuple(range(self.size)),))

    def link(self, groups: Groups) -> Link:
        """This rank's link, out of a partition of all ranks."""
        if groups not in self._links:
            links = [self._connect(group, f"{self._member.name}-{len(self._links)}-{group[0]}") for group in groups]
            self._links[groups] = next(link for link in links if link is not None)
        return self._links[groups]

    def _connect(self, ranks: Sequence[int], name: str) -> Link | None:
        if len(ranks) == 1:
            return Alone() if self.rank in ranks else None
        transport = self._member.transport
        library = "gloo" if transport == "host" else transport
        group = dist.new_group(list(ranks), timeout=TIMEOUT, backend=library)
        if not isinstance(group, dist.ProcessGroup):  # this rank is no member
            return None
        if transport == "host" and len({self._member.machines[rank] for rank in ranks}) == 1:
            return HostLink(group, self._device, name, self._scratch)
        return LibraryLink(group, torch.device("cpu") if library == "gloo" else self._device.torch)

    def mesh(self, layout: Layout) -> Mesh:
        return Mesh(layout, self.rank, *(self.link(layout.groups(axis)) for axis in ("tensor", "ulysses", "ring")))

    def agree(self, digest: bytes) -> None:
        """Raise on every rank unless all hold the same digest. Exchanges between different plans would hang."""
        if self.size == 1:
            return
        digests = [torch.empty(len(digest), dtype=torch.uint8) for _ in range(self.size)]
        dist.all_gather(digests, torch.tensor(list(digest), dtype=torch.uint8))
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
        delivered = (
            received.view(link.size, -1) == ranks[:, None],
            link.all_reduce(mine[:1024].clone()) == ranks.sum(),
            link.pass_on(mine[:1024], 1024)() == ranks[link.rank - 1],
        )
        if not all(bool(check.all()) for check in delivered):
            raise H3Error(f"The {self._member.transport} transport delivered wrong data. Use transport=host.")
        return mine.nbytes * (link.size - 1) / link.size / min(seconds)
