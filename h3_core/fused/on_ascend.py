"""torch_npu's fused operators. Its SwiGLU takes gate and value as one tensor, and joining them would cost the gain."""

import importlib

import torch
from torch import Tensor

from ..memory import chunks
from .operands import Bands, Rotary
from .plain import modulate_

torch_npu = importlib.import_module("torch_npu")


def modulated(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, bands: Bands) -> Tensor:
    return modulate_(torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0], modulation, bands)


def norm_rotate_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    for rows in chunks(len(q)):
        cos, sin = (torch.cat((own, own), dim=-1)[None] for own in rotary[rows].cos_sin)  # [1, rows, 1, turning]
        turning = cos.shape[-1]
        for x, weight in ((q, q_weight), (k, k_weight)):
            normed = torch_npu.npu_rms_norm(x[rows].contiguous(), weight, epsilon=eps)[0]
            x[rows, :, :turning] = torch_npu.npu_rotary_mul(normed[None, ..., :turning].contiguous(), cos, sin)[0]
            x[rows, :, turning:] = normed[..., turning:]
