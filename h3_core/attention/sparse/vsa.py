"""Video sparse attention (VSA), as FastH3 was trained with it.

Tile means score every pair of tiles. A video tile then attends to the dense tiles and to its best few of each region,
while text, audio and pictures attend to everything. The scores also give a coarse result, which the block gates in.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...runtime.devices import Device, Vendor
from ..kernel import GPUS, Attend
from ..pattern import Pattern, PatternKernel, Position, Segment
from . import kernels, portable
from .config import TILE
from .routing import TrainedRouting
from .tiled import SparseAttend
from .vsa_tiles import Sparsity, tiling_of

REGISTERED_KERNELS: dict[Vendor, kernels.SparseKernel] = {}  # for one kind of device; they need no trial

WITH_NEIGHBOURS = (
    "Sparse attention uses comfy-kitchen's kernel, as ComfyUI does. It computes in int8, and adds each tile's two "
    "neighbours to the tiles that FastH3 was trained to choose."
)
SLOW = "Sparse attention takes its slower portable path, because no GPU kernel for it works. Install Triton."


@dataclass(frozen=True)
class VSA(Sparsity, Pattern):
    """The pattern that FastH3 was trained with. Triton comes first, because it keeps to the trained rule exactly."""

    kernel_order: ClassVar[tuple[str, ...]] = (kernels.TRITON, kernels.KITCHEN)

    def routing(self, segments: Sequence[Segment]) -> TrainedRouting:
        return TrainedRouting(tiling_of(tuple(segments), self))

    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> PatternKernel:
        kernel = self._kernel(device, dtype, head_dim)
        if kernel.label == kernels.KITCHEN:
            return PatternKernel(f"VSA ({kernel.label}, with neighbouring tiles)", (WITH_NEIGHBOURS,))
        is_slow = kernel is kernels.PORTABLE and device.vendor in GPUS and dtype.itemsize == 2
        return PatternKernel(f"VSA ({kernel.label})", (SLOW,) if is_slow else ())

    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> "_EveryStep":
        routing = self.routing(segments)
        # With nothing to skip, the portable form is dense attention plus the coarse result.
        kernel = self._kernel(device, dtype, head_dim) if routing.skips_tiles else kernels.PORTABLE
        return _EveryStep(kernel.build(routing, dense, device.torch), routing.tiling.tile_of_token.to(device.torch))

    def density(self, segments: Sequence[Segment]) -> float:
        return self.routing(segments).density

    def workspace_bytes(
        self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int, in_int8: bool
    ) -> int:
        return portable.workspace_bytes(self.routing(segments).tiling, heads, head_dim, value_bytes)

    def report(self, sigmas: Sequence[float]) -> dict[str, Any]:
        return {"vsa": asdict(self)}

    def _kernel(self, device: Device, dtype: torch.dtype, head_dim: int) -> kernels.SparseKernel:
        if device.vendor in REGISTERED_KERNELS:
            return REGISTERED_KERNELS[device.vendor]
        # comfy-kitchen has one tile size, and ranks all tiles together where FastH3 ranks each video's apart.
        suits_kitchen = self.tile == TILE and not self.ref_keep_rate and self.sparsity > 0
        labels = self.kernel_order if suits_kitchen else (kernels.TRITON,)
        return kernels.choose(labels, VSA(self.tile, 1 - kernels.TRIAL_KEEP), device, dtype, head_dim)


@dataclass(frozen=True)
class FastVSA(VSA):
    """The same pattern under attention=fast, which prefers the int8 kernel."""

    kernel_order: ClassVar[tuple[str, ...]] = (kernels.KITCHEN, kernels.TRITON)
    prefers_int8: ClassVar[bool] = True


@dataclass
class _EveryStep:
    attend: SparseAttend
    tile_of_token: Tensor | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, position: Position) -> tuple[Tensor, Tensor | None]:
        return self.attend(q, k, v)
