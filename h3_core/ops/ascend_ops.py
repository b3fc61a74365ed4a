"""torch_npu's fused operators. The gated residual needs none: `addcmul_` is one pass there already."""

import importlib

import torch
from torch import Tensor

from ..runtime.memory import chunks
from .adaln_index import AdaLNIndex
from .linear import Linear
from .reference import modulate_
from .rope import RoPE

torch_npu = importlib.import_module("torch_npu")


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    return modulate_(torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0], modulation, adaln_index)


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    for tokens in chunks(len(q)):
        cos, sin = (torch.cat((own, own), dim=-1)[None] for own in rope[tokens].cos_sin)  # [1, tokens, 1, turning]
        turning = cos.shape[-1]
        for x, weight in ((q, q_weight), (k, k_weight)):
            normed = torch_npu.npu_rms_norm(x[tokens].contiguous(), weight, epsilon=eps)[0]
            x[tokens, :, :turning] = torch_npu.npu_rotary_mul(normed[None, ..., :turning].contiguous(), cos, sin)[0]
            x[tokens, :, turning:] = normed[..., turning:]


def swiglu(x: Tensor, gate: Linear, value: Linear, width: int) -> Tensor:
    """The operator takes one contiguous tensor. Halved along its first axis, each product can write its half."""
    both = x.new_empty(2, len(x), width)
    gate(x, both[0])
    value(x, both[1])
    return torch_npu.npu_swiglu(both, dim=0)[0]
