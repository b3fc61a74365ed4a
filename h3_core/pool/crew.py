"""One generation of running workers: sending them requests, and waiting in a way that cannot hang."""

import itertools
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..devices import is_out_of_memory
from ..errors import H3Error, OutOfMemoryError
from .launch import end_workers
from .messages import Channel

TICK = 0.05  # seconds between looks at the cancel flag
SILENCE_SECONDS = 60.0  # without a heartbeat, after which a worker counts as frozen
GRACE_SECONDS = 0.5  # for the first cause of a failure to arrive after its effects
CONSENSUS_SECONDS = 5.0  # for all ranks to refuse a collective request once one has


@dataclass
class Member:
    channel: Channel
    machine: str
    index: int
    pid: int
    process: subprocess.Popen[bytes] | None = None  # None on another machine
    label: str = ""
    silence: float = 0.0
    held: int = 0  # bytes of weights
    outbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)


@dataclass
class Request:
    number: int
    job: str
    ranks: tuple[int, ...]
    collective: bool
    results: dict[int, Any] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)

    @property
    def answered(self) -> bool:
        return len(self.results) + len(self.refusals) == len(self.ranks)


class Crew:
    """Whatever leaves ranks out of step stops all of them and raises an H3Error.

    `poll` is called while waiting and may raise to cancel. The workers then finish what they were asked in the
    background, and `drain` waits for that.
    """

    def __init__(self, members: Sequence[Member], poll: Callable[[], None]) -> None:
        self.members, self.running = members, True
        self._poll = poll
        self._events: queue.SimpleQueue[tuple[int, int, str, Any]] = queue.SimpleQueue()
        self._open: dict[int, Request] = {}
        self._numbers = itertools.count()
        for rank in range(len(members)):
            for carry in (self._read, self._write):
                threading.Thread(target=carry, args=(rank,), name=f"h3-pool rank {rank}", daemon=True).start()

    def _read(self, rank: int) -> None:
        member = self.members[rank]
        try:
            while True:
                message, member.silence = member.channel.receive(), 0.0
                if isinstance(message, int):  # a heartbeat
                    member.held = message
                else:
                    number, outcome, value = message
                    self._events.put((rank, number, outcome, value))
        except OSError as error:
            self._events.put((rank, -1, "lost", str(error)))

    def _write(self, rank: int) -> None:
        """In a thread, because sending to a frozen worker blocks."""
        member = self.members[rank]
        try:
            while (message := member.outbox.get()) is not None:
                member.channel.send(message)
        except Exception as error:
            self._events.put((rank, -1, "lost", str(error)))

    def ask(self, job: str, arguments: Mapping[int, dict[str, Any]], *, collective: bool = False) -> Request:
        """`arguments` is by rank. In a collective job, ranks wait for each other."""
        request = Request(next(self._numbers), job, tuple(arguments), collective)
        self._open[request.number] = request
        for rank, own in arguments.items():
            self.members[rank].outbox.put((request.number, job, own))
        return request

    def ask_all(self, job: str, *, collective: bool = False, **arguments: Any) -> Request:
        return self.ask(job, dict.fromkeys(range(len(self.members)), arguments), collective=collective)

    def wait(self, request: Request, seconds: float = float("inf"), *, cancellable: bool = True) -> list[Any]:
        """The results, by rank."""
        deadline = time.monotonic() + seconds
        while not request.answered and (request.collective or not request.refusals):
            if request.refusals:
                deadline = min(deadline, time.monotonic() + CONSENSUS_SECONDS)
            if time.monotonic() > deadline:
                late = [
                    self.members[r].label
                    for r in request.ranks
                    if r not in request.results and r not in request.refusals
                ]
                self._fail(
                    next(iter(request.refusals.values()), f"{', '.join(late)} did not finish '{request.job}' in time.")
                )
            self._take_event(cancellable)
        if request.refusals:
            problem = next(iter(request.refusals.values()))
            if request.collective and request.results:
                self._fail(problem)
            raise H3Error(problem)
        return [request.results[rank] for rank in request.ranks]

    def drain(self, seconds: float) -> None:
        """Wait for what a cancelled or refused run left behind, and notice a worker that died while idle."""
        deadline = time.monotonic() + seconds
        while self._open or not self._events.empty():
            if time.monotonic() > deadline:
                self._fail("The workers are still busy with an abandoned run.")
            self._take_event()

    def _take_event(self, cancellable: bool = True) -> None:
        if not self.running:
            raise H3Error("The pool was stopped during this run. Run it again.")
        if cancellable:
            self._poll()
        try:
            rank, number, outcome, value = self._events.get(timeout=TICK)
        except queue.Empty:
            for member in self.members:  # counted in ticks, so that time spent suspended is not held against anyone
                member.silence += TICK
                if member.silence > SILENCE_SECONDS:
                    self._fail(
                        f"{member.label} has been frozen for {SILENCE_SECONDS:.0f} s. Check the device, then run again."
                    )
            return
        if outcome in ("lost", "failed"):
            error = self._first_cause(rank, outcome, value)
            self.stop()
            raise error
        request = self._open[number]
        (request.results if outcome == "done" else request.refusals)[rank] = value
        if request.answered:
            del self._open[number]

    def _first_cause(self, rank: int, outcome: str, detail: str) -> H3Error:
        """When a worker dies its peers fail too, and their reports may come first."""
        deadline = time.monotonic() + GRACE_SECONDS
        while outcome != "lost" and (left := deadline - time.monotonic()) > 0:
            try:
                other, _, other_outcome, other_detail = self._events.get(timeout=left)
            except queue.Empty:
                break
            if other_outcome == "lost" or (other_outcome == "failed" and is_out_of_memory(other_detail)):
                rank, outcome, detail = other, other_outcome, other_detail
        member = self.members[rank]
        if outcome == "lost":
            return H3Error(
                f"{member.label} is gone ({_exit_status(member.process) or detail}). If the system killed it, free "
                "some RAM; its last output is in the console. Run again to start a new pool."
            )
        if is_out_of_memory(detail):
            return OutOfMemoryError(
                f"{member.label} ran out of memory. Set memory lower so that more blocks stream, make the clip "
                f"smaller, or add devices.\n{detail}"
            )
        return H3Error(
            f"{member.label} failed. Run again; if it recurs, report it with `h3-pool doctor`'s table.\n{detail}"
        )

    def _fail(self, problem: str) -> NoReturn:
        self.stop()
        raise H3Error(problem)

    def stop(self) -> None:
        self.running = False
        end_workers([member.process for member in self.members if member.process])
        for member in self.members:
            member.outbox.put(None)
            member.channel.close()


def _exit_status(process: subprocess.Popen[bytes] | None) -> str | None:
    try:
        code = None if process is None else process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if code is None else f"killed by signal {-code}" if code < 0 else f"exit code {code}"
