"""The caller's peak memory for a clip and for a film, and for each at ten times the length.

    python -m benchmarks.length [--devices cpu] [--side 256]

It uses the demo model, whose frames and latents take as much memory as the real model's. Each case runs in a new
process. The last case keeps its frames, and shows that growth would be seen.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from h3_core.cli.table import table

from .figures import Figures

MOST_GROWTH = 1.2
SHOT_FRAMES, OVERLAP = 39, 5
CLIP, FILM, KEPT = "A clip with output", "A film with output", "A clip without output"
LENGTHS = {CLIP: (39, 396), FILM: (73, 753), KEPT: (39, 396)}  # frames


def make(case: str, frames: int, side: int, devices: str) -> None:
    # Imported here, because on Linux a new process's peak starts from the size of the one that started it.
    from h3_core import H3

    with tempfile.TemporaryDirectory() as folder, H3.load("demo", devices=devices, progress=False) as h3:
        output = None if case == KEPT else Path(folder, "clip.mp4")
        if case == FILM:
            shots = [f"Shot {number}" for number in range((frames - OVERLAP) // (SHOT_FRAMES - OVERLAP))]
            shape = h3.film(
                shots, width=side, height=side, frames=SHOT_FRAMES, overlap=OVERLAP, steps=1, output=output
            ).shape
        else:
            shape = h3.generate("Cats", width=side, height=side, frames=frames, steps=1, output=output).shape
    assert shape.frames == frames


def own_peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_mebibytes(case: str, frames: int, arguments: argparse.Namespace) -> float:
    flags = ["--devices", arguments.devices, "--side", str(arguments.side), "--only", case, str(frames)]
    done = subprocess.run([sys.executable, "-m", "benchmarks.length", *flags], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{case} failed:\n{done.stderr}")
    return int(done.stdout) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--side", type=int, default=256, help="the width and the height")
    parser.add_argument("--only", nargs=2, metavar=("CASE", "FRAMES"), help="run one case, and print its peak in bytes")
    arguments = parser.parse_args()
    if arguments.only:
        make(arguments.only[0], int(arguments.only[1]), arguments.side, arguments.devices)
        print(own_peak_bytes())
        return 0
    figures = Figures()
    rows = [["Case", "Frames", "Peak MiB", "Frames", "Peak MiB", "Growth"]]
    for case, lengths in LENGTHS.items():
        short, long = (peak_mebibytes(case, frames, arguments) for frames in lengths)
        rows.append([case, str(lengths[0]), f"{short:.0f}", str(lengths[1]), f"{long:.0f}", f"{long / short:.2f}x"])
        if case != KEPT:
            figures.at_most(f"{case}: the peak at ten times the length", long / short, MOST_GROWTH)
    print(table(rows))
    return figures.finish()


if __name__ == "__main__":
    sys.exit(main())
