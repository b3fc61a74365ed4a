"""On a CPU, torch's RMS norm makes several float32 copies of its input. These work in one, which fits the cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.adaln_index import Bands
from ..ops.reference import modulate_
from ..ops.rope import Rotary
from ..runtime.memory import chunks

VALUES_A_THREAD = 2**18


def _normed(x: Tensor, weight: Tensor, eps: float) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, in float32. Each result takes the place of the one before."""
    most = max(1, VALUES_A_THREAD * torch.get_num_threads() // math.prod(x.shape[1:]))
    room, weight = x.new_empty(min(most, len(x)), *x.shape[1:], dtype=torch.float32), weight.float()
    for rows in chunks(len(x), most):
        h = room[: rows.stop - rows.start].copy_(x[rows])
        mean_square = torch.linalg.vector_norm(h, dim=-1, keepdim=True).square_().div_(h.shape[-1])
        yield rows, h.mul_(mean_square.add_(eps).rsqrt_()).mul_(weight)


def modulated(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, bands: Bands) -> Tensor:
    result = torch.empty_like(x)
    for rows, h in _normed(x, weight, eps):
        result[rows] = h
    return modulate_(result, modulation, bands)


def norm_rotate_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    for x, weight in ((q, q_weight), (k, k_weight)):
        for rows, h in _normed(x, weight, eps):
            x[rows] = Rotary(rotary.turns[rows].float()).rotate_(h)
