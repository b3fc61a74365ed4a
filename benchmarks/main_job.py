"""The job that H3 Pool is made for, with made-up weights: `python -m benchmarks.main_job`.

It makes a 1344×768 clip of 124 frames from the four default files at true size, with a Turbo LoRA and `--fast`, on two
ranks. On CPUs each network has one block, and the clip is small.
"""

import argparse
import importlib.util
import logging
import sys
import tempfile
import time
from pathlib import Path

from h3_core import H3, Clip, Lora
from h3_core.geometry import ClipShape
from h3_core.runtime.devices import Vendor, resolve_devices, vendor_of
from h3_core.runtime.memory import GIB

from . import default_files
from .bench import STANDARD
from .figures import Figures

CPU_CLIP = ClipShape(128, 96, 22)
# The made-up tokenizer has a token for each byte, so these are about as long as real prompts.
PROMPTS = {
    "First clip": "A brass band of cats marches through a sunlit square, playing loudly. " * 4,
    "Second clip": "A string quartet of dogs rehearses in an empty hall, stopping often. " * 4,
}


def run(devices: list[str], folder: Path, figures: Figures) -> None:
    on_cpu = vendor_of(devices[0]) is Vendor.CPU
    shape = CPU_CLIP if on_cpu else STANDARD
    models = default_files.write_models(folder / "models", blocks=1 if on_cpu else None)
    output = folder / "clip.mp4" if importlib.util.find_spec("av") else None
    if output is None:
        figures.add("Saving the file", "skipped, since av is not installed")

    with H3.load(models, devices=devices, attention="fast", progress=False) as h3:
        for name, prompt in PROMPTS.items():  # the first also starts the workers and loads the weights
            started = time.perf_counter()
            clip = h3.generate(
                prompt,
                width=shape.width,
                height=shape.height,
                frames=shape.frames,
                loras=[Lora(models / default_files.TURBO_LORA)],
                output=output,
            )
            stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in clip.report["seconds"].items())
            figures.add(f"{name}: seconds", f"{time.perf_counter() - started:.1f} ({stages})")
        members = h3.pool.workers.group.members if h3.pool.workers else []
        figures.add("GiB that each rank then holds", ", ".join(f"{rank.heartbeat.used / GIB:.1f}" for rank in members))
    _describe(clip, shape, figures, on_cpu)


def _describe(clip: Clip, shape: ClipShape, figures: Figures, on_cpu: bool) -> None:
    report = clip.report
    sparse_steps = report["sparse"]["steps"] if report["sparse"] else []
    providers = sorted({provider for rank in report["kernels"] for provider in rank.values()})
    figures.add("Size", f"{shape}, {report['tokens']:,} tokens, {report['steps']} steps")
    figures.add("Seconds a step", ", ".join(f"{seconds:.2f}" for seconds in report["forward_seconds"]))
    figures.add("Attention", report["attention"])
    figures.add("Sparse steps", sparse_steps, met=None if on_cpu else bool(sparse_steps))  # a small clip stays dense
    figures.add("Exchange", f"{report['layout']['exchange']} over {report['transport']}")
    figures.add("Providers of the fused operations", ", ".join(providers))
    figures.add("Streamed blocks", report["streamed_blocks"])
    figures.add("Restarts", report["restarts"], met=report["restarts"] == 0)
    for name, values in (("Video", clip.video), ("Audio", clip.audio)):
        spread = float(values.std())
        figures.add(f"{name}: standard deviation, above 0", f"{spread:.3f}", met=spread > 0)  # NaN fails too


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto", help="the first two are used, or the only one twice")
    parser.add_argument("--figures", type=Path, help="a file to which each figure is appended, as a line of JSON")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("h3_pool").setLevel(logging.INFO)
    devices = (resolve_devices(arguments.devices) * 2)[:2]
    figures = Figures(arguments.figures, echo=True)
    with tempfile.TemporaryDirectory() as folder:
        run(list(devices), Path(folder), figures)
    return figures.finish()


if __name__ == "__main__":
    sys.exit(main())
