"""Video sparse attention (VSA), as FastH3 was trained with it.

Tile means score every pair of tiles. A video tile then attends to the dense tiles and to its best few of each region,
while text, audio and pictures attend to everything. The scores also give a coarse result, which the block gates in.
"""

import functools
import importlib
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.devices import Device, Vendor
from ...runtime.kernel_probe import Failure, probe, require_close
from ...runtime.memory import SPARSE_HEADS
from ..kernel import GPUS, Attend
from ..pattern import Pattern, Position, Segment
from .vsa_tiles import Live, Sparsity, Tiling

log = logging.getLogger("h3_pool")

GATHERED_ON_DEVICE = 2**26  # key values at once


# (q [heads, query tiles, slots, D], k and v [heads, tiles, slots, D], the tiles that each query tile attends to
# [heads, query tiles, chosen], the live slots) -> the result in q's live slots. All are contiguous.
# The tiles before the query tiles are dense, and lead every choice.
AttendTiles = Callable[[Tensor, Tensor, Tensor, Tensor, Live], Tensor]
TILE_KERNELS: dict[Vendor, tuple[str, AttendTiles]] = {}  # registered ones, which need no trial, with their labels


def gathering(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, live: Live) -> Tensor:
    """For any device: copy out the chosen tiles of a few query tiles at a time, and attend to just those."""
    (heads, tiles, size, width), out = k.shape, torch.zeros_like(q)
    empty = torch.arange(size, device=q.device) >= live.counts[:, None]
    bias = q.new_zeros(tiles, size).masked_fill_(empty, -torch.inf)
    step = max(2, GATHERED_ON_DEVICE // (chosen.shape[2] * size * width))
    rooms = k.new_empty(2, min(step, q.shape[1]) * chosen.shape[2], size, width)
    for head, (count, alike) in itertools.product(range(heads), live.queries.items()):
        for own in alike.split(step):
            wanted = chosen[head, own].flatten()
            keys, values = (
                torch.index_select(x[head], 0, wanted, out=room[: len(wanted)]).view(len(own), 1, -1, width)
                for x, room in zip((k, v), rooms, strict=True)
            )
            queries, mask = q[head, :, None, :count][own], bias[wanted].view(len(own), 1, 1, -1)
            out[head, :, None, :count][own] = F.scaled_dot_product_attention(queries, keys, values, mask)
    return out


class SparseAttention:
    def __init__(self, tiling: Tiling, attend: Attend, attend_tiles: AttendTiles, device: torch.device) -> None:
        self._tiling, self._attend, self._attend_tiles = tiling, attend, attend_tiles
        slots, size = tiling.slots, tiling.slots.shape[1]
        self._tokens = slots.clamp(min=0).flatten().to(device)
        self._live = Live(tiling.counts, len(slots) - tiling.dense, device)
        self.tile_of_token: Tensor | None = (tiling.slot_of_token // size).to(device)
        self._padding = (slots < 0).flatten().nonzero()[:, 0].to(device)
        self._sparse = any(region.keep < len(region.tiles) for region in tiling.regions)
        in_video = tiling.slot_of_token >= tiling.dense * size
        self._dense_tokens, self._video_tokens = (own.nonzero()[:, 0].to(device) for own in (~in_video, in_video))
        self._video_slots = (tiling.slot_of_token[in_video] - tiling.dense * size).to(device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, position: Position | None = None) -> tuple[Tensor, Tensor]:
        """Three of [tokens, heads, D] -> the fine result, shaped alike, and the coarse one, [tiles, heads, D]."""
        coarse = q.new_empty(len(self._live.counts), *q.shape[1:])
        out = q.new_empty(q.shape) if self._sparse else self._attend(q, k, v, False)[0]
        if self._sparse and len(self._dense_tokens):
            out[self._dense_tokens] = self._attend(q[self._dense_tokens], k, v, False)[0]
        for first in range(0, q.shape[1], SPARSE_HEADS):
            heads = slice(first, first + SPARSE_HEADS)
            coarse[:, heads] = self._some_heads(*(x[:, heads] for x in (q, k, v, out))).transpose(0, 1)
        return out, coarse

    def _some_heads(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        """Fills in the video tokens of `out`, and returns the coarse result."""
        q, k, v = (self._tiled(x) for x in (q, k, v))
        q_mean, k_mean, v_mean = (x.sum(2, dtype=torch.float32) / self._live.counts[:, None] for x in (q, k, v))
        scores, dense = (q_mean @ k_mean.mT).mul_(q.shape[-1] ** -0.5), self._tiling.dense
        if self._sparse:
            q = q[:, dense:].contiguous()
            fine = self._attend_tiles(q, k, v, self._choose(scores[:, dense:]), self._live)
            out[self._video_tokens] = fine.flatten(1, 2).transpose(0, 1)[self._video_slots]
        return scores.softmax(-1) @ v_mean

    def _tiled(self, x: Tensor) -> Tensor:
        """[heads, tiles, slots, D], with zeros in the slots that no token has."""
        tiled = x.transpose(0, 1).index_select(1, self._tokens).index_fill_(1, self._padding, 0)
        return tiled.unflatten(1, self._tiling.slots.shape)

    def _choose(self, scores: Tensor) -> Tensor:
        chosen = [torch.arange(self._tiling.dense, device=scores.device).expand(*scores.shape[:2], -1)]
        for region in self._tiling.regions:
            first, stop = region.tiles.start, region.tiles.stop
            chosen.append(scores[..., first:stop].topk(region.keep, sorted=False).indices + first)
        return torch.cat(chosen, dim=-1)


@dataclass(frozen=True)
class VSA(Sparsity, Pattern):
    """The pattern that FastH3 was trained with."""

    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> str:
        return f"VSA ({choose(device, dtype, head_dim, self.tile)[0]})"

    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> SparseAttention:
        _, attend_tiles = choose(device, dtype, head_dim, self.tile)
        return SparseAttention(Tiling(segments, self), dense, attend_tiles, device.torch)

    def density(self, segments: Sequence[Segment]) -> float:
        return _tiling(tuple(segments), self).density

    def workspace_bytes(self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int) -> int:
        slots = _tiling(tuple(segments), self).slots
        heads = min(heads, SPARSE_HEADS)
        tiled = 5 * heads * slots.numel() * head_dim  # q, k and v in tiles, a copy of q, and the result
        scores = 2 * heads * len(slots) ** 2  # in float32, before and after the softmax
        gathered = min(4 * GATHERED_ON_DEVICE, 2 * heads * len(slots) * slots.numel() * head_dim)
        return (tiled + gathered) * value_bytes + 4 * scores

    def report(self) -> dict[str, Any]:
        return {"vsa": asdict(self)}


_tiling = functools.lru_cache(4)(Tiling)  # the planner asks for every rank of every layout


@functools.cache
def choose(device: Device, dtype: torch.dtype, head_dim: int, tile: int) -> tuple[str, AttendTiles]:
    """On a GPU, Triton where it compiles and agrees with the portable path."""
    if device.vendor in TILE_KERNELS:
        return TILE_KERNELS[device.vendor]
    if device.vendor in GPUS and dtype.itemsize == 2:

        def load() -> AttendTiles:
            kernel = importlib.import_module(".vsa_triton", __package__).attend_tiles
            _trial(kernel, device.torch, dtype, head_dim, tile)
            return kernel

        result = probe("Triton's sparse attention", device, load)
        if not isinstance(result, Failure):
            return "Triton", result
        # Triton may be absent, as on Windows, lack a C compiler, or not fit the card.
        log.warning("Sparse attention on %s takes its slower portable path. Triton: %s", device.name, result.reason)
    return "portable", gathering


def _trial(kernel: AttendTiles, device: torch.device, dtype: torch.dtype, head_dim: int, tile: int) -> None:
    tiling, generator = Tiling([70, (5, 9, 11)], Sparsity(tile, 0.5)), torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, *tiling.slots.shape, head_dim, generator=generator).to(dtype)
    chosen = torch.rand(2, len(tiling.slots), len(tiling.slots), generator=generator).topk(3).indices
    on_host, on_device = (Live(tiling.counts, len(tiling.slots), own) for own in (torch.device("cpu"), device))
    expected = gathering(q.float(), k.float(), v.float(), chosen, on_host)[:, tiling.slots >= 0]
    out = kernel(q.to(device), k.to(device), v.to(device), chosen.to(device), on_device).cpu()[:, tiling.slots >= 0]
    require_close(out, expected, 0.02)
