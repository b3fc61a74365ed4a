"""comfy-kitchen's kernels, which unlike Triton's are also there on Windows.

Its `rms_adaln` is not used: it takes no norm weight, and folding that into a bfloat16 scale would cost precision.
"""

import importlib

import torch
from torch import Tensor

from ..runtime.devices import import_kitchen_backend
from ..runtime.memory import chunks
from .rope import RoPE

kitchen = importlib.import_module("comfy_kitchen")
kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    rotated_channels = 2 * rope.freqs_cis.shape[2]
    for tokens in chunks(len(q)):  # a long clip has more values than 32-bit offsets reach
        kitchen.rms_rope_split_half_(
            q[None, tokens], k[None, tokens], rope.freqs_cis[None, tokens], q_weight, k_weight, eps, rotated_channels
        )


def quantise_int8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The quantiser for weights rounds each row by itself, so it is the one that `int8_linear` applies to tokens."""
    if group == 1:
        return kitchen.quantize_int8_rowwise(x)
    arguments = {"weight": x, "group_size": group}
    return kitchen.registry.get_implementation("quantize_int8_convrot_weight", kwargs=arguments)(**arguments)


def int8_matmul(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """No public function takes activations that are already quantised.

    This private one is in every version from 0.2.26 to 0.2.44. If a later one changes it, its trial fails, and the
    activations are quantised again by `int8_linear` instead.
    """
    multiply = import_kitchen_backend()._int4_linear_via_int8_values
    return multiply(codes, weight, scales, weight_scales.expand(len(weight), 1), None, dtype)
