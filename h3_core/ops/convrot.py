"""ConvRot: the Hadamard rotation that spreads outliers over a group of channels before they are rounded to int8."""

import functools
import math

import torch
from torch import Tensor


@functools.cache
def _hadamard(group: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return ConvRot's matrix. It is symmetric, its own inverse, and not in Sylvester's order."""
    base = 1 - 2 * torch.eye(4).flip(0)
    return (functools.reduce(torch.kron, [base] * round(math.log(group, 4))) / math.sqrt(group)).to(device, dtype)


def rotate(x: Tensor, group: int) -> Tensor:
    """Rotate the last axis in groups of `group` channels. A group of 1 means no rotation."""
    return x if group == 1 else (x.unflatten(-1, (-1, group)) @ _hadamard(group, x.device, x.dtype)).flatten(-2)
