"""Linear layers: plain, with LoRAs beside them, and several fused into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks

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
class LoraUpdate:
    """A LoRA's `scale · up · down` for one part of a layer. Without `down`, `up` is the whole difference."""

    up: Tensor  # [units, unit, rank]: a view of the file in any row order
    down: Tensor | None  # [rank, inputs]
    scale: float
    widen: Linear | None = None  # from the layer's input to the one that the LoRA was trained on

    def project_down(self, x: Tensor) -> Tensor:
        """Return what `up` multiplies: the low-rank activations, [tokens, rank]."""
        x = x if self.widen is None else self.widen(x)
        return x if self.down is None else F.linear(x, self.down.to(x.dtype))

    def add_up_(self, y: Tensor, low_rank: Tensor) -> None:
        """Add the update to `y` [tokens, units, unit], which may be one part of a larger result."""
        up = self.up.flatten(0, 1).to(low_rank.dtype)
        if y[:1].is_contiguous():  # a token's values lie together, so the matmul can accumulate in place
            y.view(len(y), len(up)).addmm_(low_rank, up.T, alpha=self.scale)
            return
        for tokens in chunks(len(y)):
            y[tokens].add_(F.linear(low_rank[tokens], up).unflatten(1, y.shape[1:]), alpha=self.scale)


@dataclass(frozen=True)
class LoraLinear:
    """A layer with LoRAs beside it. Merging them would round most of a small one away, and could not be undone."""

    base: Linear
    updates: Sequence[tuple[int, LoraUpdate]]  # each with the part of the output that it changes
    parts: OutputParts = ONE_PART

    @property
    def downs(self) -> list[Tensor] | None:
        """The `down` matrix of each update, or None unless all of them take the layer's input through one."""
        downs = [update.down for _, update in self.updates if update.down is not None and update.widen is None]
        return downs if len(downs) == len(self.updates) else None

    def project_down(self, x: Tensor) -> Sequence[Tensor]:
        """Return each update's low-rank activations. One matmul serves them all, so that `x` is read once."""
        downs = self.downs
        if downs is None or len(downs) == 1:
            return [update.project_down(x) for _, update in self.updates]
        return F.linear(x, torch.cat([down.to(x.dtype) for down in downs])).split(list(map(len, downs)), dim=1)

    def add_up_(self, y: Tensor, low_ranks: Sequence[Tensor]) -> Tensor:
        parts = self.parts.split(y)
        for (part, update), low_rank in zip(self.updates, low_ranks, strict=True):
            update.add_up_(parts[part], low_rank)
        return y

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.add_up_(self.base(x, out), self.project_down(x))


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input as one layer. The result keeps the file's order, so no weight is reordered."""

    layer: Linear
    parts: OutputParts
    outputs: int

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Project [tokens, inputs] to one [tokens, units, unit] for each part."""
        return self.parts.split(self.layer(x))
