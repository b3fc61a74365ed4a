"""Starting and ending worker processes on this machine."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from ..devices import worker_environment
from .network import Rendezvous

log = logging.getLogger("h3_pool")

CALLERS_MACHINE = ""
REFUSED = 3  # a worker's exit code when the pool does not accept it


@dataclass(frozen=True)
class Orders:
    """What a worker is told at birth. It arrives on standard input, where no other user can read the secret."""

    rendezvous: Rendezvous
    machine: str
    index: int  # among that machine's workers
    device: str
    threads: int
    parent: int
    scratch: str
    library: dict[str, list[str]]  # for each part, where else this machine may keep its files
    mailbox: int | str | None

    @staticmethod
    def parse(text: bytes) -> "Orders":
        fields = json.loads(text)
        return Orders(Rendezvous(**fields.pop("rendezvous")), **fields)


def last_words(scratch: str | Path, index: int) -> Path:
    """Where a worker writes its stack if native code crashes it."""
    return Path(scratch, f"crash-{index}.txt")


def start_worker(
    rendezvous: Rendezvous,
    machine: str,
    devices: Sequence[str],
    index: int,
    scratch: Path,
    library: dict[str, list[str]],
    mailbox: int | str | None = None,
) -> subprocess.Popen[bytes]:
    threads = max(1, torch.get_num_threads() // len(devices))
    orders = Orders(rendezvous, machine, index, devices[index], threads, os.getpid(), str(scratch), library, mailbox)
    flags = ["-s"] if sys.flags.no_user_site else []  # as portable ComfyUI runs
    command = [sys.executable, *flags, str(Path(__file__).with_name("boot.py"))]
    inherited = [mailbox] if isinstance(mailbox, int) else []
    environment = worker_environment(os.environ, devices[index])
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=inherited)
    assert process.stdin is not None
    try:
        with process.stdin:
            process.stdin.write(json.dumps(asdict(orders)).encode())
    except BrokenPipeError:
        pass  # it has already ended, which the caller will see
    return process


def end_workers(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Workers hold nothing worth saving, and one stuck in a collective would not answer a gentler request."""
    for process in processes:
        process.kill()
    for process in processes:
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            log.warning("Worker process %d is stuck in a driver call and has not ended yet.", process.pid)
