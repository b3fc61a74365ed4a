"""How much of the speed-up that its skipped blocks allow a cache delivers: `python -m benchmarks.cache`.

It takes whatever devices are present. On CPUs the model and the clip are smaller, and there is no target.
"""

import argparse
import math
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from h3_core import H3, CacheConfig
from h3_core.engine.params import SamplingParams
from h3_core.geometry import ClipShape
from h3_core.runtime.devices import resolve_devices

from . import model
from .bench import DTYPE, Bench, conditioning, show
from .figures import Figures

TARGET = 0.9
STEPS = 14
NO_CACHE = "no cache"
# Random weights change more from step to step than trained ones, so the thresholds are high. They stay below 1, where
# steps would no longer be measured and the ranks would not have to agree.
CASES = {
    NO_CACHE: None,
    "fn 1, order 0": CacheConfig(warmup=2, threshold=0.9),
    "fn 2, bn 1, order 2": CacheConfig.preset("aggressive").changed(threshold=0.9),
    "static mask": CacheConfig.preset("static"),
    "never reused": CacheConfig(warmup=1, threshold=1e-9, taylor_order=2),
    "spectrum": CacheConfig.preset("spectrum"),
}


def measure(bench: Bench) -> None:
    blocks = 6 if bench.on_cpu else 50
    shape = ClipShape(128, 96, 5) if bench.on_cpu else ClipShape(672, 384, 73)
    dtype = torch.float32 if bench.on_cpu else DTYPE
    file = model.write(bench.folder / "dit", model.random_state(model.dit_config(blocks, pruned=True), dtype))
    with H3.load(file, devices=bench.devices, progress=False) as h3:
        sample = partial(h3.sample, conditioning(h3.checkpoint.dit), shape)
        sample(h3.sampling(SamplingParams(steps=STEPS)))  # this loads the weights, and fills AdaLN's table
        runs = {name: h3.sampling(SamplingParams(steps=STEPS, cache=cache)) for name, cache in CASES.items()}
        timings, results = bench.race({name: partial(sample, sampling) for name, sampling in runs.items()})

    rows = [["Cache", "Steps skipped", "Seconds", "Speed-up", "Allowed by the blocks", "Delivered"]]
    for name, (_, report) in results.items():
        gained = timings[NO_CACHE] / timings[name]
        allowed = 1 / (1 - report["blocks_saved"])
        skipped = str(len(report["cached_steps"]))
        rows.append([name, skipped, str(timings[name]), f"{gained:.2f}", f"{allowed:.2f}", f"{gained / allowed:.1%}"])
        if not bench.on_cpu:
            bench.figures.at_least(f"{name}: share of the allowed speed-up", gained / allowed, TARGET)
    show(f"{', '.join(bench.devices)}; {blocks} blocks, {report['tokens']} tokens, {STEPS} steps", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    figures = Figures()
    with tempfile.TemporaryDirectory() as folder:
        measure(Bench(resolve_devices(arguments.devices), Path(folder), figures, arguments.repeats, math.inf))
    return figures.finish()


if __name__ == "__main__":
    sys.exit(main())
