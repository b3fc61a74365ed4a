"""Linear layers: plain, with LoRAs beside them, and several fused into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ..memory import chunks

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Dense:
    weight: Tensor  # may still have the file's precision, where that saves memory
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.weight[rows]


@dataclass(frozen=True)
class Update:
    """`scale · up · down`, to be added to a layer's weight. Without `down`, `up` is the whole difference."""

    up: Tensor  # [units, unit, rank]: a view of the file in any row order
    down: Tensor | None  # [rank, inputs]
    scale: float
    widen: Linear | None = None  # from the layer's input to the one that the LoRA was trained on

    def add_to_(self, y: Tensor, x: Tensor) -> None:
        """`y` is [rows, units, unit], and may be one part of an interleaved result."""
        x = x if self.widen is None else self.widen(x)
        x = x if self.down is None else F.linear(x, self.down.to(x.dtype))
        up = self.up.flatten(0, 1).to(x.dtype)
        if y.is_contiguous():
            y.view(len(y), len(up)).addmm_(x, up.T, alpha=self.scale)
            return
        for rows in chunks(len(y)):
            y[rows].add_(F.linear(x[rows], up).unflatten(1, y.shape[1:]), alpha=self.scale)


@dataclass(frozen=True)
class Patched:
    """LoRAs are never merged: that would round most of a small one away, and could not be undone."""

    base: Linear
    updates: Sequence[Sequence[Update]]  # for each of the parts that the layer interleaves, usually one

    def __call__(self, x: Tensor) -> Tensor:
        y = self.base(x)
        for part, updates in enumerate(self.updates):
            for update in updates:
                units, unit, _ = update.up.shape
                update.add_to_(y.unflatten(1, (units, len(self.updates), unit))[:, :, part], x)
        return y


@dataclass(frozen=True)
class Fused:
    """Several projections of one input, in the file's own row order: activations are reordered, never weights."""

    pieces: Sequence[Linear]  # one for each part, or a single interleaved one
    parts: int
    unit: int

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """[..., inputs] -> `parts` of [..., units, unit]."""
        if len(self.pieces) == 1:
            return self.pieces[0](x).unflatten(-1, (-1, self.parts, self.unit)).unbind(-2)
        return [piece(x).unflatten(-1, (-1, self.unit)) for piece in self.pieces]
