"""RMS norms for CPUs. They work in one buffer that fits the cache, where torch's makes several float32 copies."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import modulate_
from ..ops.rope import RoPE
from ..runtime.memory import chunks

VALUES_PER_THREAD = 2**18


def _normed(x: Tensor, weight: Tensor, eps: float) -> Iterator[tuple[slice, Tensor]]:
    """Normalise a few tokens at a time, and yield their slice and their float32 result. The next overwrites it."""
    chunk_tokens = max(1, VALUES_PER_THREAD * torch.get_num_threads() // math.prod(x.shape[1:]))
    buffer = x.new_empty(min(chunk_tokens, len(x)), *x.shape[1:], dtype=torch.float32)
    weight = weight.float()
    for tokens in chunks(len(x), chunk_tokens):
        h = buffer[: tokens.stop - tokens.start].copy_(x[tokens])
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
