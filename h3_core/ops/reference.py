"""The four operations in torch alone. They define what each kernel must compute.

`modulation` is [levels, modalities, (shift, scale, gate), hidden], and its scales include the 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks
from .adaln_index import AdaLNIndex
from .linear import Linear
from .rope import RoPE


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    return modulate_(F.rms_norm(x, weight.shape, weight, eps), modulation, adaln_index)


def modulate_(h: Tensor, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    for tokens, level, modality in adaln_index.runs:
        torch.addcmul(modulation[level, modality, 0], h[tokens], modulation[level, modality, 1], out=h[tokens])
    return h


def gated_add_(x: Tensor, h: Tensor, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    for tokens, level, modality in adaln_index.runs:
        x[tokens].addcmul_(h[tokens], modulation[level, modality, 2])
    return x


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    """[tokens, heads, D] each, with any strides but a dense last axis."""
    for x, weight in ((q, q_weight), (k, k_weight)):
        for tokens in chunks(len(x)):
            x[tokens] = rope[tokens].rotate_(F.rms_norm(x[tokens], weight.shape, weight, eps))


def swiglu(x: Tensor, gate: Linear, value: Linear, width: int) -> Tensor:
    """Both layers have `width` outputs. They are run here, so that a kernel can say where their results go."""
    return F.silu(gate(x), inplace=True).mul_(value(x))


@dataclass(frozen=True)
class Ops:
    rms_modulate: Callable[[Tensor, Tensor, float, Tensor, AdaLNIndex], Tensor] = rms_modulate
    gated_add_: Callable[[Tensor, Tensor, Tensor, AdaLNIndex], Tensor] = gated_add_
    rms_rope_: Callable[[Tensor, Tensor, Tensor, Tensor, float, RoPE], None] = rms_rope_
    swiglu: Callable[[Tensor, Linear, Linear, int], Tensor] = swiglu


REFERENCE_OPS = Ops()
