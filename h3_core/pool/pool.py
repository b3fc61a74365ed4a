"""The worker pool. It starts on first use, stays warm, restarts after a failure, and ends with its owner."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..errors import H3Error, OutOfMemoryError, WorkerDiedError, WorkersLostError, one_of
from ..parallel.mesh import TRANSPORTS
from ..rpc import requests
from ..rpc.auth import Rendezvous
from ..runtime.devices import REMOTE, library_of, resolve_devices
from .joining import Workers, introduce, join, transport_for
from .progress import Activity
from .scratch import Scratch
from .startup import start_workers
from .worker_group import WorkerGroup

log = logging.getLogger("h3_pool")

DRAIN_SECONDS = 120.0  # for an abandoned request to finish; after that, restarting is likely to be quicker
UNLOAD_SECONDS = 10.0  # short, because something is waiting for the memory, and killing the workers frees it too

STARTED = "started"  # an empty file in the scratch folder, which goes if the workers' files there do
RESTARTS = 2  # the most without progress between them

T = TypeVar("T")


@dataclass
class RestartHistory:
    """How one run has lost its workers so far."""

    in_a_row: int = 0  # restarts since the run last made progress
    shortages: int = 0  # restarts, of all so far, that were for lack of memory
    done: int = 0  # the steps or frames that were finished at the last restart


class _Resources:
    """The processes and the folder of a pool. They are held apart so that its finaliser does not keep it alive."""

    def __init__(self) -> None:
        self.group: WorkerGroup | None = None
        self.scratch: Scratch | None = None
        self.released = False  # the pool was closed for good
        self.stopped = False  # `Pool.stop` was called since the current use of the pool began
        self._owner_pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the pool's owner, with which it shares the workers' connections."""
        return os.getpid() != self._owner_pid

    def check_owner(self) -> None:
        if self.inherited:
            raise H3Error(
                "This H3 belongs to the process that this one was forked from. Use it there, or call H3.load in this "
                "process."
            )

    def poll(self, user_poll: Callable[[], None]) -> None:
        """Raise if the pool was closed or stopped, or if `user_poll` raises to cancel."""
        if self.released:  # perhaps by another thread, while this one starts workers
            raise H3Error("This H3 has been closed. Load it again.")
        if self.stopped:
            raise H3Error("The pool was stopped during this run. Run it again.")
        user_poll()

    def release(self) -> None:
        self.released = True
        self.clear()

    def clear(self) -> None:
        if self.inherited:
            return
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
        self.nested_stages = 0  # how many stages have run inside a sampling run, each of which may displace its weights
        self._sampling = False
        self._resources = _Resources()
        weakref.finalize(self, self._resources.release)

    @property
    def scratch(self) -> Path:
        """A private temporary folder. It is removed with the pool, even if this process is killed."""
        self._resources.check_owner()
        scratch = self._resources.scratch = self._resources.scratch or Scratch()
        scratch.restore()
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
        self._resources.check_owner()
        with self.turn:
            self._refuse_inside_sampling("unload its weights")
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
        self._resources.check_owner()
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
        """Reserve the pool for one stage of a job. `stop` ends the stage, even if it comes between two requests.

        A sampling run's callback may encode and decode, but the workers hold only one sampling run at a time.
        """
        self._resources.check_owner()
        with self.turn:
            self._forget_earlier_stop()
            if self.activity.progress is None:
                self._replace_workers_without_folder()
            was_sampling = self._sampling
            if name in ("start", "sample"):
                self._refuse_inside_sampling("make another clip")
            if was_sampling:
                self.nested_stages += 1
            self._sampling = was_sampling or name == "sample"
            try:
                with self.activity.stage(name, total):
                    yield
            finally:
                self._sampling = was_sampling

    def _refuse_inside_sampling(self, action: str) -> None:
        """Raise if the thread that holds the turn is in a sampling run, and so is calling from its callback."""
        if self._sampling:
            raise H3Error(f"The pool cannot {action} from inside on_step. Do that after the run has returned.")

    def _replace_workers_without_folder(self) -> None:
        """Stop workers that may still need a removed folder: more than two meet there to form a new layout's groups."""
        workers = self.workers
        if workers is not None and not (self.scratch / STARTED).exists() and len(self.devices) > 2:
            log.warning("Starting new workers, because the pool's temporary folder was removed.")
            workers.group.stop()

    def _forget_earlier_stop(self) -> None:
        """Let a new use begin after a `stop`. Inside a stage the stop stays in force, so that it ends the stage."""
        if self.activity.progress is None:
            self._resources.stopped = False

    def run_with_restarts(self, work: Callable[[Workers], T], restarts: RestartHistory | None = None) -> T:
        """Call `work`, and call it again on new workers if it loses them. The timeouts double at each restart.

        Calls that pass the same `restarts` share one limit on the number of restarts. Progress resets it.
        """
        history = restarts or RestartHistory()
        while True:
            try:
                with self.use(patience=2**history.in_a_row) as workers:
                    result = work(workers)
            except WorkersLostError as error:
                self._count_restart(history, error)
            else:
                history.in_a_row = 0
                return result

    def _count_restart(self, history: RestartHistory, error: WorkersLostError) -> None:
        """Record the loss of the workers, or raise if new ones have been tried often enough."""
        self.activity.problem = str(error)
        if (progress := self.activity.progress) is not None and progress.done > history.done:
            history.done = progress.done
            history.in_a_row = 0
        if history.in_a_row == RESTARTS:
            raise type(error)(f"After {RESTARTS} restarts of the pool: {error}") from None
        history.in_a_row += 1
        history.shortages += isinstance(error, OutOfMemoryError)
        self.restarts += 1
        log.warning("Resuming on new workers (restart %d of %d). %s", history.in_a_row, RESTARTS, error)

    def _start(self, patience: int, died_joining: bool = False) -> Workers:
        """Start and join the workers. `died_joining` says that one of the last set died while they joined."""
        resources = self._resources
        wanted = self._transport
        poll = partial(resources.poll, self._poll)  # a method of ours would let the group keep the pool alive
        poll()
        with suppress(OSError):  # a full disk only costs the next job a restart
            (self.scratch / STARTED).touch()
        members = start_workers(self.devices, self._rendezvous, self.scratch, poll, patience)
        group = resources.group = WorkerGroup(members, poll, patience)
        try:
            facts, machines = introduce(group)
            transport = transport_for(wanted, facts, machines)
            try:
                link, network = join(group, machines, transport)
            except H3Error as error:
                if wanted != "auto" or transport == "host" or resources.released or resources.stopped:
                    raise
                group.stop()  # a library that failed or hung leaves its processes unusable
                if isinstance(error, WorkerDiedError) and not died_joining:  # one death does not prove it faulty
                    self.restarts += 1
                    log.warning("Starting the workers again. %s", error)
                    return self._start(patience, died_joining=True)
                log.warning(
                    "%s did not start, so the pool falls back to the host-staged transport. %s", transport, error
                )
                self._transport = "host"
                return self._start(patience)
        except BaseException:
            group.stop()
            raise
        devices = ", ".join(f"{rank_facts.device} ({rank_facts.model})" for rank_facts in facts)
        log.info("H3 Pool is up on %s, over %s.", devices, transport)
        kernels = self._workers.kernels if self._workers else {}
        return Workers(group, facts, machines, transport, link, network, kernels)
