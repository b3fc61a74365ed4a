"""Starting and ending worker processes on this machine."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ..rpc.auth import Rendezvous
from ..rpc.worker_args import WorkerArgs
from ..runtime.devices import worker_environment

log = logging.getLogger("h3_pool")

BOOT_SCRIPT = Path(__file__).parents[1] / "worker" / "boot.py"
CALLERS_MACHINE = ""  # the machine name that workers on the caller's machine go by


def start_worker(
    rendezvous: Rendezvous,
    machine: str,
    devices: Sequence[str],
    index: int,
    scratch: Path,
    library: dict[str, list[str]],
    shm_handle: int | str | None = None,
) -> subprocess.Popen[bytes]:
    """Start the worker for `devices[index]`. `devices` are all of this machine's, which share its CPU threads."""
    threads = max(1, torch.get_num_threads() // len(devices))
    args = WorkerArgs(
        rendezvous, machine, index, devices[index], threads, os.getpid(), str(scratch), library, shm_handle
    )
    flags = ["-s"] if sys.flags.no_user_site else []  # portable ComfyUI runs Python with this flag
    command = [sys.executable, *flags, str(BOOT_SCRIPT)]
    inherited = [shm_handle] if isinstance(shm_handle, int) else []
    environment = worker_environment(os.environ, devices[index])
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=inherited)
    assert process.stdin is not None
    try:
        with process.stdin:
            process.stdin.write(json.dumps(asdict(args)).encode())
    except BrokenPipeError:
        pass  # it has already ended, which the caller will see
    return process


def end_workers(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Kill the workers. They hold nothing worth saving, and one stuck in a collective answers nothing gentler."""
    for process in processes:
        process.kill()
    for process in processes:
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            log.warning("Worker process %d is stuck in a driver call and has not ended yet.", process.pid)
