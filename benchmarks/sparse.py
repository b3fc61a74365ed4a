"""FastH3's sparse attention (VSA) against dense attention on one device: `python -m benchmarks.sparse`.

The sparse time includes all of it: tiling, scoring, choosing, the dense queries and the coarse result. On a GPU, the
exit code is 1 below the target.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import torch

from h3_core.architecture import PUBLISHED_DIT
from h3_core.attention import registry
from h3_core.attention.pattern import Position, Segment, token_count
from h3_core.attention.sparse.vsa import VSA
from h3_core.attention.sparse.vsa_tiles import TILE_SHAPES
from h3_core.engine.execution import DTYPES
from h3_core.geometry import ClipShape
from h3_core.runtime.devices import resolve_devices

from .bench import DTYPE, STANDARD, Bench, show
from .figures import Figures

TARGET = 3.0
SPARSITY = 0.9
PROMPT_TOKENS = 256
CLIPS = ClipShape(896, 512, 124), STANDARD


def measure(bench: Bench, dtype: torch.dtype) -> None:
    device = bench.device
    heads = 1 if bench.on_cpu else PUBLISHED_DIT.heads
    head_dim = PUBLISHED_DIT.head_dim
    kernel, dense = registry.choose("auto", device, dtype, head_dim, need_lse=False)
    rows = [["Tokens", "Tile", "Kernel", "Share of the work", "Dense, ms", "Sparse, ms", "Speed-up"]]
    for shape in CLIPS:
        segments: list[Segment] = [PROMPT_TOKENS, shape.audio_tokens, shape.grid]
        tokens = token_count(segments)
        q, k, v = torch.randn(3, tokens, heads, head_dim, dtype=dtype, device=device.torch)
        for tile in TILE_SHAPES:
            pattern = VSA(tile, SPARSITY)
            label = str(pattern.describe(device, dtype, head_dim).label)
            sparse = partial(pattern.build(segments, dense, device, dtype, head_dim), q, k, v, Position())
            sparse()  # a Triton kernel is compiled at its first call
            timings, _ = bench.race({"dense": partial(dense, q, k, v, False), "sparse": sparse})
            speed_up = timings["dense"] / timings["sparse"]
            milliseconds = [f"{timing.median * 1e3:.0f}" for timing in timings.values()]
            work = f"{pattern.density(segments):.0%}"
            rows.append([f"{tokens:,}", str(tile), label, work, *milliseconds, f"{speed_up:.1f}"])
            if not bench.on_cpu:
                bench.figures.at_least(f"Speed-up at {tokens:,} tokens with tiles of {tile}", speed_up, TARGET)
    show(f"{device.describe().model}; {dtype}; {heads} head(s); sparsity {SPARSITY}; dense is {kernel.label}", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="auto: float32 on a CPU, else bfloat16")
    arguments = parser.parse_args()
    figures = Figures()
    bench = Bench(resolve_devices(arguments.device)[:1], Path(), figures, arguments.repeats, math.inf)
    measure(bench, DTYPES[arguments.dtype] or (torch.float32 if bench.on_cpu else DTYPE))
    return figures.finish()


if __name__ == "__main__":
    sys.exit(main())
