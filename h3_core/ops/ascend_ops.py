"""torch_npu's fused operators. The gated residual needs none: `addcmul_` is one pass there already."""

import importlib

import torch
from torch import Tensor

from ..runtime.memory import chunks
from .adaln_index import AdaLNIndex
from .reference import modulate_
from .rope import RoPE

torch_npu = importlib.import_module("torch_npu")


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    return modulate_(torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0], modulation, adaln_index)


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    for tokens in chunks(len(q)):
        cos, sin = (torch.cat((half, half), dim=-1)[None] for half in rope[tokens].cos_sin)  # [1, tokens, 1, turning]
        turning = cos.shape[-1]
        for x, weight in ((q, q_weight), (k, k_weight)):
            normed = torch_npu.npu_rms_norm(x[tokens].contiguous(), weight, epsilon=eps)[0]
            x[tokens, :, :turning] = torch_npu.npu_rotary_mul(normed[None, ..., :turning].contiguous(), cos, sin)[0]
            x[tokens, :, turning:] = normed[..., turning:]


def swiglu(gate_and_value: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(gate_and_value.contiguous(), dim=-1)
