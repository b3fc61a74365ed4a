"""How sparse attention cuts the packed sequence into tiles. All of it is fixed for a run, and on the host."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..pattern import Grid, Segment, token_count

TILE_SHAPES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}  # tokens in a tile: frames, down, across
EMPTY = -1  # in a slot that holds no token


@dataclass(frozen=True)
class Sparsity:
    tile: int
    sparsity: float  # the share of the clip's tiles that a query skips
    ref_keep_rate: float | None = None  # the share of a reference video's that it keeps; None leaves those dense


@dataclass(frozen=True)
class Region:
    """The tiles of one video, and how many of them a query keeps."""

    tiles: range
    keep: int


class Tiling:
    """The tiles of a sequence. A sparse video is cut into cubes, and any other segment into runs of tokens.

    The dense tiles come first, and then each region's. A tile's tokens fill its first slots.
    """

    def __init__(self, segments: Sequence[Segment], settings: Sparsity) -> None:
        dense_tiles = list[Tensor]()
        videos = list[tuple[Tensor, float]]()  # the tiles and the sparsity of each
        lengths = [token_count([segment]) for segment in segments]
        for index, tokens in enumerate(torch.arange(sum(lengths)).split(lengths)):
            segment = segments[index]
            sparsity = settings.sparsity if index == len(segments) - 1 else _reference_sparsity(settings)
            if isinstance(segment, int) or sparsity is None:
                padded = F.pad(tokens, (0, -len(tokens) % settings.tile), value=EMPTY)
                dense_tiles.append(padded.view(-1, settings.tile))
            else:
                videos.append((_cubes(tokens.view(segment), TILE_SHAPES[settings.tile]), sparsity))

        self.slots = torch.cat(dense_tiles + [tiles for tiles, _ in videos])  # [tiles, slots]: a token, or EMPTY
        self.dense = sum(map(len, dense_tiles))  # how many tiles are dense
        self.regions = list[Region]()
        first = self.dense
        for tiles, sparsity in videos:
            keep = math.ceil((1 - sparsity) * len(tiles))  # in float64, as in training: float32 would keep one more
            self.regions.append(Region(range(first, first + len(tiles)), min(max(keep, 1), len(tiles))))
            first += len(tiles)

        is_filled = self.slots != EMPTY
        self.counts = is_filled.sum(1)  # the tokens in each tile
        self.slot_of_token = is_filled.flatten().nonzero()[:, 0][self.slots[is_filled].argsort()]
        self.tile_of_token = self.slot_of_token // settings.tile


tiling_of = functools.lru_cache(4)(Tiling)  # the planner asks for one for every rank of every layout


def _reference_sparsity(settings: Sparsity) -> float | None:
    """Return None where reference videos are not even cut into cubes."""
    if not settings.ref_keep_rate:
        return None
    return 1 - settings.ref_keep_rate if settings.sparsity else 0.0


def _cubes(tokens: Tensor, shape: Grid) -> Tensor:
    """Cut a video's tokens into [tiles, slots]. The cubes at the far edges are not full."""
    t, h, w = shape
    frames, height, width = tokens.shape
    padded = F.pad(tokens, (0, -width % w, 0, -height % h, 0, -frames % t), value=EMPTY)
    tiles = rearrange(padded, "(a t) (b h) (c w) -> (a b c) (t h w)", t=t, h=h, w=w)
    return tiles.gather(1, (tiles == EMPTY).byte().argsort(dim=1, stable=True))
