"""Many mixed jobs with faults at random moments: killed workers, cancelled jobs, and killed callers.

    python -m benchmarks.soak [--jobs 200] [--commands 30] [--devices cpu,cpu] [--seed 0]

The jobs, clips and films, share one pool. Each that is not cancelled must give the bits that it gave undisturbed, and
nothing may pile up. The commands are processes of their own, which `killed_commands.py` kills and runs again.
"""

import argparse
import logging
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from h3_core import H3, CacheConfig, Clip, Film, Keyframe, Lora, Reference, Shot
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.cli.table import table
from h3_core.engine.execution import ExecutionConfig
from h3_core.planner.search import ParallelConfig
from h3_core.pool.pool import Pool

from .killed_commands import soak_commands

GROWTH = 1.1  # of memory, from the undisturbed runs to the last tenth of the jobs


class Cancelled(BaseException):
    """Raised where ComfyUI would raise its own."""


@dataclass(frozen=True)
class Kind:
    """One kind of job: a layout, and the arguments of `generate`, or of `film` if they have shots."""

    parallel: ParallelConfig
    options: dict[str, Any]


def kinds(devices: int, folder: Path) -> list[Kind]:
    picture = torch.rand(96, 128, 3, generator=torch.Generator().manual_seed(0))
    save_file({"blocks.0.norm1.diff": torch.linspace(-1, 1, 128)}, folder / "lora.safetensors")
    extras: list[dict[str, Any]] = [
        {},
        {"sampler": "res_multistep", "frames": 39},
        {"conditions": [Keyframe(picture), Keyframe(picture.flip(0), -1)]},
        {"conditions": [Reference.image(picture)], "width": 288},
        {"loras": [Lora(folder / "lora.safetensors")]},
        {"vsa_sparsity": 0.5},
        {"cache": CacheConfig(fn=1, mask="110101")},
        {"cache": CacheConfig.preset("spectrum").changed(warmup=2)},
        {"shots": [Shot("They march in"), Shot("They play"), Shot("They leave", overlap=0)], "overlap": 5, "steps": 2},
    ]
    layouts = [ParallelConfig(ulysses=devices), ParallelConfig(tensor=devices), ParallelConfig(ring=devices)]
    usual = {"width": 128, "height": 96, "frames": 22, "steps": 6}
    return [
        Kind(layout, usual | extra)
        for extra in extras
        for layout in layouts
        if not (layout.ring and "vsa_sparsity" in extra)  # sparse attention does not run under Ring
    ]


class Soak:
    def __init__(self, devices: str, transport: str, folder: Path) -> None:
        self.cancel = threading.Event()
        self.pool = Pool(devices, transport, poll=self._poll)
        self._checkpoint = open_checkpoint(demo.build_random(folder), {})
        self._cancelled_at = 0.0
        self.outcomes = Counter[str]()
        self.cancel_seconds: list[float] = []  # until a cancelled job returned
        self.notice_seconds: list[float] = []  # until the pool noticed a killed worker

    def _poll(self) -> None:
        if self.cancel.is_set():
            raise Cancelled

    def generate(self, kind: Kind) -> Clip | Film:
        h3 = H3(self._checkpoint, self.pool, ExecutionConfig(kind.parallel), progress=False)
        if "shots" in kind.options:
            return h3.film(**kind.options)
        return h3.generate("A brass band of cats", **kind.options)

    def _interrupt(self) -> None:
        self._cancelled_at = time.monotonic()
        self.cancel.set()

    def _kill(self, rank: int) -> None:
        if workers := self.pool.workers:
            psutil.Process(workers.group.members[rank].pid).kill()
            killed = time.monotonic()
            self.outcomes["kills"] += 1
            while workers.group.running and self.pool.activity.progress:
                time.sleep(0.005)
            if not workers.group.running:
                self.notice_seconds.append(time.monotonic() - killed)

    def job(self, kind: Kind, expected: Clip | Film, seconds: float, chance: random.Random) -> None:
        """Run one job, perhaps with a fault at a random moment of the `seconds` that it takes undisturbed."""
        kill_weight = 0 if "cache" in kind.options else 1  # a kill loses the cache, which changes the result
        [fault] = chance.choices(["none", "kill", "cancel"], [3, kill_weight, 1])
        rank = chance.randrange(len(self.pool.devices))
        actions = {"none": lambda: None, "kill": lambda: self._kill(rank), "cancel": self._interrupt}
        timer = threading.Timer(chance.uniform(0, seconds), actions[fault])
        timer.start()
        try:
            clip = self.generate(kind)
            is_same = clip.video.equal(expected.video) and clip.audio.equal(expected.audio)
            self.outcomes["right" if is_same else "wrong"] += 1
        except Cancelled:
            self.cancel_seconds.append(time.monotonic() - self._cancelled_at)
            self.outcomes["cancelled"] += 1
        finally:
            timer.cancel()
            timer.join()
            self.cancel.clear()

    def footprint(self) -> tuple[float, int, int, int]:
        """Return the MiB, open files and processes of the whole pool, and the caller's threads."""
        with self.pool.use():
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            files = sum(member.num_handles() if sys.platform == "win32" else member.num_fds() for member in family)
            mebibytes = sum(member.memory_info().rss for member in family) / 2**20
            return mebibytes, files, len(family), threading.active_count()


def soak_jobs(arguments: argparse.Namespace) -> bool:
    """Run the jobs on one pool, print what happened, and return whether all was well."""
    chance = random.Random(arguments.seed)
    expected, undisturbed_footprints, footprints = [], [], []
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(arguments.devices, arguments.transport, Path(folder))
        with soak.pool:
            mix = kinds(len(soak.pool.devices), Path(folder))
            soak.generate(mix[0])
            # The baseline covers every kind, since the files that a worker keeps mapped depend on its last jobs.
            for kind in mix:
                expected.append(soak.generate(kind))
                undisturbed_footprints.append(soak.footprint())
            for index in chance.choices(range(len(mix)), k=arguments.jobs):
                soak.job(mix[index], expected[index], sum(expected[index].report["seconds"].values()), chance)
                footprints.append(soak.footprint())
    tenth = max(1, arguments.jobs // 10)
    first = [max(column) for column in zip(*undisturbed_footprints, strict=True)]
    last = [max(column) for column in zip(*footprints[-tenth:], strict=True)]
    rows = [
        [name, *(f"{peak:.0f}" for peak in peaks)]
        for name, peaks in (("undisturbed runs", first), ("last tenth", last))
    ]
    print(table([["Peak of the", "MiB", "Open files", "Processes", "Threads"], *rows]))
    print(f"{dict(soak.outcomes)} in {time.monotonic() - started:.0f} s")
    for name, seconds in (("A cancel returned", soak.cancel_seconds), ("A kill was noticed", soak.notice_seconds)):
        if seconds:
            print(f"{name} in {statistics.median(seconds):.2f} s (median), and at most {max(seconds):.2f} s.")
    flat = last[0] <= GROWTH * first[0] and all(end <= start for start, end in zip(first[1:], last[1:], strict=True))
    return flat and not soak.outcomes["wrong"] and not psutil.Process().children()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="on one pool")
    parser.add_argument("--commands", type=int, default=30, help="of generate, film and batch, each killed and rerun")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("h3_pool").setLevel(logging.ERROR)
    jobs_are_well = not arguments.jobs or soak_jobs(arguments)
    pool_flags = ["--devices", arguments.devices, "--transport", arguments.transport]
    commands_are_well = not arguments.commands or soak_commands(arguments.commands, pool_flags, arguments.seed)
    return 0 if jobs_are_well and commands_are_well else 1


if __name__ == "__main__":
    sys.exit(main())
