"""H3 Pool beside diffusers and ComfyUI's own H3, on whatever devices are present: `python -m benchmarks [PART ...]`.

It needs no network and no weights. On a CPU it is a short guard against clear regressions. The exit code is 1 if a
target is missed or a part fails.
"""

import argparse
import logging
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from h3_core.runtime.devices import huge_pages, resolve_devices

from . import counts, pool, speed
from .bench import Bench
from .figures import Figures

PARTS = {
    "forward": speed.forward,
    "fast": speed.fast,
    "decode": speed.decode,
    "request": speed.request,
    "scaling": pool.scaling,
    "overhead": pool.overhead,
    "memory": counts.memory,
    "traffic": counts.traffic,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="in all, after which an engine is not run again")
    parser.add_argument("--figures", type=Path, help="a file to which each figure is appended, as a line of JSON")
    arguments = parser.parse_args()
    if set(arguments.parts) - PARTS.keys() or arguments.repeats < 1 or not arguments.seconds > 0:
        parser.error(f"choose parts among {', '.join(PARTS)}, at least one repeat, and seconds above 0")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    logging.getLogger("h3_pool").setLevel(logging.WARNING)
    devices = resolve_devices(arguments.devices)
    if devices[0] == "cpu":
        os.environ.update(huge_pages(os.environ))  # the peers and the floor get what our workers get
    figures = Figures(arguments.figures)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(devices, Path(folder), figures, arguments.repeats, arguments.seconds)
        print(f"{bench.device.describe().model}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for name in arguments.parts or PARTS:
            try:
                PARTS[name](bench)
            except Exception as error:  # it is reported and fails the run, but the other parts are still worth having
                traceback.print_exc()
                figures.add(f"The part {name}", f"{type(error).__name__}: {error}", met=False)
    return figures.finish()


if __name__ == "__main__":
    sys.exit(main())
