"""Attention built on oneDNN's bfloat16 matmuls, for CPUs whose bfloat16 instructions torch's flash kernel ignores.

Those matmuls return only bfloat16, which is too coarse for attention scores. But oneDNN can apply a sigmoid to its
float32 sums before it rounds them, and far below zero a sigmoid equals the exponential. So each query's scores are
shifted down there. The softmax's numerators then come straight out of the matmul, rounded as in a flash kernel.
"""

import torch
from torch import Tensor

from ..attention.backends.sdpa import CPU_FLASH
from ..attention.kernel import Attend, Kernel
from ..runtime.devices import Vendor
from ..runtime.memory import chunks

MIN_TOKENS = 512  # of queries and of keys; with fewer, the calls cost more than they save
SCORES_PER_MATMUL = 2**22
MIN_QUERIES_PER_MATMUL = 256
SAMPLED_KEYS = 64  # a query's highest score is estimated from about this many keys
SAMPLED_SCORE = -55.0  # and that estimate is shifted to this value
# The range in which the logarithm of a query's summed numerators must end up. Up to e⁻¹⁰ a sigmoid differs from the
# exponential by under 5e-5, and below e⁻⁸⁷ it underflows to zero.
MIN_LOG_SUM, MAX_LOG_SUM = -62.0, -10.0


def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Compute attention as `Attend` describes. Queries whose shift turns out wrong are redone by the flash kernel."""
    flash = CPU_FLASH.load()
    tokens, heads, width = q.shape
    if min(tokens, len(k)) < MIN_TOKENS:
        return flash(q, k, v, want_lse)
    out = q.new_empty(q.shape)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    # An extra channel adds the shift inside the matmul: it holds the shift in a query, and 1 in every key. A second,
    # empty one keeps the number of channels even, since the instructions take them in pairs.
    queries = q.new_zeros(tokens, width + 2)
    keys = k.new_zeros(len(k), width + 2)
    scaled_q = queries[:, :width]
    shift = queries[:, width]
    keys[:, width] = 1
    for head in range(heads):
        torch.mul(q[:, head], width**-0.5, out=scaled_q)
        keys[:, :width] = k[:, head]
        values = v[:, head].contiguous()
        sampled_keys = k[:: len(k) // SAMPLED_KEYS, head]
        shift.copy_(SAMPLED_SCORE - (scaled_q @ sampled_keys.T).amax(1))
        for chunk in chunks(tokens, max(MIN_QUERIES_PER_MATMUL, SCORES_PER_MATMUL // len(k))):
            numerators = torch.ops.mkldnn._linear_pointwise(queries[chunk], keys, None, "sigmoid", [], "")
            sums = numerators.sum(1)
            lse[chunk, head] = sums
            torch.div(numerators @ values, sums[:, None], out=out[chunk, head])
        log_sums = lse[:, head].log_()
        # Out of range, or NaN, means that the sampled keys were far from the highest score.
        missed = ~((log_sums >= MIN_LOG_SUM) & (log_sums <= MAX_LOG_SUM))
        log_sums.sub_(shift)
        if missed.any():
            exact_out, exact_lse = flash(q[missed, head, None], k[:, head, None], v[:, head, None], True)
            assert exact_lse is not None
            out[missed, head] = exact_out[:, 0]
            lse[missed, head] = exact_lse[:, 0]
    return out, lse if want_lse else None


def _load() -> Attend:
    """Return the kernel, after making glibc reuse the memory of oneDNN's results.

    oneDNN allocates each result itself, and fresh pages for each would cost as much as this kernel gains. glibc reuses
    blocks that are smaller than the largest that it has freed, if that one is under 32 MiB. So free such a block.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    return attend


KERNEL = Kernel("sdpa", "oneDNN products", _load, (Vendor.CPU,))
