"""How much of the speed-up that its skipped blocks allow the cache delivers: `python -m benchmarks.cache`.

It takes whatever devices are present, with a smaller model and clip on CPUs. The exit code is 1 below the target.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from h3_core import H3, CacheConfig
from h3_core.cli.table import table
from h3_core.engine.params import SamplingParams
from h3_core.geometry import ClipShape
from h3_core.runtime.devices import Vendor, resolve_devices, vendor_of

from .bench import conditioning
from .model import dit_config, random_state, write

TARGET = 0.9
# Random weights change more from step to step than trained ones, so the thresholds are high. They stay below 1, where
# steps would no longer be measured and the ranks would not have to agree.
CASES = {
    "no cache": None,
    "fn 1, order 0": CacheConfig(warmup=2, threshold=0.9),
    "fn 2, bn 1, order 2": CacheConfig.preset("aggressive").changed(threshold=0.9),
    "static mask": CacheConfig.preset("static"),
    "never reused": CacheConfig(warmup=1, threshold=1e-9, taylor_order=2),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    devices = resolve_devices(arguments.devices)
    on_cpu = vendor_of(devices[0]) is Vendor.CPU
    blocks, steps, shape = (6, 14, ClipShape(128, 96, 5)) if on_cpu else (50, 14, ClipShape(672, 384, 73))
    with tempfile.TemporaryDirectory() as folder:
        model = write(
            Path(folder, "dit"),
            random_state(dit_config(blocks, pruned=True), torch.float32 if on_cpu else torch.bfloat16),
        )
        with H3.load(model, devices=devices, progress=False) as h3:
            given = conditioning(h3.checkpoint.dit)
            h3.sample(given, shape, h3.sampling(SamplingParams(steps=1)))
            rounds = [  # in turn, so that a drift in the machine's speed reaches all alike
                [
                    h3.sample(given, shape, h3.sampling(SamplingParams(steps=steps, cache=cache)))[1]
                    for cache in CASES.values()
                ]
                for _ in range(arguments.repeats)
            ]
    seconds = [statistics.median(report["seconds"]["sample"] for report in own) for own in zip(*rounds, strict=True)]
    rows, shares = [["Cache", "Steps reused", "Seconds", "Speed-up", "Allowed by the blocks", "Delivered"]], []
    for name, report, own in zip(CASES, rounds[0], seconds, strict=True):
        gained, allowed = seconds[0] / own, 1 / (1 - report["blocks_saved"])
        shares.append(gained / allowed)
        figures = f"{own:.1f}", f"{gained:.2f}", f"{allowed:.2f}", f"{shares[-1]:.1%}"
        rows.append([name, str(len(report["cached_steps"])), *figures])
    first = rounds[0][0]
    print(f"{', '.join(devices)}; {first['dtype']}; {blocks} blocks, {first['tokens']} tokens, {steps} steps.")
    print(table(rows))
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
