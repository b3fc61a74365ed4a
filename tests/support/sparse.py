"""Video sparse attention as its rules state it, row by row and with a full mask, in float64."""

import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SHAPES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}


def tiles_of(segments, tile, sparsity, keep_rate=None):
    """The rows of each tile, and for each region its tiles and how many of them are kept."""
    dense, videos, start = [], [], 0
    for index, segment in enumerate(segments):
        count, last = segment if isinstance(segment, int) else math.prod(segment), index == len(segments) - 1
        if isinstance(segment, int) or not (last or keep_rate):
            dense += [list(range(start + first, start + min(first + tile, count))) for first in range(0, count, tile)]
        else:
            boxes = {}
            for row, place in enumerate(itertools.product(*map(range, segment)), start):
                boxes.setdefault(tuple(at // side for at, side in zip(place, SHAPES[tile], strict=True)), []).append(
                    row
                )
            videos.append((list(boxes.values()), sparsity if last or sparsity == 0 else 1 - keep_rate))
        start += count
    tiles, regions = list(dense), []
    for own, share in videos:
        regions.append((range(len(tiles), len(tiles) + len(own)), max(1, math.ceil((1 - share) * len(own)))))
        tiles += own
    return tiles, regions


def attention(q, k, v, gate, tiles, regions, neighbours=None):
    """[rows, heads, D] each. With `neighbours`, a tile also sees those that far from it."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    tile_of = torch.empty(q.shape[1], dtype=torch.long)
    for number, rows in enumerate(tiles):
        tile_of[rows] = number
    q_mean, k_mean, v_mean = (torch.stack([x[:, rows].mean(1) for rows in tiles], 1) for x in (q, k, v))
    scores, dense = q_mean @ k_mean.mT / math.sqrt(q.shape[-1]), regions[0][0].start
    allowed = torch.zeros_like(scores, dtype=torch.bool)
    allowed[:, :dense], allowed[:, :, :dense] = True, True
    for own, keep in regions:
        among = scores[:, :, own.start : own.stop]
        allowed[:, :, own.start : own.stop] |= among >= among.sort(descending=True).values[..., keep - 1, None]
    if neighbours is not None:
        allowed |= torch.ones_like(allowed).triu(-neighbours).tril(neighbours)
    logits = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~allowed[:, tile_of][:, :, tile_of], -math.inf)
    fine, coarse = logits.softmax(-1) @ v, (scores.softmax(-1) @ v_mean)[:, tile_of]
    return (fine.transpose(0, 1) + gate * coarse.transpose(0, 1)).float()


class Largest(TorchDispatchMode):
    """Notes how many values the largest tensor had that any operator made."""

    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.values = max([self.values, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result
