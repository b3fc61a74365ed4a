"""Linear layers: plain, with LoRAs beside them, and several fused into one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
        """`out` is a contiguous [rows, outputs] that takes the result."""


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
class LoraUpdate:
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
class LoraLinear:
    """LoRAs are never merged: that would round most of a small one away, and could not be undone."""

    base: Linear
    updates: Sequence[Sequence[LoraUpdate]]  # for each of the parts that the layer interleaves, usually one

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        y = self.base(x, out)
        for part, updates in enumerate(self.updates):
            for update in updates:
                units, unit, _ = update.up.shape
                update.add_to_(y.unflatten(1, (units, len(self.updates), unit))[:, :, part], x)
        return y


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input, in the file's own row order: activations are reordered, never weights."""

    pieces: Sequence[Linear]  # one for each part, or a single interleaved one
    parts: int
    units: int
    unit: int

    def room(self, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """[pieces, rows, outputs], for results that are made a few rows at a time."""
        outputs = self.parts // len(self.pieces) * self.units * self.unit
        return torch.empty(len(self.pieces), rows, outputs, dtype=dtype, device=device)

    def split(self, results: Iterable[Tensor]) -> Sequence[Tensor]:
        """Each piece's [rows, outputs] -> views of the `parts`, [rows, units, unit]."""
        return [part for y in results for part in y.unflatten(1, (self.units, -1, self.unit)).unbind(2)]

    def __call__(self, x: Tensor, room: Tensor | None = None) -> Sequence[Tensor]:
        """[rows, inputs] -> the `parts`."""
        outs = [None] * len(self.pieces) if room is None else list(room)
        return self.split(piece(x, out) for piece, out in zip(self.pieces, outs, strict=True))
