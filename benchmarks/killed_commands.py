"""The soak's second part: `h3-pool generate`, `film` and `batch`, killed at random moments and run again.

Nothing may be wrong: the files must be those of an undisturbed run, to the byte. Nothing may be lost: no finished file
is written again, and no kept step is sampled again. Nothing may leak: no process, temporary file or shared memory.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from h3_core.cli.table import table
from h3_core.engine.progress import Progress
from h3_core.latents import LatentsFile
from h3_core.parallel.comm.shm_barrier import SHARED_MEMORY

ROOT = Path(__file__).parent.parent
PROMPTS = "They march in\nThey play\nThey bow\nThey leave\n"
SETTINGS = ["--model", "demo", "--width", "128", "--height", "96", "--frames", "22"]
COMMANDS = {
    "generate": ["generate", "--prompt", "Cats", "--steps", "24", "--output", "out/clip.mp4"],
    "film": ["film", "prompts.txt", "--overlap", "5", "--steps", "6", "--output", "out/film.mp4"],
    "batch": ["batch", "prompts.txt", "--steps", "6", "--output", "out", "--no-per-card"],
    "batch --per-card": ["batch", "prompts.txt", "--steps", "6", "--output", "out", "--per-card"],
}
# What is killed: the caller alone, or the caller with its workers, as a closed terminal or a job scheduler does it.
FAULTS = ("caller", "caller and workers", *(() if sys.platform == "win32" else ("Ctrl-C",)))
MOST_KILLS = 2  # of one command
EARLY_SHARE = 0.15  # of the kills, which fall before sampling begins. Starting up would otherwise get most of them.
RESUME_SUFFIX = ".resume.safetensors"
TIDY_SECONDS = 20.0  # for workers and sweepers to end by themselves


@dataclass
class Attempt:
    """One run of a command in a folder of its own, which also holds its temporary files and its log."""

    folder: Path
    words: Sequence[str]
    family: set[psutil.Process] = field(default_factory=set)  # every process that it was seen to start

    def __post_init__(self) -> None:
        (self.folder / "temp").mkdir(parents=True, exist_ok=True)
        (self.folder / "prompts.txt").write_text(PROMPTS, encoding="utf-8")
        environment = os.environ | {"TMPDIR": str(self.folder / "temp"), "PYTHONPATH": str(ROOT)}
        with (self.folder / "log").open("wb") as log:
            command = [sys.executable, "-m", "h3_core", *self.words]
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(encoding="utf-8", errors="replace")

    def watch(self, seconds: float = float("inf"), until_sampling: bool = False) -> float:
        """Wait for that long, or for the command's end or its first step. Return the time that it took."""
        started = time.monotonic()
        while self.process.poll() is None and time.monotonic() - started < seconds:
            with suppress(psutil.NoSuchProcess):
                self.family.update(self.process.children(recursive=True))
            if until_sampling and "Sampling " in self.log:
                break
            time.sleep(0.02)
        return time.monotonic() - started

    def end(self, fault: str) -> bool:
        """Cause the fault, and return whether the command was still running."""
        if self.process.poll() is not None:
            return False
        victims = [self.process]
        if fault == "caller and workers":
            victims += [member for member in self.family if _is_worker(member)]
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                if fault == "Ctrl-C":
                    victim.send_signal(signal.SIGINT)
                else:
                    victim.kill()
        self.watch()
        return True

    def leaks(self) -> list[str]:
        """Wait for its processes to end by themselves, and list what is left of them."""
        deadline = time.monotonic() + TIDY_SECONDS
        while (alive := [member for member in self.family if _is_alive(member)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        for member in alive:
            member.kill()
        left = [*(self.folder / "temp").glob("h3-pool*"), *SHARED_MEMORY.glob(f"h3-pool-*-{self.process.pid}-*")]
        return [f"the process {member.pid}" for member in alive] + [str(path) for path in left]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _is_worker(process: psutil.Process) -> bool:
    try:
        return any(word.endswith("boot.py") for word in process.cmdline())
    except psutil.NoSuchProcess:
        return False


def _files(folder: Path) -> dict[Path, Path]:
    """Return the files in a run's output, by their relative paths."""
    return {path.relative_to(folder): path for path in (folder / "out").rglob("*") if path.is_file()}


@dataclass(frozen=True)
class KeptWork:
    """What a killed command left for the next run."""

    finished: dict[Path, int]  # the clips of a batch and the shots of a film, with the times when they were written
    steps: list[int]  # of each clip or shot that was under way

    @staticmethod
    def of(folder: Path, command: str) -> "KeptWork":
        files = [path for path in _files(folder).values() if not path.name.startswith(".")]
        runs = [Progress.of_file(LatentsFile.read(path), path) for path in files if path.name.endswith(RESUME_SUFFIX)]
        suffix = ".mp4" if command.startswith("batch") else ".safetensors"
        finished = [path for path in files if path.suffix == suffix and not path.name.endswith(RESUME_SUFFIX)]
        steps = [run.steps_done for run in runs if not run.finished]
        return KeptWork({path: path.stat().st_mtime_ns for path in finished}, steps)

    def losses(self, log: str | None) -> list[str]:
        """List the work that was done again. `log` is that of a run that went on from here to the end."""
        lost = [
            f"{path} was made again" for path, written in self.finished.items() if path.stat().st_mtime_ns != written
        ]
        if log is not None:
            resumed = Counter(map(int, re.findall(r"Resuming after step (\d+)", log)))
            lost += [f"{steps} kept steps were sampled again" for steps in Counter(self.steps) - resumed]
        return lost


class CommandSoak:
    def __init__(self, pool_flags: Sequence[str], folder: Path, chance: random.Random) -> None:
        self._pool_flags = pool_flags
        self._folder = folder
        self._chance = chance
        self._seconds: dict[str, tuple[float, float]] = {}  # undisturbed: until sampling begins, and from then on
        self.counts = {command: Counter[str]() for command in COMMANDS}

    def _start(self, command: str, folder: Path) -> Attempt:
        return Attempt(folder, [*COMMANDS[command], *SETTINGS, *self._pool_flags])

    def _undisturbed(self, command: str) -> Path:
        """Return the folder of a run without faults, which is made on first use."""
        folder = self._folder / command
        if command not in self._seconds:
            attempt = self._start(command, folder)
            self._seconds[command] = attempt.watch(until_sampling=True), attempt.watch()
            if attempt.process.returncode:
                raise RuntimeError(f"{command} fails even undisturbed:\n{attempt.log}")
        return folder

    def run(self, command: str, folder: Path) -> None:
        """Kill a command once or more, let it finish, and count what is wrong, lost or leaked."""
        expected = self._undisturbed(command)
        counts, attempts, kept = self.counts[command], [], []
        for _ in range(self._chance.randint(1, MOST_KILLS)):
            attempts.append(self._start(command, folder))
            was_running = self._disturb(attempts[-1], *self._seconds[command])
            kept.append(KeptWork.of(folder, command))
            if was_running:
                counts["kills"] += 1
                counts["kills that left work"] += bool(kept[-1].finished or kept[-1].steps)
        last = self._start(command, folder)
        last.watch()
        files, expected_files = _files(folder), _files(expected)
        problems = {
            "wrong": [f"it ended with: {last.log[-500:]}"] if last.process.returncode else [],
            "lost": [loss for work in kept for loss in work.losses(last.log if work is kept[-1] else None)],
            "leaked": [leak for attempt in (*attempts, last) for leak in attempt.leaks()],
        }
        problems["leaked"] += [str(name) for name in _files(folder).keys() - expected_files.keys()]
        for name, path in expected_files.items():  # a kept shot has timings in it, so only the clips are compared
            if name not in files or (name.suffix == ".mp4" and files[name].read_bytes() != path.read_bytes()):
                problems["wrong"].append(str(name))
        counts["runs"] += 1
        for kind, found in problems.items():
            counts[kind] += len(found)
            for problem in found:
                print(f"{command}, {kind}: {problem}", flush=True)

    def _disturb(self, attempt: Attempt, starting_seconds: float, working_seconds: float) -> bool:
        if self._chance.random() < EARLY_SHARE:
            attempt.watch(self._chance.uniform(0, starting_seconds))
        else:
            attempt.watch(until_sampling=True)
            attempt.watch(self._chance.uniform(0, working_seconds))
        return attempt.end(self._chance.choice(FAULTS))


def soak_commands(runs: int, pool_flags: Sequence[str], seed: int) -> bool:
    """Run the commands in turn, print what happened, and return whether all was well."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        soak = CommandSoak(pool_flags, Path(folder), random.Random(seed))
        for number in range(runs):
            soak.run(list(COMMANDS)[number % len(COMMANDS)], Path(folder, str(number)))
    columns = ["runs", "kills", "kills that left work", "wrong", "lost", "leaked"]
    rows = [[command, *(str(counts[column]) for column in columns)] for command, counts in soak.counts.items()]
    print(table([["Command", *(column.capitalize() for column in columns)], *rows]))
    print(f"The commands took {time.monotonic() - started:.0f} s.")
    return not any(counts[kind] for counts in soak.counts.values() for kind in ("wrong", "lost", "leaked"))
