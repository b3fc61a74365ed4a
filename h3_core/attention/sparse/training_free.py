"""The patterns behind SparseConfig. Each is sparse in some steps and blocks, and dense in the others."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...runtime.devices import Device
from ..kernel import GPUS, Attend
from ..pattern import Pattern, PatternKernel, Position, Segment, sigma_within, token_count
from . import kernels, kitchen, portable
from .config import SLA, SOL, TILE, VSA, SparseConfig
from .routing import SolRouting
from .tiled import SparseAttend
from .vsa_tiles import Sparsity, tiling_of

NAMES = {SOL: "Sol", SLA: "SLA", VSA: "VSA"}
KITCHEN_OR_TRITON = "Update comfy-kitchen, or install Triton"


@dataclass(frozen=True)
class Windowed(Pattern):
    """What all methods share: the steps, blocks and sequences that they leave dense."""

    config: SparseConfig
    first_sigma: float = 1.0  # attention is sparse from this sigma
    last_sigma: float = 0.0  # down to this one
    sparse_share: float = 1.0  # of the run's attention calls, for the planner
    only_if_faster: bool = False  # attention=fast chose it, so it gives way on a device where it would not help

    @property
    def covers_controlnets(self) -> bool:
        return self.config.method != VSA

    def is_sparse_at(self, sigma: float) -> bool:
        return sigma_within(sigma, self.first_sigma, self.last_sigma)

    def dense_reason(self, segments: Sequence[Segment]) -> str | None:
        tokens = token_count(segments)
        if tokens < self.config.min_tokens:
            return f"its {tokens} tokens are fewer than min_tokens, which is {self.config.min_tokens}"
        return None if self.sparse_share else "start, end and dense_blocks leave no step or block to be sparse"

    def report(self, sigmas: Sequence[float]) -> dict[str, Any]:
        settings = {name: value for name, value in asdict(self.config).items() if self.config.uses(name)}
        steps = [step for step, sigma in enumerate(sigmas) if self.is_sparse_at(sigma)]
        return {"sparse": settings | {"dense_blocks": list(self.config.dense_blocks), "steps": steps}}

    def mean_density(self, sparse_density: float) -> float:
        """Average the work over the run's sparse and dense calls."""
        return 1 - self.sparse_share * (1 - sparse_density)


@dataclass
class WindowedAttention:
    """A Windowed pattern, built for one sequence."""

    pattern: Windowed
    sparse: SparseAttend
    dense: Attend
    tile_of_token: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, position: Position) -> tuple[Tensor, Tensor | None]:
        if self.pattern.is_sparse_at(position.sigma) and position.block_index not in self.pattern.config.dense_blocks:
            return self.sparse(q, k, v)
        return self.dense(q, k, v, False)[0], None


@dataclass(frozen=True)
class SolFamily(Windowed):
    """The methods sol, sla and vsa, as ComfyUI's Model Sparse Attention node defines them."""

    prefers_int8: ClassVar[bool] = True
    gated: bool = False  # the model has gates for vsa's coarse result

    def routing(self, segments: Sequence[Segment]) -> SolRouting:
        config = self.config
        if config.method == VSA:
            cubes = tiling_of(tuple(segments), Sparsity(TILE, 1 - config.keep))
            return SolRouting(cubes, cubes.dense, range(cubes.dense), keep=config.keep, tail=False, coarse=self.gated)
        sinks = 0 if config.sinks == "off" else math.ceil(token_count(segments[:-1]) / TILE)
        first_dense = token_count(segments[:-2]) // TILE if config.sinks == "exact_kv_and_rows" else sinks
        return SolRouting(
            tiling_of((token_count(segments),), Sparsity(TILE, 0)),
            sinks,
            range(first_dense, sinks),
            tau=config.tau,
            keep=config.keep if config.method == SLA else 0.0,
            extra_tokens=config.extra_tokens,
        )

    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> PatternKernel:
        name = NAMES[self.config.method]
        kernel = self._kernel(device, dtype, head_dim)
        if kernel is None:
            return PatternKernel(
                None, (f"Attention stays dense: no GPU kernel for {name} works. {KITCHEN_OR_TRITON}.",)
            )
        label = kernel.label
        notices = []
        if kernel is kernels.PORTABLE and device.vendor in GPUS:
            notices.append(f"{name} takes its portable path, which may be slower than dense. {KITCHEN_OR_TRITON}.")
        if self.config.uses("extra_tokens") and self.config.extra_tokens and not kernel.has_extra_tokens:
            label += ", without extra tokens"
            notices.append(
                f"extra_tokens has no effect on {name}'s {kernel.label} kernel. Only the GPU kernel of comfy-kitchen "
                "0.2.33 and later has them."
            )
        return PatternKernel(f"{name} ({label})", tuple(notices))

    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> WindowedAttention | None:
        kernel = self._kernel(device, dtype, head_dim)
        if kernel is None or self.dense_reason(segments):
            return None
        routing = self.routing(segments)
        tile_of_token = routing.tiling.tile_of_token.to(device.torch) if routing.coarse else None
        return WindowedAttention(self, kernel.build(routing, dense, device.torch), dense, tile_of_token)

    def density(self, segments: Sequence[Segment]) -> float:
        return 1.0 if self.dense_reason(segments) else self.mean_density(self.routing(segments).density)

    def workspace_bytes(
        self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int, in_int8: bool
    ) -> int:
        if self.dense_reason(segments):
            return 0
        tiling = self.routing(segments).tiling
        in_sequence_order = in_int8 and self.config.method != VSA  # cubes are copied into tiles for every kernel
        workspace_bytes = kitchen.workspace_bytes if in_sequence_order else portable.workspace_bytes
        return workspace_bytes(tiling, heads, head_dim, value_bytes)

    def _kernel(self, device: Device, dtype: torch.dtype, head_dim: int) -> kernels.SparseKernel | None:
        """Return None to stay dense. On a GPU, the portable form's copies cost about what its skipping saves."""
        on_trial = SolFamily(SparseConfig(self.config.method, keep=kernels.TRIAL_KEEP))
        kernel = kernels.choose((kernels.KITCHEN, kernels.TRITON), on_trial, device, dtype, head_dim)
        return None if self.only_if_faster and kernel is kernels.PORTABLE and device.vendor in GPUS else kernel
