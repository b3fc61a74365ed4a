"""FlashAttention 2, 3 and 4. All take [1, S, H, D] and give the log-sum-exp as [1, H, S]."""

import importlib
import inspect
from functools import partial

from torch import Tensor

from ...runtime.devices import Vendor
from ..kernel import GPUS, Attend, Kernel, tokens_first


def _load(module: str, lse_flag: str) -> Attend:
    """Import one version. `lse_flag` is its name for the argument that asks for the log-sum-exp."""
    function = importlib.import_module(module).flash_attn_func
    has_flag = lse_flag in inspect.signature(function).parameters  # early builds of 3 and 4 always return the pair

    def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        options = {lse_flag: want_lse} if has_flag else {}
        result = function(q[None], k[None], v[None], **options)
        out = result if isinstance(result, Tensor) else result[0]
        return out[0], tokens_first(result[1]) if want_lse else None

    return attend


VERSION_2 = Kernel(
    "fa", "FlashAttention 2", partial(_load, "flash_attn", "return_attn_probs"), GPUS, package="flash_attn"
)
VERSION_3 = Kernel(
    "fa",
    "FlashAttention 3",
    partial(_load, "flash_attn_interface", "return_attn_probs"),
    vendors=(Vendor.NVIDIA,),
    package="flash_attn_interface",
    generations=(9,),
)
VERSION_4 = Kernel(
    "fa",
    "FlashAttention 4",
    partial(_load, "flash_attn.cute", "return_lse"),
    vendors=(Vendor.NVIDIA,),
    package="flash_attn",
    generations=range(9, 13),
)
