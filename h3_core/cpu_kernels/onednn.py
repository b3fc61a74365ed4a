"""Attention from oneDNN's bfloat16 products, for CPUs whose bfloat16 instructions torch's flash kernel does not use.

Those products give only bfloat16, which is too coarse for scores. But oneDNN can apply a sigmoid to its float32 sums
first, and far below zero a sigmoid is the exponential. So each query's scores are shifted down there, and the softmax's
numerators come out of the product itself, rounded as a flash kernel rounds them.
"""

import torch
from torch import Tensor

from ..attention.backends.sdpa import CPU_FLASH
from ..attention.kernel import Attend, Kernel
from ..runtime.devices import Vendor
from ..runtime.memory import chunks

MIN_TOKENS = 512  # of queries and of keys; with fewer, the calls cost more than they save
SCORES, LEAST_QUERIES = 2**22, 256  # at once
SAMPLED_KEYS = 64
SAMPLED_SCORE = -55.0  # where the highest score among the sampled keys is shifted to
# The logarithm of a query's summed numerators. Up to e⁻¹⁰ a sigmoid is off by under 5e-5, and below e⁻⁸⁷ it is zero.
LOWEST, HIGHEST = -62.0, -10.0


def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
    flash, (tokens, heads, width) = CPU_FLASH.load(), q.shape
    if min(tokens, len(k)) < MIN_TOKENS:
        return flash(q, k, v, want_lse)
    out, lse = q.new_empty(q.shape), q.new_empty(tokens, heads, dtype=torch.float32)
    # One more channel carries the shift, and a second one keeps them in the pairs that the instructions take.
    queries, keys = q.new_zeros(tokens, width + 2), k.new_zeros(len(k), width + 2)
    scaled, shift = queries[:, :width], queries[:, width]
    keys[:, width] = 1
    for head in range(heads):
        torch.mul(q[:, head], width**-0.5, out=scaled)
        keys[:, :width], values = k[:, head], v[:, head].contiguous()
        shift.copy_(SAMPLED_SCORE - (scaled @ k[:: len(k) // SAMPLED_KEYS, head].T).amax(1))
        for own in chunks(tokens, max(LEAST_QUERIES, SCORES // len(k))):
            weights = torch.ops.mkldnn._linear_pointwise(queries[own], keys, None, "sigmoid", [], "")
            lse[own, head] = total = weights.sum(1)
            torch.div(weights @ values, total[:, None], out=out[own, head])
        logarithm = lse[:, head].log_()
        missed = ~((logarithm >= LOWEST) & (logarithm <= HIGHEST))  # the sample was far from the highest score
        logarithm.sub_(shift)
        if missed.any():
            again = flash(q[missed, head, None], k[:, head, None], v[:, head, None], True)
            for result, own_result in zip((out, lse), again, strict=True):
                assert own_result is not None
                result[missed, head] = own_result[:, 0]
    return out, lse if want_lse else None


def _load() -> Attend:
    """oneDNN allocates its own results, and fresh pages for each cost as much as this kernel gains.

    glibc reuses the memory of blocks smaller than the largest that it has freed, if that is under 32 MiB. So free one.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    return attend


KERNEL = Kernel("sdpa", "oneDNN products", _load, (Vendor.CPU,))
