"""Each lossy method's distance from the exact clip, beside the work that it saves: `python -m benchmarks.quality`.

It runs the demo model, a toy that was trained on synthetic clips. So it is no measure of H3's own quality.
"""

import argparse
import logging
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from h3_core import H3, Clip, SparseConfig
from h3_core.cache.config import PRESETS, SPECTRUM
from h3_core.checkpoint import demo
from h3_core.cli import metrics
from h3_core.cli.doctor.demo_scene import watch
from h3_core.engine.execution import ExecutionConfig
from h3_core.pipeline import ModelFiles
from h3_core.pool.pool import Pool

from . import quantise
from .bench import show

CLIP: dict[str, Any] = {"width": 320, "height": 192, "frames": 39, "steps": 20}
COLOURS = ("red", "green", "blue", "yellow")  # clip n has seed n and the nth colour
FORMATS = {
    "int8": "int8",
    "fp8": "fp8",
    "MXFP8": "mxfp8",
    "W6A8": "w6a8",
    "W4A8": "w4a8",
    "NVFP4": "nvfp4",
    "W4A4": "w4a4",
}


@dataclass(frozen=True)
class Method:
    name: str
    model: Path
    settings: dict[str, Any] = field(default_factory=dict)
    bytes_saved: float | None = None  # a quantised format's share of its layers' bytes in bfloat16


def methods(model: Path) -> Iterator[Method]:
    for name, preset in PRESETS.items():
        if name == SPECTRUM or preset.config.mask is not None:  # their steps are fixed, so they check nothing
            yield Method("Spectrum" if name == SPECTRUM else f"Cache `{name}`", model, {"cache": preset.config})
            continue
        config, label = preset.config, f"Cache `{name}`"
        if config.fn + config.bn >= demo.DIT.blocks:  # it would skip none of the demo's three blocks
            config = config.changed(fn=1)
            label += ", with `fn=1`"
        yield Method(label, model, {"cache": config})
        yield Method("The same without the audio check", model, {"cache": config.changed(audio_check=False)})
    for name in ("Sol", "SLA"):
        yield Method(name, model, {"sparse": SparseConfig(name.lower(), min_tokens=0, extra_tokens=0)})
    for name, kind in FORMATS.items():
        yield _quantised(name, kind, model)


def _quantised(name: str, kind: str, model: Path) -> Method:
    """Write a copy of the demo in which the layers are quantised that the published files quantise."""
    copy = Path(shutil.copytree(model, model.with_name(kind)))
    plain = load_file(model / "transformer" / "model.safetensors")
    stored, _ = quantise.file(plain, {quantise.MAIN_LINEARS: kind})
    save_file({key: x.contiguous() for key, x in stored.items()}, copy / "transformer" / "model.safetensors")
    changed = {key: x for key, x in stored.items() if x is not plain.get(key)}
    in_bfloat16 = sum(2 * plain[key].numel() for key in changed if key in plain)
    return Method(name, copy, bytes_saved=1 - sum(x.nbytes for x in changed.values()) / in_bfloat16)


def _prompt(seed: int) -> str:
    return f"A {COLOURS[seed % len(COLOURS)]} ball bounces."


def _saved(method: Method, h3: H3, clips: list[Clip]) -> str:
    if method.bytes_saved is not None:
        return f"{method.bytes_saved:.0%} of the bytes"
    if "cache" in method.settings:
        return f"{mean(clip.report['blocks_saved'] for clip in clips):.0%} of the blocks"
    job = h3.check(_prompt(0), **CLIP, **method.settings)
    segments = h3.encode(_prompt(0), {}).segments(job.shape)
    return f"{1 - job.sampling.attention.pattern.density(segments):.0%} of attention (an estimate)"


def _decibels(signal: float, errors: list[Tensor]) -> str:
    """Return the ratio of a signal's power to the mean squared error of all the clips."""
    power = mean(float(error.square().mean()) for error in errors)
    return f"{10 * math.log10(signal / power):.1f}" if power else "exact"


def measure(pool: Pool, folder: Path, count: int) -> None:
    def make(method: Method) -> tuple[H3, list[Clip]]:
        h3 = H3.on_pool(pool, ModelFiles(method.model, {}), ExecutionConfig(), progress=False)
        return h3, [h3.generate(_prompt(seed), seed=seed, **CLIP, **method.settings) for seed in range(count)]

    def right(clips: list[Clip]) -> str:
        scenes = [watch(clip.video, clip.audio) for clip in clips]
        return f"{sum(not scene.faults(COLOURS[n % len(COLOURS)]) for n, scene in enumerate(scenes))} of {count}"

    model = demo.build(folder)
    _, exact = make(Method("Exact", model))
    loudness = mean(float(clip.audio.square().mean()) for clip in exact)
    rows = [["Method", "Saves", "Picture: PSNR, dB", "SSIM", "Sound: SNR, dB", "STFT cosine", "Right scene"]]
    rows.append(["Exact", "", "", "", "", "", right(exact)])
    for method in methods(model):
        h3, clips = make(method)
        pairs = list(zip(clips, exact, strict=True))
        likenesses = [metrics.compare(*pair) for pair in pairs]
        rows.append(
            [
                method.name,
                _saved(method, h3, clips),
                _decibels(1.0, [ours.video - theirs.video for ours, theirs in pairs]),
                f"{mean(likeness.ssim for likeness in likenesses):.3f}",
                _decibels(loudness, [ours.audio - theirs.audio for ours, theirs in pairs]),
                f"{mean(likeness.spectrum_cosine for likeness in likenesses):.3f}",
                right(clips),
            ]
        )
    show(f"The demo on {', '.join(pool.devices)}: {count} clips of {exact[0].shape}, {CLIP['steps']} steps", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--clips", type=int, default=4, help="for each method")
    arguments = parser.parse_args()
    if arguments.clips < 1:
        parser.error("make at least one clip")
    logging.getLogger("h3_pool").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, Pool(arguments.devices) as pool:
        measure(pool, Path(folder), arguments.clips)
    return 0


if __name__ == "__main__":
    sys.exit(main())
