"""Starting this machine's workers, and accepting their connections and those of workers on other machines.

The listening port is open only until all of them have connected.
"""

import errno
import logging
import os
import queue
import selectors
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from ..errors import H3Error, WorkerDiedError
from ..rpc import shm_buffer
from ..rpc.auth import Rendezvous, admit
from ..rpc.worker_args import crash_log_path
from ..runtime.devices import REMOTE
from . import worker_group
from .launch import CALLERS_MACHINE, end_workers, start_worker
from .worker_group import TICK, WorkerHandle

log = logging.getLogger("h3_pool")

STARTUP_SECONDS = 300.0
MAX_HANDSHAKES = 256  # at once, so that strangers cannot use up threads or descriptors

_MORE_FILES = "Close some files, or raise the limit on open files with `ulimit -n`."
_MORE_MEMORY = "Each worker needs shared memory. Free some RAM, or raise the container's limits or those of `ulimit`."
REMEDIES: dict[int | None, str] = {  # for what the system may run out of
    errno.EMFILE: _MORE_FILES,
    errno.ENFILE: _MORE_FILES,
    errno.ENOMEM: _MORE_MEMORY,
    errno.ENOSPC: _MORE_MEMORY,
    errno.EFBIG: _MORE_MEMORY,
    errno.EAGAIN: "End some programs, or raise the limit on processes with `ulimit -u`.",
}


def start_workers(
    devices: Sequence[str], rendezvous: Rendezvous, scratch: Path, poll: Callable[[], None], patience: int = 1
) -> list[WorkerHandle]:
    """Wait until every device has a worker, and return them in rank order: machine by machine, this one first.

    `patience` multiplies the time after which a worker counts as frozen.
    """
    local_devices = [device for device in devices if device != REMOTE]
    remote_count = len(devices) - len(local_devices)
    try:
        listener = socket.create_server((rendezvous.host, rendezvous.port))
    except OSError as error:
        remedy = REMEDIES.get(error.errno, "Use an address of this machine and a free port.")
        raise H3Error(f"Cannot listen on {rendezvous}: {error.strerror}. {remedy}") from None
    processes: list[subprocess.Popen[bytes]] = []
    workers: dict[tuple[str, int], WorkerHandle] = {}  # by machine, and index on that machine
    shm_buffers: list[tuple[shm_buffer.ShmBuffer | None, shm_buffer.ShmBuffer | None]] = []
    with listener, ExitStack() as descriptors:
        acceptor = _Acceptor(listener, rendezvous.secret)
        rendezvous = replace(rendezvous, port=listener.getsockname()[1])
        try:
            for index in range(len(local_devices)):
                handle = shm_buffer.create()
                if isinstance(handle, int):
                    descriptors.callback(os.close, handle)
                shm_buffers.append((None, None) if handle is None else shm_buffer.open_pair(handle))
                processes.append(start_worker(rendezvous, CALLERS_MACHINE, local_devices, index, scratch, {}, handle))
            if remote_count:
                log.info(
                    "Waiting for %d remote device(s): run `h3-pool worker --join %s` on their machines.",
                    remote_count,
                    rendezvous,
                )
            deadline = time.monotonic() + STARTUP_SECONDS
            pulses = [_Pulse(process) for process in processes]
            while len(workers) < len(devices):
                poll()
                _check_running(local_devices, processes)
                starting = [index for index in range(len(processes)) if (CALLERS_MACHINE, index) not in workers]
                for index in starting:
                    pulses[index].check(local_devices[index], worker_group.SILENCE_SECONDS * patience)
                if time.monotonic() > deadline:
                    raise _too_late(
                        [local_devices[index] for index in starting], len(devices) - len(workers), rendezvous
                    )
                if (worker := acceptor.next_worker()) is None:
                    continue
                # A local worker, which has a process, is watched by `_check_running` instead.
                workers = {key: other for key, other in workers.items() if other.process or _is_connected(other)}
                if worker.machine == CALLERS_MACHINE:
                    worker.process = processes[worker.index]
                    worker.crash_log_path = crash_log_path(scratch, worker.index)
                    worker.channel.outbox, worker.channel.inbox = shm_buffers[worker.index]
                elif sum(machine != CALLERS_MACHINE for machine, _ in workers) == remote_count:
                    log.warning("%s offers more devices than are listed as remote; one is left out.", worker.machine)
                    worker.channel.close()
                    continue
                workers[worker.machine, worker.index] = worker
        except BaseException as error:
            end_workers(processes)
            for worker in workers.values():
                worker.channel.close()
            if isinstance(error, OSError):
                remedy = REMEDIES.get(error.errno, "Run again; if it recurs, report it.")
                raise H3Error(f"Cannot start the workers: {error.strerror or error}. {remedy}") from None
            raise
    return [workers[key] for key in sorted(workers)]


def _is_connected(worker: WorkerHandle) -> bool:
    """Return whether a remote worker is still connected. One that left during startup must give up its place.

    The messages that this discards can only be heartbeats.
    """
    with selectors.DefaultSelector() as selector:
        selector.register(worker.channel.connection, selectors.EVENT_READ)
        try:
            while selector.select(0):
                worker.channel.receive()
        except OSError:
            worker.channel.close()
            return False
    return True


def _check_running(local_devices: Sequence[str], processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Raise if a local worker has ended."""
    for device, process in zip(local_devices, processes, strict=True):
        if (code := process.poll()) is not None:
            # A worker that a signal killed may do better next time, and a WorkerDiedError is retried.
            error_type = WorkerDiedError if code < 0 else H3Error
            raise error_type(
                f"The worker for {device} ended while starting (exit code {code}). Its output is in the console; check "
                "that requirements.txt is installed in this Python."
            )


def _too_late(starting: Sequence[str], absent: int, rendezvous: Rendezvous) -> H3Error:
    """Return the error for `absent` workers that missed the deadline. This machine's among them are `starting`."""
    if starting:
        return H3Error(
            f"The worker for {', '.join(starting)} was still starting after {STARTUP_SECONDS:.0f} s. Check that Python "
            "is on a fast disk, that RAM is free, and that no security program is scanning or blocking it."
        )
    return H3Error(
        f"{absent} worker(s) did not connect to {rendezvous} within {STARTUP_SECONDS:.0f} s. Check the firewall, and "
        "that `h3-pool worker --join` runs on their machines."
    )


class _Pulse:
    """Tells a frozen worker from one that starts slowly. It sends no heartbeat yet, but it uses processor time."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._pid = process.pid
        self._used = 0.0  # processor seconds, at the last look
        self._ticks = 0
        self._still = 0.0  # counted in ticks, so that time for which the caller is suspended does not count

    def check(self, device: str, limit: float) -> None:
        """Count one tick of waiting, and raise if the worker has not run for `limit` seconds."""
        self._ticks += 1
        self._still += TICK
        if self._ticks % round(1 / TICK):  # one look a second is enough
            return
        try:
            process = psutil.Process(self._pid)
            # On Windows, a virtual environment's python.exe only starts the real interpreter and waits for it.
            used = sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))
        except psutil.Error:  # one of them has just ended
            return
        if used != self._used:
            self._used = used
            self._still = 0.0
        elif self._still > limit:
            raise WorkerDiedError(
                f"The worker for {device} has been frozen for {self._still:.0f} s while starting. Check the device and "
                "the disk that Python is on, then run again."
            )


class _Acceptor:
    """Accepts and authenticates connections. Each handshake has a thread, so that a silent client delays no worker."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        listener.settimeout(TICK)
        self._listener = listener
        self._secret = secret
        self._admitted: queue.SimpleQueue[WorkerHandle] = queue.SimpleQueue()
        self._handshake_slots = threading.Semaphore(MAX_HANDSHAKES)

    def next_worker(self) -> WorkerHandle | None:
        """Wait briefly for a connection, and return a worker whose handshake has finished, if there is one."""
        try:
            connection, (host, _) = self._listener.accept()
        except OSError as error:  # no connection came, or it was dropped at once
            if error.errno in REMEDIES:
                raise
        else:
            if self._handshake_slots.acquire(blocking=False):
                threading.Thread(target=self._handshake, args=(connection, host), daemon=True).start()
            else:
                connection.close()
        return None if self._admitted.empty() else self._admitted.get()

    def _handshake(self, connection: socket.socket, host: str) -> None:
        try:
            channel = admit(connection, self._secret)
            machine, index, pid = channel.receive()
            connection.settimeout(None)
            self._admitted.put(WorkerHandle(channel, machine, index, pid))
        except OSError as error:
            log.warning("Turned away a connection from %s: %s.", host, error)
            connection.close()
        finally:
            self._handshake_slots.release()
