"""SageAttention, which quantises q and k to 8 bits."""

import importlib
from functools import partial

from torch import Tensor

from ..kernel import GPUS, Attend, Kernel, tokens_first


def _load(with_lse: bool) -> Attend:
    package = importlib.import_module("sageattention")
    # Version 1 accepts return_lse and ignores it. Version 2 is the first to export its kernels by name.
    if with_lse and not hasattr(package, "sageattn_qk_int8_pv_fp16_triton"):
        raise ImportError("the installed sageattention is version 1")

    def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        k = k if with_lse else k.clone()  # version 1 subtracts the mean key in place
        result = package.sageattn(q[None], k[None], v[None], tensor_layout="NHD", return_lse=want_lse)
        return (result[0][0], tokens_first(result[1])) if want_lse else (result[0], None)

    return attend


def _version(number: int) -> Kernel:
    has_lse = number >= 2
    load = partial(_load, has_lse)
    return Kernel(
        "sage", f"SageAttention {number}", load, GPUS, package="sageattention", lse=has_lse, exact=False, tolerance=0.1
    )


VERSION_2 = _version(2)
VERSION_1 = _version(1)
