"""`h3-pool worker`: lending this machine's devices to a pool on another, for as long as the command runs."""

import logging
import secrets
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import H3Error
from ..rpc.auth import SECRET_VARIABLE, Rendezvous
from ..rpc.worker_args import REFUSED
from .launch import end_workers, start_worker

log = logging.getLogger("h3_pool")

MAX_CRASHES = 3
SOUND_SECONDS = 60.0  # a worker that lived this long did not crash for being set up wrongly


def serve(rendezvous: Rendezvous, devices: Sequence[str], scratch: Path, library: dict[str, list[str]]) -> NoReturn:
    """A worker leaves with its pool, which frees its device; a fresh one then waits for the pool to start again."""
    machine = f"{socket.gethostname()}-{secrets.token_hex(2)}"
    processes: dict[int, subprocess.Popen[bytes]] = {}
    crashes, born = [0] * len(devices), [0.0] * len(devices)
    log.info("Offering %s to the pool at %s. Press Ctrl-C to stop.", ", ".join(devices), rendezvous)
    try:
        while True:
            for index, device in enumerate(devices):
                code = processes[index].poll() if index in processes else 0
                if code is None:
                    continue
                if code == REFUSED:
                    raise H3Error(
                        f"The pool at {rendezvous} did not accept this machine. Set the same {SECRET_VARIABLE} and "
                        "install the same H3 Pool version on both."
                    )
                crashes[index] = crashes[index] + 1 if code and time.monotonic() - born[index] < SOUND_SECONDS else 0
                born[index] = time.monotonic()
                if crashes[index] == MAX_CRASHES:
                    raise H3Error(
                        f"The worker for {device} crashed {MAX_CRASHES} times in a row. Fix what its output above "
                        "shows."
                    )
                processes[index] = start_worker(rendezvous, machine, devices, index, scratch, library)
            time.sleep(0.5)
    finally:
        end_workers(list(processes.values()))
