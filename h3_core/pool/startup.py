"""Starting this machine's workers, and accepting their connections and those of workers on other machines.

The listening port is open only until all of them have connected.
"""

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

from ..errors import H3Error, WorkersLostError
from ..rpc import shm_buffer
from ..rpc.auth import Rendezvous, admit
from ..rpc.worker_args import crash_log_path
from ..runtime.devices import REMOTE
from .launch import CALLERS_MACHINE, end_workers, start_worker
from .worker_group import TICK, WorkerHandle

log = logging.getLogger("h3_pool")

STARTUP_SECONDS = 300.0
MAX_HANDSHAKES = 256  # at once, so that strangers cannot use up threads or descriptors


def start_workers(
    devices: Sequence[str], rendezvous: Rendezvous, scratch: Path, poll: Callable[[], None]
) -> list[WorkerHandle]:
    """Wait until every device has a worker, and return them in rank order: machine by machine, this one first."""
    local_devices = [device for device in devices if device != REMOTE]
    remote_count = len(devices) - len(local_devices)
    try:
        listener = socket.create_server((rendezvous.host, rendezvous.port))
    except OSError as error:
        raise H3Error(
            f"Cannot listen on {rendezvous}: {error.strerror}. Use an address of this machine and a free port."
        ) from None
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
            while len(workers) < len(devices):
                poll()
                _check_startup(local_devices, processes, len(devices) - len(workers), rendezvous, deadline)
                if (worker := acceptor.next_worker()) is None:
                    continue
                # A local worker, which has a process, is watched by `_check_startup` instead.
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
        except BaseException:
            end_workers(processes)
            for worker in workers.values():
                worker.channel.close()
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


def _check_startup(
    local_devices: Sequence[str],
    processes: Sequence[subprocess.Popen[bytes]],
    absent: int,
    rendezvous: Rendezvous,
    deadline: float,
) -> None:
    """Raise if a local worker has ended, or if the deadline has passed."""
    for device, process in zip(local_devices, processes, strict=True):
        if (code := process.poll()) is not None:
            # A worker that a signal killed may do better next time, and a WorkersLostError is retried.
            error_type = WorkersLostError if code < 0 else H3Error
            raise error_type(
                f"The worker for {device} ended while starting (exit code {code}). Its output is in the console; check "
                "that requirements.txt is installed in this Python."
            )
    if time.monotonic() > deadline:
        raise H3Error(
            f"{absent} worker(s) did not connect to {rendezvous} within {STARTUP_SECONDS:.0f} s. Check the firewall "
            "and, for remote devices, that `h3-pool worker --join` runs on their machines."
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
        except OSError:  # no connection came, or it was dropped at once
            pass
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
