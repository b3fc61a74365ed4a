"""Sparse attention's tiles on a CPU, where copying keys is dear and data-dependent lengths cost no waiting."""

import torch
from torch import Tensor

from ..attention.backends.sdpa import CPU_FLASH
from ..attention.kernel import merge
from ..attention.sparse.vsa_tiles import Live

GATHERED_IN_CACHE = 2**20  # key values at once


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, live: Live) -> Tensor:
    """Every query tile chooses the dense tiles, so those are attended to once for all, and merged in."""
    dense, attend, out = k.shape[1] - q.shape[1], CPU_FLASH.load(), torch.empty_like(q)
    filled = torch.arange(k.shape[2]) < live.counts[:, None]
    for head in range(len(q)):
        merged = _among_chosen(q[head], k[head], v[head], chosen[head, :, dense:], live, filled)
        if dense:
            keys, values = (x[head, :dense][filled[:dense]][:, None] for x in (k, v))
            merged = merge(merged, *attend(q[head].flatten(0, 1)[:, None], keys, values, True))
        out[head] = merged[0].view_as(q[head])
    return out


def _among_chosen(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, live: Live, filled: Tensor) -> tuple[Tensor, Tensor]:
    """One head's result and log-sum-exp, as `Attend` shapes them, in float32.

    Only slots that hold a token are copied, and query tiles with about as many keys go together.
    """
    (tiles, size, width), lengths = k.shape, live.counts[chosen].sum(1)
    out, lse = torch.zeros(q.shape), torch.zeros(q.shape[:2])
    slots, most = torch.arange(tiles * size).view(tiles, size), int(lengths.max())
    step = max(2, GATHERED_IN_CACHE // (most * width) // 2 * 2)  # even, so that threads get equal shares
    rooms = k.new_empty(2, min(step, len(q)) * most, width)
    for count, alike in live.queries.items():
        for own in alike[lengths[alike].argsort()].split(step):
            picked, counts = chosen[own], lengths[own, None]
            real = torch.arange(int(counts[-1])) < counts
            wanted = slots.new_zeros(real.shape).masked_scatter_(real, slots[picked][filled[picked]]).flatten()
            keys, values = (
                torch.index_select(x.flatten(0, 1), 0, wanted, out=room[: len(wanted)]).view(len(own), 1, -1, width)
                for x, room in zip((k, v), rooms, strict=True)
            )
            mask = torch.where(real, 0.0, -torch.inf).to(q.dtype)[:, None, None]
            result, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[own, None, :count], keys, values, attn_mask=mask
            )
            out[own, :count], lse[own, :count] = result[:, 0].float(), sums[:, 0]
    return out.view(-1, 1, width), lse.view(-1, 1)
