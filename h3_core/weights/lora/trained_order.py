"""Reads the order of a LoRA's fused q, k and v rows from its trained values, since a trainer may record none.

Training moves q, k and v by different amounts. So with the rows grouped in the right order, the sizes of the changes
differ far more between q, k and v than between the heads of each. Random or untrained matrices show no such order.
"""

from collections import Counter
from functools import lru_cache

import torch
from einops import rearrange, reduce
from torch import Tensor

from ..key_maps import FusedOrder
from ..safetensors_file import Mapper, Stored

# The F ratio at which a layer shows an order. Chance gives 1. Heads that differ give the wrong order up to 3.
CLEAR_RATIO = 5.0
FEWEST_LAYERS = 3
RANKS_READ = 32
_GROUPS = {FusedOrder.STACKED: "(part head)", FusedOrder.INTERLEAVED: "(head part)"}


@lru_cache(maxsize=32)
def trained_order(ups: tuple[Stored, ...], heads: int, stamp: object) -> FusedOrder | None:
    """Return the order that most of the fused layers' `up` matrices show, if there is one.

    `stamp` is their file's, so that the cache notices a change.
    """
    mapper, votes = Mapper(), Counter[FusedOrder | None]()
    for up in ups:
        votes[_order_of(mapper.view(up), heads)] += 1
        mapper.forget(up)
    for order, layers in votes.items():
        if layers > len(ups) / 2 and layers >= FEWEST_LAYERS:
            return order
    return None


def _order_of(up: Tensor, heads: int) -> FusedOrder | None:
    squares = up[:, :RANKS_READ].to(torch.float32).square()
    sizes = reduce(squares, "(group channel) rank -> group rank", "mean", group=3 * heads).clamp_min(1e-30).log()
    clear = [
        order
        for order, groups in _GROUPS.items()
        if _f_ratio(rearrange(sizes, f"{groups} rank -> part head rank", part=3)) >= CLEAR_RATIO
    ]
    return clear[0] if len(clear) == 1 else None


def _f_ratio(sizes: Tensor) -> float:
    """Return the variance between q, k and v over that between the heads of each, as in an analysis of variance."""
    between = sizes.shape[1] * sizes.mean(1).var(0).mean()
    return float(between / (sizes.var(1).mean() + 1e-6))  # so that rounding errors in equal sizes show nothing
