"""Ascend's Laser attention: one operator that three packages provide."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.devices import Vendor
from ..kernel import Attend, Kernel, heads_first, tokens_first
from . import sdpa

# The kernel holds unscaled q·k in float16, which H3's activations overflow. Inputs are divided by this before the
# cast; the softmax scale and the output take it back.
HEADROOM = 256.0
TOKEN_MULTIPLE = 256
HEAD_DIM = 128
MIN_TOKENS = 2048  # the kernel is unreliable below this
NO_PADDING = 2**31 - 1


def _prepared(x: Tensor) -> Tensor:
    """Scale, cast and pad q, k or v as the kernel wants it."""
    tokens, _, head_dim = x.shape
    return F.pad(heads_first(x / HEADROOM).half(), (0, HEAD_DIM - head_dim, 0, -tokens % TOKEN_MULTIPLE)).contiguous()


def _provider(label: str, module: str, operator_of: Callable[[Any], Any]) -> Kernel:
    """Describe the kernel as one package has it. `operator_of` finds the operator once `module` is imported."""

    def load() -> Attend:
        operator = operator_of(importlib.import_module(module))

        def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, None]:
            tokens, heads, head_dim = q.shape
            if tokens < MIN_TOKENS or tokens != len(k) or head_dim > HEAD_DIM:
                return sdpa.plain(q, k, v, False)
            _never_written, out = operator(
                _prepared(q),
                _prepared(k),
                _prepared(v),
                scale_value=HEADROOM**2 * head_dim**-0.5,
                head_num=heads,
                input_layout="BNSD",
                pre_tokens=-tokens % TOKEN_MULTIPLE or NO_PADDING,  # despite its name: how many keys are padding
            )
            return (tokens_first(out)[:tokens, :, :head_dim] * HEADROOM).to(q.dtype), None

        return attend

    return Kernel(
        "laser",
        f"Laser ({label})",
        load,
        vendors=(Vendor.ASCEND,),
        package=module.partition(".")[0],
        lse=False,
        exact=False,
        trial_offset=8.0,  # keeps scores clear of float16's subnormals, and lets a padding key win if it is seen
        import_first=True,  # importing adds the operator's folder to CANN's search path, which is read once
    )


PROVIDERS = (
    _provider("sgl-kernel-npu", "sgl_kernel_npu.operators.attention", lambda module: module.la),
    _provider("attentions", "attentions", lambda module: torch.ops.attentions.la),
    _provider("MindIE-SD", "mindiesd", lambda module: torch.ops.mindiesd.la),
)
