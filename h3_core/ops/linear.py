"""Linear layers: plain, and several fused into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

# Registered replacements for torch's matmul, by device type and precision. They take the arguments of `matmul`.
MATMUL_KERNELS: dict[tuple[str, torch.dtype], Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]] = {}


class Linear(Protocol):
    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Project [tokens, inputs]. `out` takes the result; it may be some columns of a wider tensor."""


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the precision of `x`."""
    if kernel := MATMUL_KERNELS.get((x.device.type, x.dtype)):
        return kernel(x, weight, bias, out)
    weight = weight.to(x.dtype)
    if out is None:
        return F.linear(x, weight, bias)
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


@dataclass(frozen=True)
class DenseLinear:
    weight: Tensor  # may still have the file's precision, where that saves memory
    bias: Tensor | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return matmul(x, self.weight, self.bias, out)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.weight[rows]


@dataclass(frozen=True)
class SideBySide:
    """Layers of one width that take the same input, with their outputs joined.

    It stands in for one matrix where joining their weights would take a copy, or their formats cannot be joined.
    """

    layers: Sequence[Linear]
    width: int

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), len(self.layers) * self.width) if out is None else out
        for layer, columns in zip(self.layers, out.split(self.width, dim=1), strict=True):
            layer(x, columns)
        return out


@dataclass(frozen=True)
class OutputParts:
    """How a layer's outputs divide into equal parts, such as q, k and v, each made of units, such as heads."""

    count: int
    unit: int
    interleaved: bool = False  # all parts of the first unit come first, rather than all units of the first part

    def split(self, y: Tensor) -> Sequence[Tensor]:
        """Return views of `y` [tokens, outputs], one [tokens, units, unit] for each part."""
        if self.interleaved:
            return y.unflatten(1, (-1, self.count, self.unit)).unbind(2)
        return y.unflatten(1, (self.count, -1, self.unit)).unbind(1)


ONE_PART = OutputParts(1, 1)


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input as one layer. The result keeps the file's order, so no weight is reordered."""

    layer: Linear
    parts: OutputParts
    outputs: int

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Project [tokens, inputs] to one [tokens, units, unit] for each part."""
        return self.parts.split(self.layer(x))
