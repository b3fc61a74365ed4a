"""Everything that needs a real GPU, in ten minutes and with no network: `python -m benchmarks.gpu_check`.

It runs the GPU tests, the doctor, the benchmark and the main job, with two ranks on one card, and prints one table.
Each part is a process of its own, which is stopped when its time is up, so a part that fails or hangs costs only
itself. Without a GPU, `--device cpu` rehearses the same commands at a small size.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from h3_core.cli.table import table
from h3_core.runtime.devices import Vendor, resolve_devices, vendor_of

from .figures import Figure, read_figures

ROOT = Path(__file__).resolve().parents[1]
# The parts that run at the same time, and their share of the seconds. What a stage leaves over goes to the later ones.
# The tests and the doctor time nothing and need little memory, so they can share the card.
STAGES = {("tests", "doctor"): 0.35, ("benchmark",): 0.4, ("main_job",): 0.25}
PART_NAMES = [name for stage in STAGES for name in stage]
LOG_TAIL = 25  # the lines that are shown of a part that failed
MAX_CELL = 110  # characters
RESULTS = {True: "ok", False: "FAILED", None: ""}


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[str]  # of Python
    needs: str | None = None  # a package without which it is skipped


def all_parts(device: str, logs: Path) -> list[Part]:
    def figures_flag(name: str) -> list[str]:
        return ["--figures", str(logs / f"{name}.jsonl")]

    on_cpu = vendor_of(device) is Vendor.CPU
    timed = ["fast", "decode"] if on_cpu else ["forward", "fast", "decode", "request"]
    two_ranks = ["--devices", f"{device},{device}"]
    benchmark = ["-m", "benchmarks", *timed, "--devices", device, "--repeats", "2", "--seconds", "4"]
    return [
        Part("tests", ["-m", "pytest", "tests/gpu", "-v", "-k", "not doctor"], needs="pytest"),
        Part("doctor", ["-m", "h3_core", "doctor", *two_ranks]),
        Part("benchmark", [*benchmark, *figures_flag("benchmark")]),
        Part("main_job", ["-m", "benchmarks.main_job", *two_ranks, *figures_flag("main_job")]),
    ]


def run_stages(parts: Sequence[Part], end: float, logs: Path) -> Iterator[tuple[Part, list[Figure]]]:
    """Run the parts stage by stage, so that all have ended by the monotonic time `end`."""
    stages = [[part for part in parts if part.name in names] for names in STAGES]
    shares = [share if stage else 0 for stage, share in zip(stages, STAGES.values(), strict=True)]
    for index, stage in enumerate(stages):
        if stage:
            seconds = (end - time.monotonic()) * shares[index] / sum(shares[index:])
            print(f"Running {' and '.join(part.name for part in stage)} for at most {seconds:.0f} s...", flush=True)
            with ThreadPoolExecutor(len(stage)) as threads:
                yield from zip(stage, threads.map(partial(run_part, seconds=seconds, logs=logs), stage), strict=True)


def run_part(part: Part, seconds: float, logs: Path) -> list[Figure]:
    """Run a part for at most `seconds`, and return its outcome and its figures."""
    if part.needs and importlib.util.find_spec(part.needs) is None:
        return [Figure("Outcome", f"skipped, since {part.needs} is not installed")]
    log = logs / f"{part.name}.log"
    figures = logs / f"{part.name}.jsonl"
    figures.unlink(missing_ok=True)
    started = time.monotonic()
    exit_code = _run_python(part.arguments, seconds, log)
    ending = "stopped, since its time was up" if exit_code is None else f"exit code {exit_code}"
    outcome = Figure("Outcome", f"{ending}, after {time.monotonic() - started:.0f} s", met=exit_code == 0)

    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    if not outcome.met:
        print("\n".join([f"The end of {log}:", *lines[-LOG_TAIL:]]), flush=True)
    return [outcome, *_counts(part.name, lines), *read_figures(figures)]


def _run_python(arguments: Sequence[str], seconds: float, log: Path) -> int | None:
    """Return the exit code, or None if the process had to be stopped."""
    # The part's temporary files are removed here, since a process that is stopped cannot remove them.
    with log.open("wb") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = os.environ | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output) as process:
            try:
                return process.wait(max(seconds, 0))
            except subprocess.TimeoutExpired:
                _kill_with_children(psutil.Process(process.pid))
                return None


def _kill_with_children(process: psutil.Process) -> None:
    """End a part and its workers, which would otherwise keep the card's memory from the next part."""
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            member.kill()


def _counts(part: str, lines: Sequence[str]) -> list[Figure]:
    """Count the results in the output of pytest or of the doctor, and name each failure."""
    if part == "tests":
        rows = [line for line in lines if line.startswith("tests/gpu/") and "::" in line]
        marks = {"passed": " PASSED", "skipped": " SKIPPED", "failed": " FAILED", "broken": " ERROR"}
    elif part == "doctor":
        rows = [" ".join(line.split()) for line in lines if line.startswith("|")]
        marks = {"passed": "| ok |", "failed": "| FAILED |"}
    else:
        return []
    counts = ", ".join(f"{sum(mark in row for row in rows)} {result}" for result, mark in marks.items())
    failures = [row.rpartition("::")[2] for row in rows if " FAILED" in row or " ERROR" in row]
    return [Figure("Checks", counts), *(Figure("Check", failure, met=False) for failure in failures)]


def _cell(text: str) -> str:
    return " ".join(text.replace("|", " ").split())[:MAX_CELL]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PART_NAMES)} (default: all)")
    parser.add_argument("--device", default="auto", help="(default: the first GPU)")
    parser.add_argument("--seconds", type=float, default=570, help="for all the parts together (default: %(default)s)")
    parser.add_argument("--logs", type=Path, help="the folder for each part's output (default: a new temporary one)")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(PART_NAMES):
        parser.error(f"choose parts among {', '.join(PART_NAMES)}")
    end = time.monotonic() + arguments.seconds
    device = resolve_devices(arguments.device)[0]
    if vendor_of(device) is Vendor.CPU and arguments.device == "auto":
        parser.error("no GPU is visible. Give --device cpu to rehearse without one")
    logs = (arguments.logs or Path(tempfile.mkdtemp(prefix="h3-gpu-check-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)

    parts = [part for part in all_parts(device, logs) if part.name in (arguments.parts or PART_NAMES)]
    rows = [["Part", "Measure", "Value", "Result"]]
    for part, figures in run_stages(parts, end, logs):
        for figure in figures:
            rows.append([part.name, _cell(figure.measure), _cell(figure.value), RESULTS[figure.met]])
    summary = table(rows)
    (logs / "summary.md").write_text(summary + "\n", encoding="utf-8")
    print(f"\n{summary}\n\nEach part's whole output is in {logs}.")
    return 1 if any(row[-1] == RESULTS[False] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
