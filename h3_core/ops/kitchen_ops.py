"""comfy-kitchen's kernel, which unlike Triton is also there on Windows.

Its `rms_adaln` is not used: it takes no norm weight, and folding that into a bfloat16 scale would cost precision.
"""

import importlib

from torch import Tensor

from ..runtime.memory import chunks
from .rope import RoPE

kitchen = importlib.import_module("comfy_kitchen")
kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    turning = 2 * rope.freqs_cis.shape[2]
    for tokens in chunks(len(q)):  # a long clip has more values than 32-bit offsets reach
        kitchen.rms_rope_split_half_(
            q[None, tokens], k[None, tokens], rope.freqs_cis[None, tokens], q_weight, k_weight, eps, turning
        )
