"""The rules by which each tile of queries picks the tiles of keys that it attends to. All work on the tiles' means."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .vsa_tiles import Tiling

NEIGHBOURS = 1  # tiles on each side of a query tile that Sol's rule always keeps
LEAST_VARIANCE = 1e-6 * math.log(2) ** 2  # comfy-kitchen's 1e-6, for scores that are not in base 2


class TileMeans(NamedTuple):
    """The mean over each tile's tokens, [heads, tiles, D] in float32."""

    q: Tensor
    k: Tensor
    v: Tensor
    tokens: Tensor  # [tiles]: how many each mean is over

    def coarse_attention(self) -> Tensor:
        """Attention among the means, which FastH3 adds to the result through a gate. It is [heads, tiles, D]."""
        return (self.q @ self.k.mT).mul_(self.q.shape[-1] ** -0.5).softmax(-1) @ self.v


class Tail(NamedTuple):
    """One key that stands for all the tiles that a query tile skips. Every query of the tile gives it one score."""

    score: Tensor  # [heads, query tiles]; -inf where nothing is skipped
    value: Tensor  # [heads, query tiles, D]
    centre: Tensor  # [heads, 1, D]; the score holds for keys from which this has been subtracted


@dataclass(frozen=True)
class Selection:
    """What each query tile attends to."""

    tiles: Tensor  # [heads, query tiles, most]
    counts: Tensor | None = None  # [heads, query tiles]: only that many of `tiles` count. None means all of them.
    tail: Tail | None = None


@dataclass(frozen=True)
class TrainedRouting:
    """FastH3's rule: a video tile attends to every dense tile, and to its best few tiles of each video."""

    tiling: Tiling
    coarse: bool = True  # whether attention among the tiles' means is wanted too

    @property
    def dense_queries(self) -> range:
        return range(self.tiling.dense)

    @property
    def skips_tiles(self) -> bool:
        return any(region.keep < len(region.tiles) for region in self.tiling.regions)

    @property
    def density(self) -> float:
        """The work as a share of dense attention's. Empty slots count as work."""
        tiles, size = self.tiling.slots.shape
        tokens = len(self.tiling.slot_of_token)
        dense = self.tiling.dense
        dense_pairs = int(self.tiling.counts[:dense].sum()) * tokens
        sparse_pairs = (tiles - dense) * (dense + sum(region.keep for region in self.tiling.regions)) * size**2
        return min(1.0, (dense_pairs + sparse_pairs) / tokens**2)

    def select(self, means: TileMeans, query_tiles: Tensor) -> Selection:
        scores = means.q[:, query_tiles] @ means.k.mT
        chosen = [torch.arange(self.tiling.dense, device=scores.device).expand(*scores.shape[:2], -1)]
        for region in self.tiling.regions:
            best = scores[..., region.tiles.start : region.tiles.stop].topk(region.keep, sorted=False)
            chosen.append(best.indices + region.tiles.start)
        return Selection(torch.cat(chosen, dim=-1))

    def with_neighbours(self) -> "SolRouting":
        """The nearest rule that comfy-kitchen has. It keeps the same tiles, and each query tile's neighbours too."""
        [region] = self.tiling.regions
        keep = region.keep / len(region.tiles)
        return SolRouting(self.tiling, self.tiling.dense, self.dense_queries, keep=keep, tail=False, coarse=self.coarse)


@dataclass(frozen=True)
class SolRouting:
    """The rule of Sol-Attn (arXiv 2607.24027) and of its variants with a fixed share, as comfy-kitchen defines them.

    A query tile attends to the sinks, to itself and its neighbours, and to the tiles that score highly.
    """

    tiling: Tiling
    sinks: int  # the leading tiles, which every query attends to
    dense_queries: range  # tiles that attend to everything
    tau: float = 0.0  # a tile scores highly from this many standard deviations above the mean
    keep: float = 0.0  # unless this is set: then it is the share of the tiles after the sinks that do
    tail: bool = True
    extra_tokens: int = 0  # only comfy-kitchen's kernel has them
    coarse: bool = False  # whether attention among the tiles' means is wanted too
    skips_tiles: ClassVar[bool] = True

    @property
    def kept_tiles(self) -> int:
        """How many tiles `keep` comes to."""
        candidates = len(self.tiling.slots) - self.sinks
        return max(0, min(max(1, round(self.keep * candidates)), candidates - 1))

    @property
    def density(self) -> float:
        """An estimate of the work as a share of dense attention's. Scores are taken to be normally distributed."""
        tiles, size = self.tiling.slots.shape
        share = self.keep or math.erfc(self.tau / math.sqrt(2)) / 2
        forced = self.sinks + 2 * NEIGHBOURS + 1 + self.extra_tokens / size
        per_query_tile = min(tiles, forced + share * (tiles - self.sinks))
        pairs = len(self.dense_queries) * tiles + (tiles - len(self.dense_queries)) * per_query_tile
        return min(1.0, pairs * size**2 / len(self.tiling.slot_of_token) ** 2)

    def select(self, means: TileMeans, query_tiles: Tensor) -> Selection:
        centre = means.k.mean(1, keepdim=True)
        keys = means.k - centre
        queries = means.q[:, query_tiles] * means.q.shape[-1] ** -0.5
        scores = queries @ keys.mT  # [heads, query tiles, tiles]
        exact = self._best_share(scores) if self.keep else self._above_threshold(scores, queries, keys)
        key_tiles = torch.arange(scores.shape[-1], device=scores.device)
        exact |= (key_tiles < self.sinks) | ((key_tiles - query_tiles[:, None]).abs() <= NEIGHBOURS)
        exact_first = exact.byte().argsort(dim=-1, descending=True, stable=True)
        tail = _tail(scores.masked_fill_(exact, -torch.inf), means, centre) if self.tail else None
        return Selection(exact_first, exact.sum(-1), tail)

    def _above_threshold(self, scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """The scores' spread is estimated as if the keys' channels were independent."""
        variance = queries.square() @ keys.square().mean(1, keepdim=True).mT
        return scores > self.tau * (variance + LEAST_VARIANCE).sqrt()

    def _best_share(self, scores: Tensor) -> Tensor:
        if not self.kept_tiles:
            return torch.zeros_like(scores, dtype=torch.bool)
        lowest_kept = scores[..., self.sinks :].topk(self.kept_tiles).values[..., -1:]
        return scores >= lowest_kept


def _tail(skipped_scores: Tensor, means: TileMeans, centre: Tensor) -> Tail:
    """A skipped tile counts as one copy of its mean key and mean value for each of its tokens."""
    log_weights = skipped_scores.add_(means.tokens.float().log())
    return Tail(log_weights.logsumexp(-1), log_weights.softmax(-1).nan_to_num_(0.0) @ means.v, centre)


Routing = TrainedRouting | SolRouting
