"""The four operations in torch alone. They define what each kernel must compute.

`modulation` is [levels, modalities, (shift, scale, gate), hidden], and its scales include the 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks
from .adaln_index import Bands
from .linear import Linear
from .rope import Rotary


def modulated(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, bands: Bands) -> Tensor:
    return modulate_(F.rms_norm(x, weight.shape, weight, eps), modulation, bands)


def modulate_(h: Tensor, modulation: Tensor, bands: Bands) -> Tensor:
    for rows, level, modality in bands.runs:
        torch.addcmul(modulation[level, modality, 0], h[rows], modulation[level, modality, 1], out=h[rows])
    return h


def add_gated_(x: Tensor, h: Tensor, modulation: Tensor, bands: Bands) -> Tensor:
    for rows, level, modality in bands.runs:
        x[rows].addcmul_(h[rows], modulation[level, modality, 2])
    return x


def norm_rotate_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    """[rows, heads, D] each, with any strides but a dense last axis."""
    for x, weight in ((q, q_weight), (k, k_weight)):
        for rows in chunks(len(x)):
            x[rows] = rotary[rows].rotate_(F.rms_norm(x[rows], weight.shape, weight, eps))


def swiglu(x: Tensor, gate: Linear, value: Linear, width: int) -> Tensor:
    """Both layers have `width` outputs. They are run here, so that a kernel can say where their results go."""
    return F.silu(gate(x), inplace=True).mul_(value(x))


@dataclass(frozen=True)
class Operations:
    modulated: Callable[[Tensor, Tensor, float, Tensor, Bands], Tensor] = modulated
    add_gated_: Callable[[Tensor, Tensor, Tensor, Bands], Tensor] = add_gated_
    norm_rotate_: Callable[[Tensor, Tensor, Tensor, Tensor, float, Rotary], None] = norm_rotate_
    swiglu: Callable[[Tensor, Linear, Linear, int], Tensor] = swiglu


PLAIN = Operations()
