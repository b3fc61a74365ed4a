"""Which of torch's attention kernels a card and a platform have, and which one `scaled_dot_product_attention` takes."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from .recorder import CURRENT, MACHINE

aten = torch.ops.aten
OPERATORS = {f"_scaled_dot_product_{kernel}_attention": kernel for kernel in ("flash", "cudnn", "efficient")}
_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.CUDNN_ATTENTION: "cudnn",
    SDPBackend.EFFICIENT_ATTENTION: "efficient",
    SDPBackend.MATH: "math",
}
_real_attention = F.scaled_dot_product_attention


def _serves(kernel, q, k, mask=None):
    if kernel == "math":
        return True
    if q.dim() != 4 or q.stride(-1) != 1 or q.shape[-1] % 8:
        return False
    if kernel == "efficient":
        return q.shape[1] == k.shape[1]  # as in torch 2.11, the oldest that we accept: no grouped heads
    if q.itemsize != 2 or MACHINE.card.capability < (8, 0):
        return False
    if kernel == "flash":
        return not MACHINE.windows and mask is None and q.shape[-1] <= 256
    return q.shape[-1] <= 128


def describe(name, q, k, v):
    kernel = OPERATORS[name]
    if not _serves(kernel, q, k):
        raise RuntimeError(f"No available kernel: this build or card has no {kernel} attention for these inputs")
    return "attention", kernel, {"operations": 4 * q.numel() * k.shape[2], "bits": 8 * q.itemsize}


def _enabled(kernel):
    return getattr(torch.backends.cuda, f"{'mem_efficient' if kernel == 'efficient' else kernel}_sdp_enabled")()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """torch makes this choice in C++, where it asks the driver. The order and the switches are still torch's."""
    operands = query, key, value
    if not query.is_cuda:
        return _real_attention(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    order = [_BACKENDS.get(SDPBackend(number)) for number in torch._C._get_sdp_priority_order()]
    usable = [kernel for kernel in order if kernel and _enabled(kernel) and _serves(kernel, query, key, attn_mask)]
    if not usable:
        raise RuntimeError("No available kernel. Aborting execution.")
    if usable[0] == "flash":
        return aten._scaled_dot_product_flash_attention(*operands, 0.0, is_causal, scale=scale)[0]
    if usable[0] != "math":
        operator = getattr(aten, f"_scaled_dot_product_{usable[0]}_attention")
        return operator(*operands, attn_mask, False, 0.0, is_causal, scale=scale)[0]
    CURRENT.backend = "math"  # torch's own composite runs, so every score matrix is allocated and counted
    try:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(*operands, attn_mask, 0.0, is_causal, **options)[0]
    finally:
        CURRENT.backend = None


def install():
    F.scaled_dot_product_attention = _attention
    torch.backends.cuda.is_flash_attention_available = lambda: not MACHINE.windows
    for kernel in OPERATORS.values():

        def can_use(call, debug=False, kernel=kernel):
            return _enabled(kernel) and _serves(kernel, call.query, call.key, call.attn_mask)

        setattr(torch.backends.cuda, f"can_use_{kernel}_attention", can_use)
