"""Starting this machine's workers and letting them, and any from other machines, in. The port closes once all are."""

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
    """The members in rank order: this machine's, then each other machine's."""
    local = [device for device in devices if device != REMOTE]
    remote = len(devices) - len(local)
    try:
        listener = socket.create_server((rendezvous.host, rendezvous.port))
    except OSError as error:
        raise H3Error(
            f"Cannot listen on {rendezvous}: {error.strerror}. Use an address of this machine and a free port."
        ) from None
    processes: list[subprocess.Popen[bytes]] = []
    members: dict[tuple[str, int], WorkerHandle] = {}
    mailboxes: list[tuple[shm_buffer.ShmBuffer | None, shm_buffer.ShmBuffer | None]] = []
    with listener, ExitStack() as descriptors:
        door = _Acceptor(listener, rendezvous.secret)
        rendezvous = replace(rendezvous, port=listener.getsockname()[1])
        try:
            for index in range(len(local)):
                if isinstance(handle := shm_buffer.create(), int):
                    descriptors.callback(os.close, handle)
                mailboxes.append((None, None) if handle is None else shm_buffer.open_pair(handle))
                processes.append(start_worker(rendezvous, CALLERS_MACHINE, local, index, scratch, {}, handle))
            if remote:
                log.info(
                    "Waiting for %d remote device(s): run `h3-pool worker --join %s` on their machines.",
                    remote,
                    rendezvous,
                )
            deadline = time.monotonic() + STARTUP_SECONDS
            while len(members) < len(devices):
                poll()
                _check(local, processes, len(devices) - len(members), rendezvous, deadline)
                if (member := door.next_member()) is None:
                    continue
                members = {key: other for key, other in members.items() if other.process or _still_there(other)}
                if member.machine == CALLERS_MACHINE:
                    member.process, member.crash_log_path = (
                        processes[member.index],
                        crash_log_path(scratch, member.index),
                    )
                    member.channel.outbox, member.channel.inbox = mailboxes[member.index]
                elif sum(machine != CALLERS_MACHINE for machine, _ in members) == remote:
                    log.warning("%s offers more devices than are listed as remote; one is left out.", member.machine)
                    member.channel.close()
                    continue
                members[member.machine, member.index] = member
        except BaseException:
            end_workers(processes)
            for member in members.values():
                member.channel.close()
            raise
    return [members[key] for key in sorted(members)]


def _still_there(member: WorkerHandle) -> bool:
    """A guest that left while others were awaited must give up its place. So far it has sent only heartbeats."""
    with selectors.DefaultSelector() as selector:
        selector.register(member.channel.connection, selectors.EVENT_READ)
        try:
            while selector.select(0):
                member.channel.receive()
        except OSError:
            member.channel.close()
            return False
    return True


def _check(
    local: Sequence[str],
    processes: Sequence[subprocess.Popen[bytes]],
    absent: int,
    rendezvous: Rendezvous,
    deadline: float,
) -> None:
    for device, process in zip(local, processes, strict=True):
        if (code := process.poll()) is not None:
            raise (WorkersLostError if code < 0 else H3Error)(  # one that was killed may do better next time
                f"The worker for {device} ended while starting (exit code {code}). Its output is in the console; check "
                "that requirements.txt is installed in this Python."
            )
    if time.monotonic() > deadline:
        raise H3Error(
            f"{absent} worker(s) did not connect to {rendezvous} within {STARTUP_SECONDS:.0f} s. Check the firewall "
            "and, for remote devices, that `h3-pool worker --join` runs on their machines."
        )


class _Acceptor:
    """Each handshake has its own thread, so a stranger who says nothing delays nobody."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        listener.settimeout(TICK)
        self._listener, self._secret = listener, secret
        self._admitted: queue.SimpleQueue[WorkerHandle] = queue.SimpleQueue()
        self._room = threading.Semaphore(MAX_HANDSHAKES)

    def next_member(self) -> WorkerHandle | None:
        try:
            connection, (host, _) = self._listener.accept()
        except OSError:  # nobody came, or left again at once
            pass
        else:
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._greet, args=(connection, host), daemon=True).start()
            else:
                connection.close()
        return None if self._admitted.empty() else self._admitted.get()

    def _greet(self, connection: socket.socket, host: str) -> None:
        try:
            channel = admit(connection, self._secret)
            machine, index, pid = channel.receive()
            connection.settimeout(None)
            self._admitted.put(WorkerHandle(channel, machine, index, pid))
        except OSError as error:
            log.warning("Turned away a connection from %s: %s.", host, error)
            connection.close()
        finally:
            self._room.release()
