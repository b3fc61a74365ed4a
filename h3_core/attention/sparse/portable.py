"""Attention over chosen tiles on any device: copy out the tiles of a few query tiles, and attend to just those."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...runtime.memory import SPARSE_HEADS
from .routing import Selection
from .tiled import TileSizes
from .vsa_tiles import Tiling

GATHERED_VALUES = 2**26  # of the keys, and again of the values, at once
LEAST_FILL = 0.8  # query tiles share a call while they chose at least this share of as many tiles as its first
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Batch(NamedTuple):
    """Query tiles that share one call."""

    head: int
    query_tiles: Tensor
    queries: int  # slots of each query tile that are computed
    key_tiles: int  # the most that any of them attends to


def workspace_bytes(tiling: Tiling, heads: int, head_dim: int, value_bytes: int) -> int:
    """Return the memory that this kernel needs together with TiledAttention. No other tiled kernel needs more."""
    heads = min(heads, SPARSE_HEADS)
    tiles, slots = len(tiling.slots), tiling.slots.numel()
    tiled = 5 * heads * slots * head_dim  # q, k and v in tiles, a copy of q, and the result
    gathered = min(4 * GATHERED_VALUES, 2 * heads * tiles * slots * head_dim)
    routing_bytes = 20 * heads * tiles**2  # for each pair of tiles, a few scores and two indices
    return (tiled + gathered) * value_bytes + routing_bytes


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: TileSizes) -> Tensor:
    if selection.counts is None:
        return _attend_in_batches(q, k, v, selection, sizes)
    with sdpa_kernel(WITHOUT_CUDNN):  # cuDNN compiles a plan for each new shape, and here the shapes follow the data
        return _attend_in_batches(q, k, v, selection, sizes)


def _attend_in_batches(q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: TileSizes) -> Tensor:
    _, _, slots, head_dim = k.shape
    out = torch.zeros_like(q)
    is_empty = torch.arange(slots, device=q.device) >= sizes.keys[:, None]
    slot_bias = q.new_zeros(is_empty.shape).masked_fill_(is_empty, -torch.inf)
    has_tail = selection.tail is not None

    # With a tail, each query tile gathers one tile more, which the tail then overwrites.
    chosen = F.pad(selection.tiles, (0, 1)) if has_tail else selection.tiles
    batches = list(_batches(selection, sizes, slots, capacity=GATHERED_VALUES // (slots * head_dim)))
    most_tiles = max(len(batch.query_tiles) * (batch.key_tiles + has_tail) for batch in batches)
    key_buffer, value_buffer = k.new_empty(2, most_tiles, slots, head_dim)

    for head, query_tiles, queries, key_tiles in batches:
        tiles = chosen[head, query_tiles, : key_tiles + has_tail]
        keys = _gather(k[head], tiles, key_buffer)
        values = _gather(v[head], tiles, value_buffer)
        bias = slot_bias[tiles]
        if selection.counts is not None:
            is_surplus = torch.arange(tiles.shape[1], device=q.device) >= selection.counts[head, query_tiles, None]
            bias.masked_fill_(is_surplus[..., None], -torch.inf)
        if selection.tail is not None:  # a key of zeros, whose bias is its whole score
            keys[:, -1, 0] = 0
            values[:, -1, 0] = selection.tail.value[head, query_tiles]
            bias[:, -1, 0] = selection.tail.score[head, query_tiles]
        result = F.scaled_dot_product_attention(
            q[head, query_tiles, :queries][:, None],
            keys.flatten(1, 2)[:, None],
            values.flatten(1, 2)[:, None],
            bias.flatten(1)[:, None, None],
        )
        out[head, query_tiles, :queries] = result[:, 0]
    return out


def _gather(x: Tensor, tiles: Tensor, buffer: Tensor) -> Tensor:
    """Copy `x[tiles]` into the start of `buffer`."""
    return torch.index_select(x, 0, tiles.flatten(), out=buffer[: tiles.numel()]).unflatten(0, tiles.shape)


def _batches(selection: Selection, sizes: TileSizes, slots: int, capacity: int) -> Iterator[_Batch]:
    """Group query tiles that need about the same work. A batch gathers no more than about `capacity` tiles."""
    heads, _, chosen = selection.tiles.shape
    if selection.counts is None:
        for head in range(heads):
            for queries, query_tiles in sizes.queries_by_size.items():
                for part in query_tiles.split(max(1, capacity // chosen)):
                    yield _Batch(head, part, queries, chosen)
        return
    descending = selection.counts.sort(descending=True, stable=True)
    for head, counts in enumerate(descending.values.tolist()):  # the host waits for the device here
        start = 0
        while start < len(counts):
            most = counts[start]
            fitting = counts[start : start + max(1, capacity // (most + 1))]
            stop = start + sum(count >= LEAST_FILL * most for count in fitting)
            yield _Batch(head, descending.indices[head, start:stop], slots, most)
            start = stop
