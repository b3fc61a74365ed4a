"""comfy-kitchen's kernel, which unlike Triton is also there on Windows.

Its `rms_adaln` is not used: it takes no norm weight, and folding that into a bfloat16 scale would cost precision.
"""

import importlib

from torch import Tensor

from .operands import Rotary

kitchen = importlib.import_module("comfy_kitchen")
kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards


def norm_rotate_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    turning = 2 * rotary.turns.shape[2]
    kitchen.rms_rope_split_half_(q[None], k[None], rotary.turns[None], q_weight, k_weight, eps, turning)
