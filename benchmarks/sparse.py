"""Video sparse attention against dense attention on one device: `python -m benchmarks.sparse`.

The sparse time includes all of it: tiling, scoring, choosing, the dense rows and the coarse result. The exit code is 1
below the target.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from h3_core import cpu_kernels
from h3_core.architecture import PUBLISHED_DIT
from h3_core.attention import registry
from h3_core.attention.pattern import Position, Segment
from h3_core.attention.sparse.vsa import VSA
from h3_core.attention.sparse.vsa_tiles import TILE_SHAPES
from h3_core.cli.table import table
from h3_core.engine.execution import DTYPES
from h3_core.geometry import ClipShape
from h3_core.runtime.accelerator import open_device
from h3_core.runtime.devices import Device, Vendor, resolve_devices

TARGET, SPARSITY, PROMPT_TOKENS = 3.0, 0.9, 256
CLIPS = ClipShape(896, 512, 124), ClipShape(1344, 768, 124)


def seconds(device: Device, work: Callable[[], object]) -> float:
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="auto: float32 on a CPU, else bfloat16")
    arguments = parser.parse_args()
    device, width = open_device(resolve_devices(arguments.device)[0]), PUBLISHED_DIT.head_dim
    heads, usual = (1, torch.float32) if device.vendor is Vendor.CPU else (PUBLISHED_DIT.heads, torch.bfloat16)
    dtype = DTYPES[arguments.dtype] or usual
    if device.vendor is Vendor.CPU:
        cpu_kernels.register()  # as a worker does
    kernel, attend = registry.choose("auto", device, dtype, width, False)
    rows, gains = [["Tokens", "Tile", "Kernel", "Share of the work", "Dense, ms", "Sparse, ms", "Speed-up"]], []
    for shape in CLIPS:
        tokens = PROMPT_TOKENS + shape.audio_tokens + shape.video_tokens
        q, k, v = torch.randn(3, tokens, heads, width, dtype=dtype, device=device.torch)
        for tile in TILE_SHAPES:
            segments: list[Segment] = [PROMPT_TOKENS, shape.audio_tokens, shape.grid]
            pattern = VSA(tile, SPARSITY)
            label = str(pattern.describe(device, dtype, width).label)
            sparse = pattern.build(segments, attend, device, dtype, width)
            both = partial(attend, q, k, v, False), partial(sparse, q, k, v, Position())
            rounds = [[seconds(device, work) for work in both] for _ in range(1 + arguments.repeats)][1:]
            dense_time, sparse_time = map(statistics.median, zip(*rounds, strict=True))
            gains.append(dense_time / sparse_time)
            times = f"{dense_time * 1e3:.0f}", f"{sparse_time * 1e3:.0f}"
            rows.append(
                [f"{tokens:,}", str(tile), label, f"{pattern.density(segments):.0%}", *times, f"{gains[-1]:.1f}"]
            )
    print(f"{device.describe().model}; {dtype}; {heads} head(s); sparsity {SPARSITY}; dense is {kernel.label}.")
    print(table(rows))
    return int(min(gains) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
