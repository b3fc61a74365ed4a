"""Sending requests to the running workers, and waiting for their replies in a way that cannot hang."""

import itertools
import logging
import queue
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn

from ..errors import H3Error, OutOfMemoryError, UnavailableError, WorkerBugError, WorkerDiedError, WorkersLostError
from ..rpc.channel import Channel, MalformedMessageError
from ..rpc.heartbeat import Heartbeat
from ..rpc.messages import NO_CALL, Call, LogLine, Outcome, Response
from ..rpc.requests import Reply, Request
from ..runtime.devices import is_out_of_memory
from .launch import end_workers

log = logging.getLogger("h3_pool")

TICK = 0.05  # seconds between checks for a cancel
SILENCE_SECONDS = 30.0  # without a heartbeat, after which a worker counts as frozen
# A request counts as stuck when every rank that still serves it has been inside one call for too long.
STALL_SECONDS = 300.0  # where nobody knows how long it should take
STEP_STALL_SECONDS, STEP_STALL_FACTOR = 90.0, 10  # for a step: these seconds, plus that many expected durations
GRACE_SECONDS = 0.5  # for the first cause of a failure to arrive after its effects
CONSENSUS_SECONDS = 5.0  # for all ranks to refuse a collective request once one has


@dataclass
class WorkerHandle:
    """What the caller has and knows of one worker."""

    channel: Channel
    machine: str
    index: int  # among that machine's workers
    pid: int
    process: subprocess.Popen[bytes] | None = None  # None on another machine
    label: str = ""  # its name in messages
    silence: float = 0.0  # seconds that we have waited since its last message
    lost: bool = False  # its connection has broken
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    crash_log_path: Path | None = None
    outbox: queue.SimpleQueue[Call | None] = field(default_factory=queue.SimpleQueue)


@dataclass
class PendingCall(Generic[Reply]):
    """A request that has been sent to some ranks, with the answers so far."""

    name: str
    ranks: tuple[int, ...]
    collective: bool
    replies: dict[int, Reply] = field(default_factory=dict)
    refusals: dict[int, H3Error] = field(default_factory=dict)  # what ranks raised

    @property
    def waiting_for(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.replies and rank not in self.refusals]


class WorkerGroup:
    """The running workers. Whatever leaves the ranks out of step stops all of them and raises an H3Error.

    `poll` is called while waiting and may raise to cancel. The workers then finish what they were asked in the
    background, and `drain` waits for that.
    """

    def __init__(self, members: Sequence[WorkerHandle], poll: Callable[[], None], patience: int = 1) -> None:
        """`patience` multiplies the time after which a worker counts as frozen."""
        self.members = members
        self.running = True
        self._patience = patience
        self._poll = poll
        self._responses: queue.SimpleQueue[tuple[int, Response]] = queue.SimpleQueue()  # each with its rank
        self._pending: dict[int, PendingCall[Any]] = {}
        self._numbers = itertools.count()
        for rank in range(len(members)):
            for loop in (self._read, self._write):
                threading.Thread(target=loop, args=(rank,), name=f"h3-pool rank {rank}", daemon=True).start()

    def _read(self, rank: int) -> None:
        """Receive a worker's messages until its connection ends. This runs in a thread for each worker."""
        member = self.members[rank]
        try:
            while True:
                message = member.channel.receive()
                member.silence = 0.0
                if isinstance(message, Heartbeat):
                    member.heartbeat = message
                elif isinstance(message, LogLine):
                    log.log(message.level, "Rank %d: %s", rank, message.text)
                elif isinstance(message, Response):
                    self._responses.put((rank, message))
                else:
                    raise MalformedMessageError(f"a worker sent a {type(message).__name__}")
                del message  # its tensors may be in the shared buffer, which is free only once they are gone
        except OSError as error:
            member.lost = True
            outcome: Outcome = "bug" if isinstance(error, MalformedMessageError) else "lost"
            self._responses.put((rank, Response(NO_CALL, outcome, str(error))))

    def _write(self, rank: int) -> None:
        """Send a worker its calls. This has a thread because sending to a frozen worker blocks."""
        member = self.members[rank]
        try:
            while (call := member.outbox.get()) is not None:
                member.channel.send(call, call.request.zero_copy)
        except OSError as error:
            self._responses.put((rank, Response(NO_CALL, "lost", str(error))))
        except Exception:  # the request holds something that cannot be sent
            self._responses.put((rank, Response(NO_CALL, "bug", traceback.format_exc())))

    def submit(self, requests: Request[Reply] | Sequence[Request[Reply]]) -> PendingCall[Reply]:
        """Send one request to every rank, or a list of them to the first ranks, one each. It does not wait."""
        by_rank = [requests] * len(self.members) if isinstance(requests, Request) else requests
        number = next(self._numbers)
        pending = PendingCall[Reply](type(by_rank[0]).__name__, tuple(range(len(by_rank))), by_rank[0].collective)
        self._pending[number] = pending
        for member, request in zip(self.members, by_rank, strict=False):
            member.outbox.put(Call(number, request))
        return pending

    def call(self, requests: Request[Reply] | Sequence[Request[Reply]], seconds: float | None = None) -> list[Reply]:
        """Submit the requests, wait for at most `seconds`, and return the replies by rank."""
        return self.wait(self.submit(requests), seconds)

    def call_first(self, request: Request[Reply], seconds: float | None = None) -> Reply:
        """Call rank 0 alone."""
        return self.call([request], seconds)[0]

    def wait(
        self,
        call: PendingCall[Reply],
        seconds: float | None = None,
        *,
        expected: float | None = None,
        cancellable: bool = True,
    ) -> list[Reply]:
        """Return the replies, by rank.

        Without a limit in `seconds`, it waits as long as any rank makes progress. `expected` is the call's usual
        duration, which sets how long a lack of progress is tolerated.
        """
        deadline = time.monotonic() + (seconds or float("inf"))
        stall = STALL_SECONDS if expected is None else STEP_STALL_SECONDS + STEP_STALL_FACTOR * expected
        stall *= self._patience
        # One refusal settles an ordinary call. After a collective, we must learn whether the ranks are still in step.
        while call.waiting_for and (call.collective or not call.refusals):
            late = [self.members[rank] for rank in call.waiting_for]
            if call.refusals:
                deadline = min(deadline, time.monotonic() + CONSENSUS_SECONDS)
                if time.monotonic() > deadline:
                    self._fail(next(iter(call.refusals.values())))
            elif time.monotonic() > deadline:
                self._fail(_stalled(late, f"did not finish {call.name} in time"))
            if seconds is None and min(member.heartbeat.still for member in late) > stall:
                self._fail(_stalled(late, f"has been stuck in {call.name} for {stall:.0f} s"))
            self._take_response(cancellable)
        if call.refusals:
            refusal = next(iter(call.refusals.values()))
            if call.collective and call.replies:  # some went on without the others
                self._fail(refusal)
            raise refusal
        return [call.replies[rank] for rank in call.ranks]

    def drain(self, seconds: float) -> None:
        """Wait for what a cancelled or refused run left behind, and notice a worker that died while idle."""
        deadline = time.monotonic() + seconds
        while self._pending or not self._responses.empty():
            if time.monotonic() > deadline:
                self._fail(H3Error("The workers are still busy with an abandoned run."))
            self._take_response()

    def _take_response(self, cancellable: bool = True) -> None:
        """Handle the next response, or count a tick of silence."""
        if cancellable:
            self._poll()
        try:
            received = self._responses.get(timeout=TICK)
        except queue.Empty:
            received = None
        if not self.running:
            raise H3Error("The pool was stopped during this run. Run it again.")
        if received is None:
            for member in self.members:  # counted in ticks, so that time spent suspended is not held against anyone
                member.silence += TICK
                if member.silence > SILENCE_SECONDS * self._patience:
                    self._fail(_stalled([member], f"has been frozen for {member.silence:.0f} s", WorkerDiedError))
            return
        rank, response = received
        if response.outcome not in ("done", "refused", "unavailable"):
            self._fail(self._first_cause(rank, response))
        call = self._pending[response.number]
        if response.outcome == "done":
            call.replies[rank] = response.value
        else:
            error_type = UnavailableError if response.outcome == "unavailable" else H3Error
            call.refusals[rank] = error_type(response.value)
        if not call.waiting_for:
            del self._pending[response.number]

    def _first_cause(self, rank: int, response: Response) -> H3Error:
        """Return the error to report. When a worker dies its peers fail too, and their responses may come first."""
        deadline = time.monotonic() + GRACE_SECONDS
        while response.outcome == "failed" and (left := deadline - time.monotonic()) > 0:
            try:
                other_rank, other = self._responses.get(timeout=left)
            except queue.Empty:
                break
            if other.outcome in ("lost", "bug") or (other.outcome == "failed" and is_out_of_memory(other.value)):
                rank, response = other_rank, other
        return _error_of(self.members[rank], response)

    def _fail(self, error: H3Error) -> NoReturn:
        self.stop()
        raise error

    def stop(self) -> None:
        """Kill this machine's workers and close every connection, which makes remote workers exit."""
        self.running = False
        end_workers([member.process for member in self.members if member.process])
        for member in self.members:
            member.outbox.put(None)
            member.channel.close()


def _error_of(member: WorkerHandle, response: Response) -> H3Error:
    detail = response.value
    if response.outcome == "lost":
        return WorkerDiedError(
            f"{member.label} is gone ({_exit_status(member.process) or detail}). If the system killed it, free "
            f"some RAM; its last output is in the console. Run again to start a new pool.{_crash_log(member)}"
        )
    if response.outcome == "bug":
        return WorkerBugError(
            f"{member.label} hit an error in H3 Pool itself, which running again will not mend. Update H3 Pool, or "
            f"report it with this text.\n{detail}"
        )
    if is_out_of_memory(detail):
        return OutOfMemoryError(
            f"{member.label} ran out of memory. Set memory lower so that more blocks stream, make the clip "
            f"smaller, or add devices.\n{detail}"
        )
    return WorkersLostError(
        f"{member.label} failed. Run again; if it recurs, report it with `h3-pool doctor`'s table.\n{detail}"
    )


def _stalled(
    late: Sequence[WorkerHandle], what: str, error_type: type[WorkersLostError] = WorkersLostError
) -> WorkersLostError:
    """Return the error for workers that are late. Those that only wait for the others are not named."""
    blamed = [member for member in late if not member.heartbeat.exchanging] or late
    stacks = "".join(
        f"\n{member.label} is at:\n{member.heartbeat.stack}" for member in blamed if member.heartbeat.stack
    )
    names = ", ".join(member.label for member in blamed)
    return error_type(f"{names} {what}. Check the device, then run again.{stacks}")


def _crash_log(member: WorkerHandle) -> str:
    try:
        stack = member.crash_log_path.read_text(errors="replace") if member.crash_log_path else ""
    except OSError:  # the worker could not create the file
        return ""
    return f"\n{stack[:8000]}" if stack else ""


def _exit_status(process: subprocess.Popen[bytes] | None) -> str | None:
    if process is None:
        return None
    try:
        code = process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return f"killed by signal {-code}" if code < 0 else f"exit code {code}"
