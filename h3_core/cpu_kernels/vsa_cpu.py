"""FastH3's sparse attention on a CPU, where copying keys is dear and data-dependent lengths cost no waiting."""

import torch
from torch import Tensor

from ..attention.backends.sdpa import CPU_FLASH
from ..attention.kernel import merge
from ..attention.sparse.routing import Selection
from ..attention.sparse.tiled import TileSizes

GATHERED_IN_CACHE = 2**20  # key values at once


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: TileSizes) -> Tensor:
    """Every query tile chooses the dense tiles first, so those are attended to once for all, and merged in."""
    dense = k.shape[1] - q.shape[1]
    attend = CPU_FLASH.load()
    out = torch.empty_like(q)
    is_filled = torch.arange(k.shape[2]) < sizes.keys[:, None]
    for head in range(len(q)):
        merged = _among_chosen(q[head], k[head], v[head], selection.tiles[head, :, dense:], sizes, is_filled)
        if dense:
            keys, values = (x[head, :dense][is_filled[:dense]][:, None] for x in (k, v))
            merged = merge(merged, *attend(q[head].flatten(0, 1)[:, None], keys, values, True))
        out[head] = merged[0].view_as(q[head])
    return out


def _among_chosen(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, sizes: TileSizes, is_filled: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one head's result and log-sum-exp, as `Attend` shapes them, in float32.

    Only slots that hold a token are copied, and query tiles with about as many keys go together.
    """
    tiles, tile_size, head_dim = k.shape
    key_counts = sizes.keys[chosen].sum(1)
    most_keys = int(key_counts.max())
    out = torch.zeros(q.shape)
    lse = torch.zeros(q.shape[:2])
    slots = torch.arange(tiles * tile_size).view(tiles, tile_size)
    batch_size = max(2, GATHERED_IN_CACHE // (most_keys * head_dim) // 2 * 2)  # even, so that threads get equal shares
    buffers = k.new_empty(2, min(batch_size, len(q)) * most_keys, head_dim)
    for queries, query_tiles in sizes.queries_by_size.items():
        for batch in query_tiles[key_counts[query_tiles].argsort()].split(batch_size):
            key_tiles = chosen[batch]
            is_key = torch.arange(int(key_counts[batch[-1]])) < key_counts[batch, None]
            wanted = slots.new_zeros(is_key.shape).masked_scatter_(is_key, slots[key_tiles][is_filled[key_tiles]])
            keys, values = (
                torch.index_select(x.flatten(0, 1), 0, wanted.flatten(), out=buffer[: wanted.numel()])
                for x, buffer in zip((k, v), buffers, strict=True)
            )
            result, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[batch, None, :queries],
                keys.view(len(batch), 1, -1, head_dim),
                values.view(len(batch), 1, -1, head_dim),
                attn_mask=torch.where(is_key, 0.0, -torch.inf).to(q.dtype)[:, None, None],
            )
            out[batch, :queries] = result[:, 0].float()
            lse[batch, :queries] = sums[:, 0]
    return out.view(-1, 1, head_dim), lse.view(-1, 1)
