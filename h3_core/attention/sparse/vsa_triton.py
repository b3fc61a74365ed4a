"""Attention over chosen tiles on a GPU: a flash-attention loop whose keys come from a list. Imported only if chosen."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .vsa_tiles import Live

KEY_BLOCK = 64


@triton.jit
def tile_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    scale: tl.float32,
    query_tiles: tl.int32,
    tiles: tl.int32,
    length: tl.int32,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channels, slots = tl.arange(0, WIDTH)[None, :], tl.arange(0, KEYS)
    own = (head * query_tiles * TILE + block * QUERIES + tl.arange(0, QUERIES))[:, None] * WIDTH + channels
    queries = tl.load(q + own)
    chosen += (head * query_tiles + block // (TILE // QUERIES)) * length
    k += head * tiles * TILE * WIDTH
    v += head * tiles * TILE * WIDTH

    # A tile's first slot is always live, so the running maximum is finite after the first turn.
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, WIDTH], tl.float32)
    for turn in range(length * (TILE // KEYS)):
        tile, first = tl.load(chosen + turn // (TILE // KEYS)), turn % (TILE // KEYS) * KEYS
        places = (tile * TILE + first + slots)[:, None] * WIDTH + channels
        scores = tl.dot(queries, tl.trans(tl.load(k + places))) * scale
        scores = tl.where((first + slots < tl.load(counts + tile))[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(queries.dtype), tl.load(v + places), result * fade[:, None])
        peak = new_peak
    tl.store(out + own, (result / total[:, None]).to(queries.dtype))


def settings(tile: int, width: int) -> dict[str, int]:
    """Two stages keep shared memory within the 99 KiB of consumer cards."""
    queries = min(tile, 128)
    return {
        "TILE": tile,
        "QUERIES": queries,
        "KEYS": KEY_BLOCK,
        "WIDTH": width,
        "num_warps": queries // 16,
        "num_stages": 2,
    }


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, live: Live) -> Tensor:
    (heads, query_tiles, tile, width), out = q.shape, torch.empty_like(q)
    options, scale = settings(tile, width), math.log2(math.e) / math.sqrt(width)
    launch = tile_kernel[query_tiles * tile // options["QUERIES"], heads]
    launch(q, k, v, out, chosen.int(), live.counts, scale, query_tiles, k.shape[1], chosen.shape[2], **options)
    return out
