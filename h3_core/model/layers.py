"""Pieces that the transformer and the video decoder share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.linear import Linear
from ..weights.reader import Weights


class RMSNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = weights.tensor("weight", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Rotary:
    """Rotary positions over three axes. Channel i pairs with channel i + n, and channels from 2n on do not turn."""

    def __init__(self, positions: Tensor, frequencies: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """`positions` [rows, 3] and `frequencies` [n / 3], on the host."""
        angles = (positions.float()[:, :, None] * frequencies).flatten(1)[:, None]  # [rows, 1, n]
        self.cos, self.sin = angles.cos().to(device, dtype), angles.sin().to(device, dtype)

    def rotate_(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """[rows, heads, D], in place."""
        cos, sin, n = self.cos[rows], self.sin[rows], self.cos.shape[-1]
        first, second = x[..., :n], x[..., n : 2 * n]
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(first_sin)
        return x


def swiglu(x: Tensor, gate: Linear, value: Linear, down: Linear) -> Tensor:
    return down(F.silu(gate(x), inplace=True).mul_(value(x)))
