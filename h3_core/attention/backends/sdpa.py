"""PyTorch's own kernels. The operators are called by name because the public function drops the log-sum-exp."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...runtime.devices import Vendor
from ..kernel import ANY_PRECISION, GPUS, Attend, Kernel, heads_first, tokens_first

aten = torch.ops.aten
MAX_SCORES = 2**27  # at once, where there is no fused kernel
PRIORITY = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def comfyui_priority(vendor: Vendor) -> AbstractContextManager[object]:
    """Give every `F.scaled_dot_product_attention` of this process ComfyUI's order of kernels.

    torch's own order puts cuDNN last on most cards. On Windows, where torch has no flash attention, that leaves the
    memory-efficient kernel, which is about half as fast.
    """
    return sdpa_kernel(PRIORITY, set_priority=True) if vendor in GPUS else nullcontext()


def _adapted(operator: Callable[[Tensor, Tensor, Tensor, bool], Sequence[Tensor]]) -> Callable[[], Attend]:
    """Give one of torch's operators our signature, and return the function that loads it."""

    def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        out, lse, *_ = operator(heads_first(q), heads_first(k), heads_first(v), want_lse)
        # cuDNN adds a trailing axis to the log-sum-exp, and the memory-efficient kernel pads its length.
        return tokens_first(out), tokens_first(lse.flatten(2)[:, :, : len(q)]) if want_lse else None

    return lambda: attend


def plain(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, None]:
    """Attend through torch's public function, which picks a kernel itself."""
    return tokens_first(F.scaled_dot_product_attention(heads_first(q), heads_first(k), heads_first(v))), None


def _in_slices(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, None]:
    """A GPU without a fused kernel builds the whole score matrix, so it gets a few queries at a time."""
    tokens = max(1, MAX_SCORES // (len(k) * q.shape[1]))
    return torch.cat([plain(queries, k, v, False)[0] for queries in q.split(tokens)]), None


CUDNN = Kernel(
    "sdpa",
    "PyTorch cuDNN",
    _adapted(lambda q, k, v, lse: aten._scaled_dot_product_cudnn_attention(q, k, v, None, lse)),
    vendors=(Vendor.NVIDIA,),
)
FLASH = Kernel(
    "sdpa",
    "PyTorch flash",
    _adapted(lambda q, k, v, lse: aten._scaled_dot_product_flash_attention(q, k, v)),
    vendors=GPUS,
)
EFFICIENT = Kernel(
    "sdpa",
    "PyTorch memory-efficient",
    _adapted(lambda q, k, v, lse: aten._scaled_dot_product_efficient_attention(q, k, v, None, lse)),
    vendors=GPUS,
    dtypes=ANY_PRECISION,
    generations=range(100),
)
CPU_FLASH = Kernel(
    "sdpa",
    "PyTorch CPU flash",
    _adapted(lambda q, k, v, lse: aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)),
    vendors=(Vendor.CPU,),
    dtypes=ANY_PRECISION,
)
PLAIN = Kernel("sdpa", "PyTorch", lambda: plain, (Vendor.ASCEND, Vendor.CPU), ANY_PRECISION, lse=False)
UNFUSED = Kernel("sdpa", "PyTorch unfused", lambda: _in_slices, GPUS, ANY_PRECISION, generations=range(100), lse=False)
