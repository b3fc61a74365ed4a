"""Checks whole clips of the demo's random twin, on every layout with every dense backend, against one rank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...attention.registry import BACKENDS, KERNELS
from ...checkpoint.checkpoint import Checkpoint
from ...clip import Clip
from ...engine.execution import ExecutionConfig
from ...errors import H3Error
from ...geometry import ClipShape
from ...inputs.conditions import Keyframe
from ...parallel.layout import INPUT, Layout
from ...pipeline import H3
from ...planner.search import ParallelConfig, layouts
from ...pool.pool import Pool
from .. import metrics
from .findings import FAILED, OK, Finding

HEADING = ("Layout", "Transport", "Attention", "Latent error", "SSIM", "STFT cosine", "RMS ratio")
# Both clips have several VAE tiles. The larger has enough tokens for Laser not to fall back.
CPU_CLIP = ClipShape(288, 64, 22)
ACCELERATOR_CLIP = ClipShape(512, 384, 39)


@dataclass(frozen=True)
class LayoutChecks:
    checkpoint: Checkpoint
    shape: ClipShape

    def clip(self, pool: Pool, execution: ExecutionConfig) -> Clip:
        """Make the clip that every check compares."""
        shape = self.shape
        picture = torch.rand(shape.height, shape.width, 3, generator=torch.Generator().manual_seed(0))
        return H3(self.checkpoint, pool, execution, progress=False).generate(
            "A check, <d>spoken</d>.",
            width=shape.width,
            height=shape.height,
            frames=shape.frames,
            steps=2,
            conditions=[Keyframe(picture)],
        )

    def run(self, pool: Pool, transport: str, reference: Clip) -> Iterator[Finding]:
        dtype = reference.report["dtype"]
        for backend in BACKENDS:
            if backend == "auto":  # it only chooses among the others
                continue
            exact = all(kernel.exact for kernel in KERNELS if kernel.backend == backend)
            for layout in self._layouts(len(pool.devices)):
                try:
                    clip = self.clip(pool, ExecutionConfig(ParallelConfig(**vars(layout)), backend, dtype))
                except H3Error as error:
                    yield Finding.of_error((str(layout), transport, backend), error)
                else:
                    labels = str(layout), transport, f"{backend}: {clip.report['attention']}"
                    yield judge(labels, clip, reference, limits_of=dtype if exact else "bfloat16")

    def _layouts(self, devices: int) -> list[Layout]:
        """Return every layout, and one more with unequal shares, Ulysses' other exchange and two head chunks."""
        even = layouts(devices, self.checkpoint.dit.heads, ParallelConfig())
        if devices == 1:
            return even
        return [*even, replace(even[0], shares=(2.0, *even[0].shares[1:]), exchange=INPUT, head_chunks=2)]


def judge(labels: tuple[str, str, str], clip: Clip, reference: Clip, limits_of: str) -> Finding:
    """Compare two clips, within the limits of one precision."""
    likeness = metrics.compare(clip, reference)
    figures = (
        f"{likeness.latent_error:.1e}",
        f"{likeness.ssim:.4f}",
        f"{likeness.spectrum_cosine:.4f}",
        f"{likeness.loudness_ratio:.3f}",
    )
    return Finding((*labels, *figures), OK if likeness.passes(limits_of) else FAILED)
