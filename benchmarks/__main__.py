"""H3 Pool beside diffusers and ComfyUI's own H3, on whatever devices are present: `python -m benchmarks [PART ...]`.

It needs no network and no weights. The exit code is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from h3_core.runtime.devices import huge_pages, resolve_devices

from . import counts, pool, speed
from .bench import Bench

PARTS = speed.forward, speed.decode, speed.request, pool.scaling, pool.overhead, counts.memory, counts.traffic


def main() -> int:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=45, help="in all, after which an engine is not run again")
    arguments = parser.parse_args()
    if set(arguments.parts) - parts.keys() or arguments.repeats < 1 or not arguments.seconds > 0:
        parser.error(f"choose parts among {', '.join(parts)}, at least one repeat, and seconds above 0")
    if (devices := resolve_devices(arguments.devices))[0] == "cpu":
        os.environ.update(huge_pages(os.environ))  # the peers and the floor get what our workers get
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(devices, Path(folder), arguments.repeats, arguments.seconds)
        print(f"{bench.device.describe().model}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for name in arguments.parts or parts:
            parts[name](bench)
    print("\n" + "\n".join([f"Missed: {what}." for what in bench.missed] or ["No target was missed."]))
    return int(bool(bench.missed))


if __name__ == "__main__":
    sys.exit(main())
