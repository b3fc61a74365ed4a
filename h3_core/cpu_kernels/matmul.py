"""A bfloat16 matmul for CPUs that lack bfloat16 instructions: widen a slab at a time and multiply in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks

WIDENED_VALUES = 2**24  # of a matrix at once


def has_bfloat16_instructions() -> bool:
    """Whether this CPU has them. Without them, torch's bfloat16 matmul runs at 20 to 65% of its float32 one."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # where oneDNN also calls an emulation supported
        return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
    return bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)())


def widened(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Compute `F.linear`. Widening changes only the order of the sums, which are float32 either way."""
    flat = x.flatten(0, -2)
    y = x.new_empty(*x.shape[:-1], len(weight)) if out is None else out
    step = max(1, WIDENED_VALUES // max(1, weight.shape[1]))
    buffer = torch.empty(min(step, len(weight)), weight.shape[1], dtype=torch.float32)
    for rows in chunks(len(flat)):
        wide = flat[rows].float()
        for outputs in (slice(first, first + step) for first in range(0, len(weight), step)):
            slab = buffer[: len(weight[outputs])].copy_(weight[outputs].to(x.dtype))
            y.flatten(0, -2)[rows, outputs] = F.linear(wide, slab, None if bias is None else bias[outputs].float())
    return y
