"""What a worker process is started with, and how it reports an ending that no message can."""

import json
from dataclasses import dataclass
from pathlib import Path

from .auth import Rendezvous

LORAS, CONTROLNETS = "loras", "controlnets"  # in a library: folders of such files
REFUSED = 3  # a worker's exit code when the pool does not accept it


@dataclass(frozen=True)
class WorkerArgs:
    """What a worker is told at birth. It arrives on standard input, where no other user can read the secret."""

    rendezvous: Rendezvous
    machine: str
    index: int  # among that machine's workers
    device: str
    threads: int
    parent: int
    scratch: str
    library: dict[str, list[str]]  # for each part, where else this machine may keep its files
    shm_handle: int | str | None

    @staticmethod
    def parse(text: bytes) -> "WorkerArgs":
        fields = json.loads(text)
        return WorkerArgs(Rendezvous(**fields.pop("rendezvous")), **fields)


def crash_log_path(scratch: str | Path, index: int) -> Path:
    """Where a worker writes its stack if native code crashes it."""
    return Path(scratch, f"crash-{index}.txt")
