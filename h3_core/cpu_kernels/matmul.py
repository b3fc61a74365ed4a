"""A bfloat16 matmul for CPUs that lack bfloat16 instructions: widen a slab at a time and multiply in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks

WIDENED_VALUES = 2**24  # of the weight, converted to float32 at a time


def has_bfloat16_instructions() -> bool:
    """Return whether this CPU computes in bfloat16. If not, such a matmul runs at 20 to 65% of float32's speed."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # there, oneDNN reports support even if it only emulates
        return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
    return bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)())


def widened(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Compute `F.linear`. Widening changes only the order of the sums, which are float32 either way."""
    flat = x.flatten(0, -2)
    y = x.new_empty(*x.shape[:-1], len(weight)) if out is None else out
    slab_rows = max(1, WIDENED_VALUES // max(1, weight.shape[1]))
    buffer = torch.empty(min(slab_rows, len(weight)), weight.shape[1], dtype=torch.float32)
    for tokens in chunks(len(flat)):
        wide = flat[tokens].float()
        for first in range(0, len(weight), slab_rows):
            rows = slice(first, first + slab_rows)
            slab = buffer[: len(weight[rows])].copy_(weight[rows].to(x.dtype))
            y.flatten(0, -2)[tokens, rows] = F.linear(wide, slab, None if bias is None else bias[rows].float())
    return y
