"""comfy-kitchen's kernel, which unlike Triton is also there on Windows.

Its `rms_adaln` is not used: it takes no norm weight, and folding that into a bfloat16 scale would cost precision.
"""

import importlib

from torch import Tensor

from ..runtime.memory import chunks
from .rope import Rotary

kitchen = importlib.import_module("comfy_kitchen")
kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards


def norm_rotate_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    turning = 2 * rotary.turns.shape[2]
    for rows in chunks(len(q)):  # a long clip has more values than 32-bit offsets reach
        kitchen.rms_rope_split_half_(
            q[None, rows], k[None, rows], rotary.turns[None, rows], q_weight, k_weight, eps, turning
        )
