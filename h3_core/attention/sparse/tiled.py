"""Sparse attention on copies of q, k and v that are arranged in tiles, a few heads at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.memory import SPARSE_HEADS, chunks
from ..kernel import Attend
from .routing import Routing, Selection, TileMeans
from .vsa_tiles import Tiling


class TileSizes:
    """How many tokens each tile holds."""

    def __init__(self, counts: Tensor, query_tiles: Tensor, device: torch.device) -> None:
        self.keys = counts.int().to(device)
        sizes = counts[query_tiles]
        self.queries_by_size = {size: _where(sizes == size).to(device) for size in sizes.unique().tolist()}


# (q [heads, query tiles, slots, D], k and v [heads, tiles, slots, D], selection, sizes) -> the result, shaped like q.
# All are contiguous. The result is undefined in the slots that hold no token.
AttendTiles = Callable[[Tensor, Tensor, Tensor, Selection, TileSizes], Tensor]

# (q, k, v [tokens, heads, D]) -> (the result, shaped alike, and if wanted the coarse result [tiles, heads, D])
SparseAttend = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]]


class Tiler:
    """Copies tokens into a tiling's order, on one device."""

    def __init__(self, tiling: Tiling, device: torch.device) -> None:
        self._shape = tiling.slots.shape
        self._token_of_slot = tiling.slots.clamp(min=0).flatten().to(device)
        self._empty_slots = _where(tiling.slots.flatten() < 0).to(device)
        self.counts = tiling.counts.int().to(device)

    def tiled(self, x: Tensor) -> Tensor:
        """[tokens, heads, D] -> [heads, tiles, slots, D], with zeros in the slots that hold no token."""
        slots = x.transpose(0, 1).index_select(1, self._token_of_slot)
        return slots.index_fill_(1, self._empty_slots, 0).unflatten(1, self._shape)

    def means(self, q: Tensor, k: Tensor, v: Tensor) -> TileMeans:
        """Average each tile of three results of `tiled`."""
        q, k, v = (x.sum(2, dtype=torch.float32) / self.counts[:, None] for x in (q, k, v))
        return TileMeans(q, k, v, self.counts)


class TiledAttention:
    """Routes in PyTorch. The chosen tiles go to `attend_tiles`, and queries that see everything go to `attend`."""

    def __init__(self, attend_tiles: AttendTiles, routing: Routing, attend: Attend, device: torch.device) -> None:
        self._attend_tiles = attend_tiles
        self._routing = routing
        self._attend = attend
        self._tiler = Tiler(routing.tiling, device)

        slots = routing.tiling.slots
        is_sparse = torch.full((len(slots),), routing.skips_tiles)
        is_sparse[routing.dense_queries.start : routing.dense_queries.stop] = False
        dense_slots = slots[~is_sparse].flatten()
        sparse_slots = slots[is_sparse].flatten()
        self._dense_tokens = dense_slots[dense_slots >= 0].to(device)
        self._sparse_tokens = sparse_slots[sparse_slots >= 0].to(device)
        self._filled_slots = _where(sparse_slots >= 0).to(device)
        self._query_tiles = _where(is_sparse).to(device)
        self._sizes = TileSizes(routing.tiling.counts, _where(is_sparse), device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        out = self._attend_dense_queries(q, k, v)
        coarse = q.new_empty(len(self._tiler.counts), *q.shape[1:]) if self._routing.coarse else None
        for heads in chunks(q.shape[1], SPARSE_HEADS):
            means = self._attend_sparse_queries(q[:, heads], k[:, heads], v[:, heads], out[:, heads])
            if coarse is not None:
                coarse[:, heads] = means.coarse_attention().transpose(0, 1)
        return out, coarse

    def _attend_dense_queries(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Make the result, with only the dense queries' rows filled in."""
        if not len(self._sparse_tokens):
            return self._attend(q, k, v, False)[0]
        out = q.new_empty(q.shape)
        if len(self._dense_tokens):
            out[self._dense_tokens] = self._attend(q[self._dense_tokens], k, v, False)[0]
        return out

    def _attend_sparse_queries(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> TileMeans:
        """Fill in the other rows of `out`, and return the tiles' means."""
        q, k, v = (self._tiler.tiled(x) for x in (q, k, v))
        means = self._tiler.means(q, k, v)
        if len(self._sparse_tokens):
            selection = self._routing.select(means, self._query_tiles)
            if selection.tail is not None:
                k.sub_(selection.tail.centre[:, :, None])
            q = q.index_select(1, self._query_tiles)
            result = self._attend_tiles(q, k, v, selection, self._sizes)
            out[self._sparse_tokens] = result.flatten(1, 2).transpose(0, 1)[self._filled_slots]
        return means


def _where(condition: Tensor) -> Tensor:
    return condition.nonzero()[:, 0]
