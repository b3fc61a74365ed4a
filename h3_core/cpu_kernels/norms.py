"""On a CPU, torch's RMS norm makes several float32 copies of its input. These work in one, which fits the cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import modulate_
from ..ops.rope import RoPE
from ..runtime.memory import chunks

VALUES_A_THREAD = 2**18


def _normed(x: Tensor, weight: Tensor, eps: float) -> Iterator[tuple[slice, Tensor]]:
    """A few tokens at a time, in float32. Each result takes the place of the one before."""
    most = max(1, VALUES_A_THREAD * torch.get_num_threads() // math.prod(x.shape[1:]))
    room, weight = x.new_empty(min(most, len(x)), *x.shape[1:], dtype=torch.float32), weight.float()
    for tokens in chunks(len(x), most):
        h = room[: tokens.stop - tokens.start].copy_(x[tokens])
        mean_square = torch.linalg.vector_norm(h, dim=-1, keepdim=True).square_().div_(h.shape[-1])
        yield tokens, h.mul_(mean_square.add_(eps).rsqrt_()).mul_(weight)


def rms_modulate(x: Tensor, weight: Tensor, eps: float, modulation: Tensor, adaln_index: AdaLNIndex) -> Tensor:
    result = torch.empty_like(x)
    for tokens, h in _normed(x, weight, eps):
        result[tokens] = h
    return modulate_(result, modulation, adaln_index)


def rms_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rope: RoPE) -> None:
    for x, weight in ((q, q_weight), (k, k_weight)):
        for tokens, h in _normed(x, weight, eps):
            x[tokens] = RoPE(rope.freqs_cis[tokens].float()).rotate_(h)
