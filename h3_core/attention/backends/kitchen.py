"""comfy-kitchen's attention in int8. ComfyUI ships the package, but each of its versions pins another release."""

import importlib
from types import ModuleType

from torch import Tensor

from ...errors import UnavailableError
from ...runtime.memory import chunks
from ..kernel import ANY_PRECISION, GPUS, Attend, Kernel, heads_first, tokens_first

UPDATE = "Update ComfyUI, or run pip install --upgrade comfy-kitchen"
MAX_VALUES = 70_000_000  # of k in one call, so that its workspace stays within 350 MB: 14 heads of a 5-second clip


def kitchen_with(function: str, since: str) -> ModuleType:
    """Import comfy-kitchen, and refuse a release that lacks `function`."""
    kitchen = importlib.import_module("comfy_kitchen")
    if not hasattr(kitchen, function):
        raise UnavailableError(f"the installed comfy-kitchen has no {function}, which came with {since}. {UPDATE}")
    return kitchen


def with_int8_attention() -> ModuleType:
    """Import comfy-kitchen, and refuse it if it has no int8 attention for this worker's device."""
    kitchen = kitchen_with("int8_attention", since="0.2.30")
    if not kitchen.int8_attention_is_available():
        raise UnavailableError(
            "comfy-kitchen has no int8 attention for this device. It needs an NVIDIA card from RTX 20 on with a "
            "driver for CUDA 13, or an AMD card from RDNA 3 on"
        )
    return kitchen


def _load() -> Attend:
    kitchen = with_int8_attention()

    def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, None]:
        """The kernel's result has its heads first and must be copied anyway, so a few heads at a time cost no more."""
        keys, head_count, head_dim = k.shape
        out = q.new_empty(q.shape)
        for heads in chunks(head_count, max(1, MAX_VALUES // (keys * head_dim))):
            out[:, heads] = tokens_first(kitchen.int8_attention(*(heads_first(x[:, heads]) for x in (q, k, v))))
        return out, None

    return attend


INT8 = Kernel(
    "int8",
    "comfy-kitchen int8",
    _load,
    vendors=GPUS,
    dtypes=ANY_PRECISION,
    package="comfy_kitchen",
    generations=range(7, 100),
    lse=False,
    exact=False,
    tolerance=0.1,
)
