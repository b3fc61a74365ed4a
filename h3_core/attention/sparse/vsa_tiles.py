"""How video sparse attention cuts the packed sequence into tiles. All of it is fixed for a run, and on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..pattern import Grid, Segment

TILE_SHAPES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}  # tokens in a tile: frames, down, across


@dataclass(frozen=True)
class Sparsity:
    tile: int
    sparsity: float  # the share of the clip's tiles that a query skips
    ref_keep_rate: float | None = None  # the share of a reference video's that it keeps; None leaves those dense


@dataclass(frozen=True)
class Region:
    tiles: range
    keep: int


class Tiling:
    """Dense tiles come first, then each region's. A tile's live tokens fill its first slots."""

    def __init__(self, segments: Sequence[Segment], settings: Sparsity) -> None:
        dense, videos, start = list[Tensor](), list[tuple[Tensor, float]](), 0
        for index, segment in enumerate(segments):
            count = segment if isinstance(segment, int) else math.prod(segment)
            tokens, start, own = torch.arange(start, start + count), start + count, index == len(segments) - 1
            if isinstance(segment, int) or not (own or settings.ref_keep_rate):
                dense.append(F.pad(tokens, (0, -count % settings.tile), value=-1).view(-1, settings.tile))
            else:
                sparsity = settings.sparsity if own or not settings.sparsity else 1 - (settings.ref_keep_rate or 1)
                videos.append((_cut(tokens.view(segment), TILE_SHAPES[settings.tile]), sparsity))
        self.slots = torch.cat(dense + [tiles for tiles, _ in videos])  # [tiles, slots]: a token, or -1
        self.dense = first = sum(map(len, dense))
        self.regions = []
        for tiles, sparsity in videos:  # in float64, as in training: float32 would keep one tile more
            keep = min(max(math.ceil((1 - sparsity) * len(tiles)), 1), len(tiles))
            self.regions.append(Region(range(first, first + len(tiles)), keep))
            first += len(tiles)
        live = self.slots >= 0
        self.counts = live.sum(1)
        self.slot_of_token = live.flatten().nonzero()[:, 0][self.slots[live].argsort()]

    @cached_property
    def density(self) -> float:
        """The work of its attention, empty slots included, as a share of dense attention's."""
        (tiles, size), tokens = self.slots.shape, len(self.slot_of_token)
        keys = self.dense + sum(region.keep for region in self.regions)
        return min(
            1.0, (int(self.counts[: self.dense].sum()) * tokens + (tiles - self.dense) * keys * size**2) / tokens**2
        )


class Live:
    """How many of each tile's slots hold a token, on the device. The query tiles are the last of all tiles."""

    def __init__(self, counts: Tensor, query_tiles: int, device: torch.device) -> None:
        self.counts, own = counts.int().to(device), counts[len(counts) - query_tiles :]
        self.queries = {count: (own == count).nonzero()[:, 0].to(device) for count in own.unique().tolist()}


def _cut(tokens: Tensor, shape: Grid) -> Tensor:
    """Short tiles fall at the far edges."""
    padding = [
        amount for side, step in zip(tokens.shape[::-1], shape[::-1], strict=True) for amount in (0, -side % step)
    ]
    t, h, w = shape
    tiles = rearrange(F.pad(tokens, padding, value=-1), "(a t) (b h) (c w) -> (a b c) (t h w)", t=t, h=h, w=w)
    return tiles.gather(1, (tiles < 0).byte().argsort(dim=1, stable=True))
