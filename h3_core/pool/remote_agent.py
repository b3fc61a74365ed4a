"""`h3-pool worker` offers this machine's devices to a pool on another machine, for as long as the command runs."""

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

MAX_CRASHES = 3  # in a row, on one device
HEALTHY_SECONDS = 60.0  # a worker that lived this long was set up correctly, so its crash is not counted


def serve(rendezvous: Rendezvous, devices: Sequence[str], scratch: Path, library: dict[str, list[str]]) -> NoReturn:
    """Keep one worker running for each device.

    A worker exits when its pool stops, which frees its device. A fresh one then waits for the pool to start again.
    """
    machine = f"{socket.gethostname()}-{secrets.token_hex(2)}"
    processes: dict[int, subprocess.Popen[bytes]] = {}
    crashes = [0] * len(devices)
    started_at = [0.0] * len(devices)
    log.info("Offering %s to the pool at %s. Press Ctrl-C to stop.", ", ".join(devices), rendezvous)
    try:
        while True:
            for index, device in enumerate(devices):
                exit_code = processes[index].poll() if index in processes else 0
                if exit_code is None:  # still running
                    continue
                if exit_code == REFUSED:
                    raise H3Error(
                        f"The pool at {rendezvous} did not accept this machine. Set the same {SECRET_VARIABLE} and "
                        "install the same H3 Pool version on both."
                    )
                crashed_early = exit_code != 0 and time.monotonic() - started_at[index] < HEALTHY_SECONDS
                crashes[index] = crashes[index] + 1 if crashed_early else 0
                started_at[index] = time.monotonic()
                if crashes[index] == MAX_CRASHES:
                    raise H3Error(
                        f"The worker for {device} crashed {MAX_CRASHES} times in a row. Fix what its output above "
                        "shows."
                    )
                processes[index] = start_worker(rendezvous, machine, devices, index, scratch, library)
            time.sleep(0.5)
    finally:
        end_workers(list(processes.values()))
