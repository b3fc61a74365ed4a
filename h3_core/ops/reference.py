"""A block's operations in plain torch. They define what each fused kernel must compute, and run where there is none.

`modulation` is [timesteps, modalities, (shift, scale, gate), hidden], and its scales include the 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks
from .adaln_index import AdaLNIndex
from .convrot import rotate
from .rope import RoPE


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    """Return `rms_norm(x) · scale + shift`."""
    return modulate_(F.rms_norm(x, weight.shape, weight, eps), modulation, adaln_index)


def modulate_(h: Tensor, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    for tokens, timestep, modality in adaln_index.runs:
        shift, scale = modulation[timestep, modality, 0], modulation[timestep, modality, 1]
        torch.addcmul(shift, h[tokens], scale, out=h[tokens])
    return h


def gated_add_(x: Tensor, h: Tensor, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    """Add `gate · h` to `x`, in place."""
    for tokens, timestep, modality in adaln_index.runs:
        x[tokens].addcmul_(h[tokens], modulation[timestep, modality, 2])
    return x


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    """Apply QK-norm and RoPE in place. Each is [tokens, heads, D], with any strides but a dense last axis."""
    for x, weight in ((q, q_weight), (k, k_weight)):
        for tokens in chunks(len(x)):
            x[tokens] = rope[tokens].rotate_(F.rms_norm(x[tokens], weight.shape, weight, eps))


def swiglu(gate_and_value: Tensor) -> Tensor:
    """Return `silu(gate) · value`, from [tokens, 2 × width] with the gate first."""
    gate, value = gate_and_value.chunk(2, dim=1)
    return F.silu(gate).mul_(value)


def quantise_int8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Apply ConvRot and round each token to int8. Returns the codes, and the float32 scales [tokens, 1]."""
    rotated = rotate(x, group).float()
    scales = (torch.linalg.vector_norm(rotated, torch.inf, -1, keepdim=True) / 127).clamp_(min=1e-30)
    return (rotated / scales).round_().to(torch.int8), scales


def int8_matmul(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply int8 activations by int8 weights. It only defines the result: it is too slow to run a model on."""
    return F.linear(codes * scales, weight * weight_scales).to(dtype)


@dataclass(frozen=True)
class Ops:
    """The kernel that serves each operation."""

    rms_modulate: Callable[[Tensor, Tensor, float, Tensor, AdaLNIndex], Tensor] = rms_modulate
    gated_add_: Callable[[Tensor, Tensor, Tensor, AdaLNIndex], Tensor] = gated_add_
    rms_rope_: Callable[[Tensor, Tensor, Tensor, Tensor, float, RoPE], None] = rms_rope_
    swiglu: Callable[[Tensor], Tensor] = swiglu
    quantise_int8: Callable[[Tensor, int], tuple[Tensor, Tensor]] = quantise_int8
    int8_matmul: Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype], Tensor] | None = None  # only as a kernel


REFERENCE_OPS = Ops()
