"""`h3-pool doctor`: the demo model on real devices, through every layout, transport and backend, against one rank."""

import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata

import torch

from ..attention.registry import BACKENDS
from ..checkpoint import demo
from ..checkpoint.checkpoint import Checkpoint, open_checkpoint
from ..clip import Clip
from ..engine.execution import ExecutionConfig
from ..errors import H3Error, UnavailableError
from ..inputs.conditions import Keyframe
from ..parallel.layout import INPUT, Layout
from ..pipeline import H3
from ..planner.search import ParallelConfig, layouts
from ..pool.pool import Pool
from ..pool.scratch import Scratch
from ..runtime.devices import Vendor, library_of, resolve_devices, vendor_of
from ..runtime.memory import GIB
from . import metrics
from .table import table

# Both have several VAE tiles. The larger has enough tokens for Laser not to fall back.
CPU_CLIP, ACCELERATOR_CLIP = (288, 64, 22), (512, 384, 39)
HEADING = ["Layout", "Transport", "Attention", "Latent error", "SSIM", "STFT cosine", "RMS ratio", "Result"]


@dataclass(frozen=True)
class _Finding:
    labels: tuple[str, str, str]
    result: str  # "ok", "FAILED" or "unavailable"
    figures: tuple[str, ...] = ("",) * 4
    note: str = ""


@dataclass(frozen=True)
class _Examination:
    checkpoint: Checkpoint
    size: tuple[int, int, int]

    def clip(self, h3: H3) -> Clip:
        width, height, frames = self.size
        picture = torch.rand(height, width, 3, generator=torch.Generator().manual_seed(0))
        return h3.generate(
            "A check, <d>spoken</d>.",
            width=width,
            height=height,
            frames=frames,
            steps=2,
            conditions=[Keyframe(picture)],
        )

    def through(self, pool: Pool, transport: str, dtype: str, reference: Clip) -> Iterator[_Finding]:
        try:
            with pool.use():
                pass
        except H3Error as error:
            yield _failure(("any", transport, "any"), error)
            return
        for backend in BACKENDS[1:]:
            for layout in self._layouts(len(pool.devices)):
                parallel = ParallelConfig(**vars(layout))
                try:
                    clip = self.clip(
                        H3(self.checkpoint, pool, ExecutionConfig(parallel, backend, dtype), progress=False)
                    )
                except H3Error as error:
                    yield _failure((str(layout), transport, backend), error)
                else:
                    yield _judged(
                        (str(layout), transport, f"{backend}: {clip.report['attention']}"), clip, reference, dtype
                    )

    def _layouts(self, devices: int) -> list[Layout]:
        """The one with unequal shares also takes Ulysses' other exchange, in head chunks."""
        found = layouts(devices, self.checkpoint.dit.heads, ParallelConfig())
        uneven = replace(found[0], shares=(2.0, *found[0].shares[1:]), exchange=INPUT, head_chunks=2)
        return found + [uneven] * (devices > 1)


def _failure(labels: tuple[str, str, str], error: H3Error) -> _Finding:
    return _Finding(labels, "unavailable" if isinstance(error, UnavailableError) else "FAILED", note=str(error))


def _judged(labels: tuple[str, str, str], clip: Clip, reference: Clip, dtype: str) -> _Finding:
    found = metrics.compare(clip, reference)
    figures = (
        f"{found.latent_error:.1e}",
        f"{found.ssim:.4f}",
        f"{found.spectrum_cosine:.4f}",
        f"{found.loudness_ratio:.3f}",
    )
    return _Finding(labels, "ok" if found.passes(dtype) else "FAILED", figures)


def examine(
    write: Callable[[str], None], devices: str = "auto", listen: str | None = None, dtype: str = "auto"
) -> bool:
    """Write the report. True if everything that is available passed."""
    names, findings = resolve_devices(devices), []
    on_cpu = vendor_of(names[0]) is Vendor.CPU
    write(_versions())
    with Scratch() as scratch:
        exam = _Examination(open_checkpoint(demo.build(scratch), {}), CPU_CLIP if on_cpu else ACCELERATOR_CLIP)

        def on_one_rank(device: str, precision: str) -> Clip:
            with Pool(device) as alone, alone.use() as workers:
                [own] = workers.hardware().cards
                write(
                    f"Reference on {device}: {own.model}" + (f", {own.memory / GIB:.0f} GiB free" if own.memory else "")
                )
                return exam.clip(
                    H3(exam.checkpoint, alone, ExecutionConfig(attention="sdpa", dtype=precision), progress=False)
                )

        reference = on_one_rank(names[0], dtype)
        dtype = reference.report["dtype"]
        write(
            f"Devices: {', '.join(names)}; {dtype}; {reference.report['tokens']} tokens. The demo model's clips are "
            "noise."
        )
        if not on_cpu:
            labels = "one rank, against the CPU in float32", "", f"sdpa: {reference.report['attention']}"
            findings.append(_judged(labels, reference, on_one_rank("cpu", "float32"), dtype))
        for transport in (library_of(names[0]), "host")[: len(names)]:
            print(f"Checking {transport}...", file=sys.stderr)
            with Pool(names, transport, listen) as pool:
                findings += exam.through(pool, transport, dtype, reference)

    tried = [finding for finding in findings if finding.result != "unavailable"]
    write("\n" + table([HEADING, *([*finding.labels, *finding.figures, finding.result] for finding in tried)]) + "\n")
    for note in dict.fromkeys(f"{finding.result}: {finding.note}" for finding in findings if finding.note):
        write(f"- {note}")
    return bool(tried) and all(finding.result == "ok" for finding in tried)


def _versions() -> str:
    installed = {(found.name or "").lower().replace("_", "-"): found.version for found in metadata.distributions()}
    wanted = (
        "torch",
        "torch-npu",
        "transformers",
        "flash-attn",
        "flash-attn-3",
        "flash-attn-4",
        "sageattention",
        "mindiesd",
        "sgl-kernel-npu",
    )
    packages = ", ".join(f"{name} {installed[name]}" for name in wanted if name in installed)
    return f"{platform.platform()}, Python {platform.python_version()}, {packages}"
