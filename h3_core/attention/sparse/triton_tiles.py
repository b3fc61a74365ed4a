"""Attention over chosen tiles on a GPU: a flash-attention loop whose keys come from a list. Imported only if chosen."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .routing import Selection
from .tiled import TileSizes

KEY_BLOCK = 64
LOG2_E = math.log2(math.e)


@triton.jit
def tile_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    chosen_counts: tl.tensor,
    tile_sizes: tl.tensor,
    tail_scores: tl.tensor,
    tail_values: tl.tensor,
    scale: tl.float32,
    query_tiles: tl.int32,
    tiles: tl.int32,
    most_chosen: tl.int32,
    HAS_TAIL: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """One program attends for QUERIES queries of one head. Scores are in base 2."""
    query_block = tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    query_tile = head * query_tiles + query_block // (TILE // QUERIES)
    channels = tl.arange(0, HEAD_DIM)[None, :]
    rows = head * query_tiles * TILE + query_block * QUERIES + tl.arange(0, QUERIES)
    query_offsets = rows[:, None] * HEAD_DIM + channels
    queries = tl.load(q + query_offsets)
    k += head * tiles * TILE * HEAD_DIM
    v += head * tiles * TILE * HEAD_DIM

    # A tile's first slot always holds a token, so the running maximum is finite after the first turn.
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    if HAS_TAIL:  # the softmax starts as if it had seen that one key
        peak = tl.maximum(peak, tl.load(tail_scores + query_tile))
        total += 1.0
        result += tl.load(tail_values + query_tile * HEAD_DIM + channels)

    for turn in range(tl.load(chosen_counts + query_tile) * (TILE // KEYS)):
        tile = tl.load(chosen + query_tile * most_chosen + turn // (TILE // KEYS))
        slots = turn % (TILE // KEYS) * KEYS + tl.arange(0, KEYS)
        key_offsets = (tile * TILE + slots)[:, None] * HEAD_DIM + channels
        scores = tl.dot(queries, tl.trans(tl.load(k + key_offsets))) * scale
        scores = tl.where((slots < tl.load(tile_sizes + tile))[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(queries.dtype), tl.load(v + key_offsets), result * fade[:, None])
        peak = new_peak
    tl.store(out + query_offsets, (result / total[:, None]).to(queries.dtype))


def settings(tile: int, head_dim: int) -> dict[str, int]:
    """The launch's constants. Two stages keep shared memory within the 99 KiB of consumer cards."""
    queries = min(tile, 128)
    return {
        "TILE": tile,
        "QUERIES": queries,
        "KEYS": KEY_BLOCK,
        "HEAD_DIM": head_dim,
        "num_warps": queries // 16,
        "num_stages": 2,
    }


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: TileSizes) -> Tensor:
    heads, query_tiles, tile, head_dim = q.shape
    out = torch.empty_like(q)
    chosen = selection.tiles.int().contiguous()
    most_chosen = chosen.shape[2]
    counts = chosen.new_full((heads, query_tiles), most_chosen) if selection.counts is None else selection.counts.int()
    tail = selection.tail
    options = settings(tile, head_dim)
    tile_kernel[query_tiles * tile // options["QUERIES"], heads](
        q,
        k,
        v,
        out,
        chosen,
        counts,
        sizes.keys,
        None if tail is None else tail.score * LOG2_E,
        None if tail is None else tail.value,
        LOG2_E / math.sqrt(head_dim),
        query_tiles,
        k.shape[1],
        most_chosen,
        HAS_TAIL=tail is not None,
        **options,
    )
    return out
