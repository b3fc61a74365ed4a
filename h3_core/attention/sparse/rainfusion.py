"""RainFusion, Ascend's sparse attention, which comes with MindIE-SD.

It cuts each frame into patches of 8 by 8 tokens, and each tile of 128 queries keeps its best share of the key tiles.
The first frame and everything before the video stay dense.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import H3Error
from ...runtime.devices import Device
from ...runtime.kernel_probe import Failure, probe
from ..kernel import Attend
from ..pattern import Grid, PatternKernel, Segment, token_count
from . import kernels
from .tiled import SparseAttend
from .training_free import Windowed, WindowedAttention

PACKAGE = "mindiesd"
TILE = 128
PATCH = 8
PUBLISHED_KEEP = 0.2  # in vLLM-Omni's recipe for H3
WORKSPACE_COPIES = 10  # of q. This is estimated from MindIE-SD's source, which reorders q, k and v through copies.

Operator = Callable[..., Tensor]


@dataclass(frozen=True)
class RainFusion(Windowed):
    def dense_reason(self, segments: Sequence[Segment]) -> str | None:
        frames, height, width = _clip_grid(segments)
        if frames == 1 or min(height, width) < PATCH:
            return f"RainFusion needs several frames of at least {PATCH} by {PATCH} tokens"
        return super().dense_reason(segments)

    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> PatternKernel:
        operator = _tried_operator(device, dtype, head_dim)
        if not isinstance(operator, Failure):
            return PatternKernel("RainFusion (MindIE-SD)")
        problem = f"RainFusion does not work on {device.name} ({operator.reason})"
        if self.only_if_faster:
            return PatternKernel(None, (f"Attention stays dense: {problem}.",))
        raise H3Error(f"{problem}. Install a MindIE-SD that matches your CANN, or use another method.")

    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> WindowedAttention | None:
        operator = _tried_operator(device, dtype, head_dim)
        if isinstance(operator, Failure) or self.dense_reason(segments):
            return None
        return WindowedAttention(self, _bind(operator, segments, self.config.keep), dense)

    def density(self, segments: Sequence[Segment]) -> float:
        if self.dense_reason(segments):
            return 1.0
        frames, height, width = _clip_grid(segments)
        share_after_first_frame = (frames - 1) * height * width / token_count(segments)
        return self.mean_density(1 - share_after_first_frame**2 * (1 - self.config.keep))

    def workspace_bytes(
        self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int, in_int8: bool
    ) -> int:
        return WORKSPACE_COPIES * token_count(segments) * heads * head_dim * value_bytes


def _clip_grid(segments: Sequence[Segment]) -> Grid:
    grid = segments[-1]
    assert not isinstance(grid, int)
    return grid


@functools.cache
def _tried_operator(device: Device, dtype: torch.dtype, head_dim: int) -> Operator | Failure:
    def load_and_try() -> Operator:
        if dtype is not torch.bfloat16:
            raise TypeError("it needs dtype=bfloat16")
        operator: Operator = importlib.import_module(PACKAGE).sparse_attention
        attend = _bind(operator, kernels.TRIAL_SEGMENTS, kernels.TRIAL_KEEP)
        kernels.run_trial(attend, 0.02, device.torch, dtype, head_dim)
        return operator

    return probe("RainFusion", device, load_and_try)


def _bind(operator: Operator, segments: Sequence[Segment], keep: float) -> SparseAttend:
    call = functools.partial(
        operator,
        sparse_type="rf_v2",
        input_layout="BSND",
        inner_precise=0,  # the more precise of its two modes
        block_size=TILE,
        sparsity=1 - keep,
        txt_len=token_count(segments[:-1]),
        latent_shape_q=list(_clip_grid(segments)),
        latent_shape_k=list(_clip_grid(segments)),
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None]:
        _, heads, head_dim = q.shape
        batched = [x[None].contiguous() for x in (q, k, v)]
        return call(*batched, scale=head_dim**-0.5, head_num=heads)[0], None

    return attend
