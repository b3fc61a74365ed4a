"""Getting to know new workers, choosing their transport, and joining them into one process group."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from ..errors import H3Error, UnavailableError
from ..parallel.mesh import Membership
from ..planner.hardware import Card, Hardware
from ..rpc import requests
from ..runtime.devices import DeviceFacts, Vendor, library_of, vendor_of
from .worker_group import WorkerGroup

log = logging.getLogger("h3_pool")

DEVICE_SECONDS = 300.0  # for a driver to start
TRANSPORT_SECONDS = 90.0  # for a transport to start and pass its probe


@dataclass(frozen=True)
class Workers:
    """The running workers of a pool, with what was learnt about them as they started."""

    group: WorkerGroup
    facts: tuple[DeviceFacts, ...]  # by rank
    machines: tuple[int, ...]  # the number of each rank's machine
    transport: str
    link: float  # bytes a second between ranks on one machine
    network: float  # bytes a second between all the ranks
    # The attention kernel that each rank chose, for each kind of run. It is kept across restarts.
    kernels: dict[object, Sequence[str | None]]

    def hardware(self) -> Hardware:
        """Describe the devices for the planner.

        Memory is measured anew each time, because other programs, ComfyUI among them, take it and give it back.
        """
        states = self.group.call(requests.MeasureMemory(), DEVICE_SECONDS)
        places = [(machine, facts.device) for machine, facts in zip(self.machines, self.facts, strict=True)]
        cards = []
        for rank, (facts, state) in enumerate(zip(self.facts, states, strict=True)):
            free = None
            if state.device is not None:  # ranks that share a device divide what is free and what they hold
                sharing = [other.device for other, place in zip(states, places, strict=True) if place == places[rank]]
                free = (state.device[0] + sum(memory[1] for memory in sharing if memory)) // len(sharing)
            machine, ram = self.machines[rank], state.host_available
            card = Card(facts.model, free, facts.tflops, machine, facts.upload, ram, int8=facts.int8)
            cards.append(replace(card, int8_tops=facts.int8_tops, memory_rate=facts.memory_rate))
        return Hardware(tuple(cards), self.link, self.network, overlaps=not self.on_cpu)

    @property
    def on_cpu(self) -> bool:
        return vendor_of(self.facts[0].device) is Vendor.CPU


def introduce(group: WorkerGroup) -> tuple[tuple[DeviceFacts, ...], tuple[int, ...]]:
    """Ask each worker about its device and label it for messages. Return the answers, and each rank's machine."""
    for rank, member in enumerate(group.members):
        member.label = f"Rank {rank}"
    facts = tuple(group.call(requests.Describe(), DEVICE_SECONDS))
    for member, rank_facts in zip(group.members, facts, strict=True):
        device = rank_facts.device
        member.label += f" ({device} on {member.machine})" if member.machine else f" ({device})"
        if library_of(device) != library_of(facts[0].device):
            raise H3Error(
                f"{member.label} is another kind of device than {facts[0].device}. A pool uses devices of one kind."
            )
    names = list(dict.fromkeys(member.machine for member in group.members))
    return facts, tuple(names.index(member.machine) for member in group.members)


def transport_for(wanted: str, facts: Sequence[DeviceFacts], machines: Sequence[int]) -> str:
    """Choose the transport. `auto` is the vendor's library, such as NCCL, where that can work, and else `host`."""
    library = library_of(facts[0].device)
    if library == "gloo" or len(facts) == 1 or wanted in ("gloo", "host"):
        return library if wanted == "auto" else wanted
    same_machine = [(facts[i], facts[j]) for i, j in permutations(range(len(facts)), 2) if machines[i] == machines[j]]
    if not all(rank_facts.has_library for rank_facts in facts):
        obstacle = f"this torch has no {library}"
    elif any(a.device == b.device for a, b in same_machine):
        obstacle = f"{library} cannot put two ranks on one device"
    elif wanted == "auto" and len(set(machines)) == 1 and any(b.device not in a.peers for a, b in same_machine):
        obstacle = "the devices have no peer access"
    else:
        return library
    if wanted != "auto":
        raise UnavailableError(f"transport={wanted} cannot be used: {obstacle}. Use transport=host.")
    log.info("Using the host-staged transport: %s.", obstacle)
    return "host"


def join(group: WorkerGroup, machines: tuple[int, ...], transport: str) -> tuple[float, float]:
    """Form the process group, and return its speed in bytes a second: within a machine, and between all ranks."""
    ranks = range(len(machines))
    name = f"h3-pool-{secrets.token_hex(8)}"
    key = secrets.token_hex(16)
    store = group.call_first(requests.OpenStore(), TRANSPORT_SECONDS) if len(set(machines)) > 1 else None
    memberships = [Membership(rank, machines, transport, name, key) for rank in ranks]
    group.call([requests.JoinGroup(member, store) for member in memberships], TRANSPORT_SECONDS)

    def speed(groups: Sequence[Sequence[int]]) -> float:
        speeds = group.call(requests.ProbeLinks(tuple(map(tuple, groups))), TRANSPORT_SECONDS)
        return min((speed for speed in speeds if speed), default=float("inf"))

    overall = speed([tuple(ranks)])
    if store is None:  # there is only one machine
        return overall, overall
    ranks_by_machine = [[rank for rank in ranks if machines[rank] == machine] for machine in sorted(set(machines))]
    return speed(ranks_by_machine), overall
