"""One generation of running workers: sending them requests, and waiting in a way that cannot hang."""

import itertools
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ..errors import H3Error, OutOfMemoryError, WorkersLostError
from ..rpc.channel import ZERO_COPY_JOBS, Channel
from ..rpc.heartbeat import Heartbeat
from ..runtime.devices import is_out_of_memory
from .launch import end_workers

TICK = 0.05  # seconds between looks at the cancel flag
SILENCE_SECONDS = 30.0  # without a heartbeat, after which a worker counts as frozen
# And so it does when all busy ranks have been inside one call for this long,
STALL_SECONDS = 300.0  # where nobody knows how long the job should take,
STEP_STALL_SECONDS, STEP_STALL_FACTOR = 90.0, 10  # or for this long plus that many expected durations.
GRACE_SECONDS = 0.5  # for the first cause of a failure to arrive after its effects
CONSENSUS_SECONDS = 5.0  # for all ranks to refuse a collective request once one has


@dataclass
class WorkerHandle:
    channel: Channel
    machine: str
    index: int
    pid: int
    process: subprocess.Popen[bytes] | None = None  # None on another machine
    label: str = ""
    silence: float = 0.0
    lost: bool = False
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    crash_log_path: Path | None = None
    outbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)


@dataclass
class PendingCall:
    number: int
    job: str
    ranks: tuple[int, ...]
    collective: bool
    results: dict[int, Any] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)

    @property
    def answered(self) -> bool:
        return len(self.results) + len(self.refusals) == len(self.ranks)


class WorkerGroup:
    """Whatever leaves ranks out of step stops all of them and raises an H3Error.

    `poll` is called while waiting and may raise to cancel. The workers then finish what they were asked in the
    background, and `drain` waits for that.
    """

    def __init__(self, members: Sequence[WorkerHandle], poll: Callable[[], None], patience: int = 1) -> None:
        """`patience` multiplies the time after which a worker counts as frozen."""
        self.members, self.running, self._patience = members, True, patience
        self._poll = poll
        self._events: queue.SimpleQueue[tuple[int, int, str, Any]] = queue.SimpleQueue()
        self._open: dict[int, PendingCall] = {}
        self._numbers = itertools.count()
        for rank in range(len(members)):
            for carry in (self._read, self._write):
                threading.Thread(target=carry, args=(rank,), name=f"h3-pool rank {rank}", daemon=True).start()

    def _read(self, rank: int) -> None:
        member = self.members[rank]
        try:
            while True:
                message, member.silence = member.channel.receive(), 0.0
                if isinstance(message, Heartbeat):
                    member.heartbeat = message
                else:
                    self._events.put((rank, message[0], message[1], message[2]))
                del message
        except (OSError, TypeError, LookupError) as error:
            member.lost = True
            self._events.put((rank, -1, "lost", str(error)))

    def _write(self, rank: int) -> None:
        """In a thread, because sending to a frozen worker blocks."""
        member = self.members[rank]
        try:
            while (message := member.outbox.get()) is not None:
                member.channel.send(message, zero_copy=message[1] in ZERO_COPY_JOBS)
        except Exception as error:
            self._events.put((rank, -1, "lost", str(error)))

    def ask(self, job: str, arguments: Mapping[int, dict[str, Any]], *, collective: bool = False) -> PendingCall:
        """`arguments` is by rank. In a collective job, ranks wait for each other."""
        request = PendingCall(next(self._numbers), job, tuple(arguments), collective)
        self._open[request.number] = request
        for rank, own in arguments.items():
            self.members[rank].outbox.put((request.number, job, own))
        return request

    def ask_all(self, job: str, *, collective: bool = False, **arguments: Any) -> PendingCall:
        return self.ask(job, dict.fromkeys(range(len(self.members)), arguments), collective=collective)

    def wait(
        self,
        request: PendingCall,
        seconds: float | None = None,
        *,
        expected: float | None = None,
        cancellable: bool = True,
    ) -> list[Any]:
        """The results, by rank. Without a limit in `seconds`, it waits as long as any rank moves."""
        deadline = time.monotonic() + (seconds or float("inf"))
        stall = STALL_SECONDS if expected is None else STEP_STALL_SECONDS + STEP_STALL_FACTOR * expected
        while not request.answered and (request.collective or not request.refusals):
            if request.refusals:
                deadline = min(deadline, time.monotonic() + CONSENSUS_SECONDS)
            late = [self.members[r] for r in request.ranks if r not in request.results and r not in request.refusals]
            if time.monotonic() > deadline and request.refusals:
                self._fail(H3Error(next(iter(request.refusals.values()))))
            if time.monotonic() > deadline:
                self._fail(_stalled(late, f"did not finish '{request.job}' in time"))
            if seconds is None and min(member.heartbeat.still for member in late) > stall * self._patience:
                self._fail(_stalled(late, f"has been stuck in '{request.job}' for {stall * self._patience:.0f} s"))
            self._take_event(cancellable)
        if request.refusals:
            problem = next(iter(request.refusals.values()))
            if request.collective and request.results:
                self._fail(H3Error(problem))
            raise H3Error(problem)
        return [request.results[rank] for rank in request.ranks]

    def drain(self, seconds: float) -> None:
        """Wait for what a cancelled or refused run left behind, and notice a worker that died while idle."""
        deadline = time.monotonic() + seconds
        while self._open or not self._events.empty():
            if time.monotonic() > deadline:
                self._fail(H3Error("The workers are still busy with an abandoned run."))
            self._take_event()

    def _take_event(self, cancellable: bool = True) -> None:
        if cancellable:
            self._poll()
        try:
            event = self._events.get(timeout=TICK)
        except queue.Empty:
            event = None
        if not self.running:
            raise H3Error("The pool was stopped during this run. Run it again.")
        if event is None:
            for member in self.members:  # counted in ticks, so that time spent suspended is not held against anyone
                member.silence += TICK
                if member.silence > SILENCE_SECONDS * self._patience:
                    self._fail(_stalled([member], f"has been frozen for {member.silence:.0f} s"))
            return
        rank, number, outcome, value = event
        if outcome in ("lost", "failed"):
            self._fail(self._first_cause(rank, outcome, value))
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
            return WorkersLostError(
                f"{member.label} is gone ({_exit_status(member.process) or detail}). If the system killed it, free "
                f"some RAM; its last output is in the console. Run again to start a new pool.{_crash(member)}"
            )
        if is_out_of_memory(detail):
            return OutOfMemoryError(
                f"{member.label} ran out of memory. Set memory lower so that more blocks stream, make the clip "
                f"smaller, or add devices.\n{detail}"
            )
        return WorkersLostError(
            f"{member.label} failed. Run again; if it recurs, report it with `h3-pool doctor`'s table.\n{detail}"
        )

    def _fail(self, error: H3Error) -> NoReturn:
        self.stop()
        raise error

    def stop(self) -> None:
        self.running = False
        end_workers([member.process for member in self.members if member.process])
        for member in self.members:
            member.outbox.put(None)
            member.channel.close()


def _stalled(late: Sequence[WorkerHandle], what: str) -> WorkersLostError:
    """Those that only wait for the others are not to blame."""
    blamed = [member for member in late if not member.heartbeat.exchanging] or late
    stacks = "".join(
        f"\n{member.label} is at:\n{member.heartbeat.stack}" for member in blamed if member.heartbeat.stack
    )
    names = ", ".join(member.label for member in blamed)
    return WorkersLostError(f"{names} {what}. Check the device, then run again.{stacks}")


def _crash(member: WorkerHandle) -> str:
    try:
        stack = member.crash_log_path.read_text(errors="replace") if member.crash_log_path else ""
    except OSError:  # it could not make the file
        return ""
    return f"\n{stack[:8000]}" if stack else ""


def _exit_status(process: subprocess.Popen[bytes] | None) -> str | None:
    try:
        code = None if process is None else process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if code is None else f"killed by signal {-code}" if code < 0 else f"exit code {code}"
