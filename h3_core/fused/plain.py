"""The four operations in torch alone. They define what each kernel must compute.

`modulation` is [levels, modalities, (shift, scale, gate), hidden], and its scales include the 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import chunks
from .operands import Bands, Rotary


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
    norm_rotate_one_(q, q_weight, eps, rotary)
    norm_rotate_one_(k, k_weight, eps, rotary)


def norm_rotate_one_(x: Tensor, weight: Tensor, eps: float, rotary: Rotary) -> None:
    for rows in chunks(len(x)):
        x[rows] = rotary[rows].rotate_(F.rms_norm(x[rows], weight.shape, weight, eps))


def swiglu_(gate: Tensor, value: Tensor) -> Tensor:
    return F.silu(gate, inplace=True).mul_(value)


@dataclass(frozen=True)
class Operations:
    modulated: Callable[[Tensor, Tensor, float, Tensor, Bands], Tensor] = modulated
    add_gated_: Callable[[Tensor, Tensor, Tensor, Bands], Tensor] = add_gated_
    norm_rotate_: Callable[[Tensor, Tensor, Tensor, Tensor, float, Rotary], None] = norm_rotate_
    swiglu_: Callable[[Tensor, Tensor], Tensor] = swiglu_


PLAIN = Operations()
