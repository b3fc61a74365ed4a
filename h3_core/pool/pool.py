"""The worker pool. It starts on first use, stays warm, restarts after a failure, and ends with its owner."""

import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import TypeVar

from ..errors import H3Error, OutOfMemoryError, UnavailableError, WorkersLostError, one_of
from ..parallel.mesh import TRANSPORTS, Membership
from ..planner.hardware import Card, Hardware
from ..rpc import requests
from ..rpc.auth import Rendezvous
from ..runtime.devices import REMOTE, DeviceFacts, Vendor, library_of, resolve_devices, vendor_of
from .progress import Activity
from .scratch import Scratch
from .startup import start_workers
from .worker_group import WorkerGroup

log = logging.getLogger("h3_pool")

# Time limits.
DEVICE_SECONDS = 300.0  # for a driver to start
TRANSPORT_SECONDS = 90.0  # for a transport to start and pass its probe
DRAIN_SECONDS = 120.0  # for an abandoned request to finish; after that, restarting is likely to be quicker
UNLOAD_SECONDS = 10.0  # short, because something is waiting for the memory, and killing the workers frees it too

RESTARTS = 2  # the most in one run

T = TypeVar("T")


@dataclass
class RestartHistory:
    """The errors through which one run has lost its workers so far."""

    errors: list[type[WorkersLostError]] = field(default_factory=list)

    @property
    def shortages(self) -> int:
        """How many of them were for lack of memory."""
        return self.errors.count(OutOfMemoryError)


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


class _Resources:
    """The processes and the folder of a pool. They are held apart so that its finaliser does not keep it alive."""

    def __init__(self) -> None:
        self.group: WorkerGroup | None = None
        self.scratch: Scratch | None = None
        self.released = False  # the pool was closed for good
        self.stopped = False  # `Pool.stop` was called since the current use of the pool began
        self._owner_pid = os.getpid()

    def poll(self, user_poll: Callable[[], None]) -> None:
        """Raise if the pool was closed or stopped, or if `user_poll` raises to cancel."""
        if self.released:  # perhaps by another thread, while this one starts workers
            raise H3Error("This H3 has been closed. Load it again.")
        if self.stopped:
            raise H3Error("The pool was stopped during this run. Run it again.")
        user_poll()

    def release(self) -> None:
        if os.getpid() != self._owner_pid:  # a forked child is exiting, and these are its parent's
            return
        self.released = True
        self.clear()

    def clear(self) -> None:
        group, self.group = self.group, None
        scratch, self.scratch = self.scratch, None
        if group is not None:
            group.stop()
        if scratch is not None:
            scratch.close()


class Pool:
    """One worker process for each device.

    The workers are not tied to a model. Each request names its files, so one pool serves any model and layout.
    `poll` is called often while the pool is waited for, and may raise to cancel.
    """

    def __init__(
        self,
        devices: str | Sequence[str] = "auto",
        transport: str = "auto",
        listen: str | None = None,
        secret: str | None = None,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self.devices = resolve_devices(devices)
        self._transport = one_of("transport", transport, TRANSPORTS)
        self._poll = poll
        library = library_of(self.devices[0])
        if transport not in ("auto", "host", "gloo", library):
            raise H3Error(f"transport={transport} cannot serve {self.devices[0]}. Use auto, {library} or host.")
        if REMOTE not in self.devices and (listen or secret):
            raise H3Error(
                f"listen and secret are for several machines. Add one '{REMOTE}' to devices for each device that joins."
            )
        self._rendezvous = Rendezvous.shared(listen, secret) if REMOTE in self.devices else Rendezvous.private()
        self._workers: Workers | None = None
        self.turn = threading.RLock()  # held by the thread that is using the pool
        self.activity = Activity()
        self.restarts = 0  # how often the pool has replaced lost workers, in any stage of any job
        self._resources = _Resources()
        weakref.finalize(self, self._resources.release)

    @property
    def scratch(self) -> Path:
        """A private temporary folder. It is removed with the pool, even if this process is killed."""
        scratch = self._resources.scratch = self._resources.scratch or Scratch()
        scratch.path.mkdir(mode=0o700, exist_ok=True)  # a cleaner of old temporary files may have removed it
        return scratch.path

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers and remove the folder. The pool cannot be used again."""
        self._resources.release()

    def stop(self) -> None:
        """End the workers and any run, and remove the folder. Any thread may call this. The next use starts anew."""
        self._resources.stopped = True
        self._resources.clear()

    @property
    def closed(self) -> bool:
        return self._resources.released

    @property
    def workers(self) -> Workers | None:
        """The running workers, if any, for reading their state. To send them requests, get them from `use`."""
        return self._workers if self._workers is not None and self._workers.group.running else None

    @property
    def held(self) -> list[int]:
        """The bytes of weights on each device, as last reported."""
        group = self._resources.group
        if group is None or not group.running:
            return [0] * len(self.devices)
        return [member.heartbeat.held for member in group.members]

    def unload(self) -> None:
        """Free the weights and keep the workers. The next use loads them again. A pending cancel does not stop this."""
        with self.turn:
            if (group := self._resources.group) is not None and group.running:
                try:
                    group.wait(group.submit(requests.Unload()), UNLOAD_SECONDS, cancellable=False)
                except H3Error as error:
                    log.warning("Stopped the pool to free its memory. %s", error)

    @contextmanager
    def use(self, patience: int = 1) -> Iterator[Workers]:
        """Yield the workers, started if necessary and finished with all earlier requests. Other threads wait meanwhile.

        `patience` multiplies the timeouts of any workers that this starts.
        """
        with self.turn:
            self._forget_earlier_stop()
            if (workers := self.workers) is not None:
                try:
                    workers.group.drain(DRAIN_SECONDS)
                except H3Error as error:
                    self._resources.poll(self._poll)
                    self.activity.problem = str(error)
                    self.restarts += 1
                    log.warning("Restarting the pool. %s", error)
            if (workers := self.workers) is None:
                with self.activity.stage("start"):
                    workers = self._workers = self._start(patience)
            yield workers

    @contextmanager
    def stage(self, name: str, total: int = 0) -> Iterator[None]:
        """Reserve the pool for one stage of a job. `stop` ends the stage, even if it comes between two requests."""
        with self.turn:
            self._forget_earlier_stop()
            with self.activity.stage(name, total):
                yield

    def _forget_earlier_stop(self) -> None:
        """Let a new use begin after a `stop`. Inside a stage the stop stays in force, so that it ends the stage."""
        if self.activity.progress is None:
            self._resources.stopped = False

    def run_with_restarts(self, work: Callable[[Workers], T], restarts: RestartHistory | None = None) -> T:
        """Call `work`, and call it again on new workers if it loses them. The timeouts double at each restart.

        Calls that pass the same `restarts` share one limit on the number of restarts.
        """
        errors = (restarts or RestartHistory()).errors
        while True:
            try:
                with self.use(patience=2 ** len(errors)) as workers:
                    return work(workers)
            except WorkersLostError as error:
                self.activity.problem = str(error)
                if len(errors) == RESTARTS:
                    raise type(error)(f"After {RESTARTS} restarts of the pool: {error}") from None
                errors.append(type(error))
                self.restarts += 1
                log.warning("Resuming on new workers (restart %d of %d). %s", len(errors), RESTARTS, error)

    def _start(self, patience: int) -> Workers:
        resources = self._resources
        wanted = self._transport
        poll = partial(resources.poll, self._poll)  # a method of ours would let the group keep the pool alive
        poll()
        members = start_workers(self.devices, self._rendezvous, self.scratch, poll)
        group = resources.group = WorkerGroup(members, poll, patience)
        try:
            facts, machines = _introduce(group)
            transport = transport_for(wanted, facts, machines)
            try:
                link, network = _join(group, machines, transport)
            except H3Error as error:
                if wanted != "auto" or transport == "host" or resources.released or resources.stopped:
                    raise
                log.warning(
                    "%s did not start, so the pool falls back to the host-staged transport. %s", transport, error
                )
                group.stop()  # a library that failed or hung leaves its processes unusable
                self._transport = "host"
                return self._start(patience)
        except BaseException:
            group.stop()
            raise
        devices = ", ".join(f"{rank_facts.device} ({rank_facts.model})" for rank_facts in facts)
        log.info("H3 Pool is up on %s, over %s.", devices, transport)
        kernels = self._workers.kernels if self._workers else {}
        return Workers(group, facts, machines, transport, link, network, kernels)


def _introduce(group: WorkerGroup) -> tuple[tuple[DeviceFacts, ...], tuple[int, ...]]:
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


def _join(group: WorkerGroup, machines: tuple[int, ...], transport: str) -> tuple[float, float]:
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
