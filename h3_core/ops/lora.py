"""Adapters beside a linear layer: what all kinds share, and the two simplest.

They are never merged into the weight: that would round most of a small one away, and could not be undone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.memory import chunks
from .linear import ONE_PART, Linear, OutputParts

# An update whose temporaries are as wide as its layer works on this many tokens at a time. The memory plan has no line
# for them, so they must fit in its reserve.
UPDATE_TOKENS = 2048

Place = Callable[[Tensor], Tensor]  # brings a matrix to the device
# The input width that an adapter was trained on -> the layer that leads there from this model's, if that is another.
Widen = Callable[[int], Linear | None]


class LoraUpdate(Protocol):
    """What one adapter does to one part of a layer's result."""

    def apply_(self, y: Tensor, x: Tensor) -> None:
        """Update `y` [tokens, units, unit], which may be a strided view, for the layer's input `x`."""


class MatrixUpdate(LoraUpdate, Protocol):
    """An update that equals adding a matrix to the layer's weight."""

    def dense(self) -> Tensor:
        """Return that matrix in float32, as [units, unit, inputs]."""


@dataclass(frozen=True)
class LowRankUpdate:
    """A LoRA proper: `scale · up · down`."""

    up: Tensor  # [units, unit, rank]
    down: Tensor  # [rank, inputs]
    scale: float

    def apply_(self, y: Tensor, x: Tensor) -> None:
        self.add_up_(y, F.linear(x, self.down.to(x.dtype)))

    def add_up_(self, y: Tensor, low_rank: Tensor) -> None:
        """Do the second half of `apply_`, from the low-rank activations [tokens, rank]."""
        _accumulate_(y, low_rank, self.up, self.scale)

    def dense(self) -> Tensor:
        return self.scale * self.up.float() @ self.down.float()


@dataclass(frozen=True)
class FullUpdate:
    """A difference as large as the weight itself."""

    difference: Tensor  # [units, unit, inputs]
    scale: float

    def apply_(self, y: Tensor, x: Tensor) -> None:
        _accumulate_(y, x, self.difference, self.scale)

    def dense(self) -> Tensor:
        return self.scale * self.difference.float()


@dataclass(frozen=True)
class WidenedUpdate:
    """An update that was trained on a wider input than the layer has, as an AdaLN LoRA is beside a pruned layer."""

    update: LoraUpdate
    widen: Linear

    def apply_(self, y: Tensor, x: Tensor) -> None:
        self.update.apply_(y, self.widen(x))


def _accumulate_(y: Tensor, x: Tensor, matrix: Tensor, scale: float) -> None:
    """Add `scale · x · matrixᵀ` to `y`. Both have their outputs as [units, unit]."""
    matrix = matrix.flatten(0, 1).to(x.dtype)
    if y[:1].is_contiguous():  # a token's values lie together, so the matmul can accumulate in place
        y.view(len(y), len(matrix)).addmm_(x, matrix.T, alpha=scale)
        return
    for tokens in chunks(len(y)):
        y[tokens].add_(F.linear(x[tokens], matrix).unflatten(1, y.shape[1:]), alpha=scale)


@dataclass(frozen=True)
class LoraLinear:
    """A layer with adapters beside it."""

    base: Linear
    updates: Sequence[tuple[int, LoraUpdate]]  # each with the part of the output that it changes
    parts: OutputParts = ONE_PART

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        y = self.base(x, out)
        if (joint := self.joint_low_rank()) is not None:
            joint.add_up_(y, joint.project_down(x))
            return y
        parts = self.parts.split(y)
        for part, update in self.updates:
            update.apply_(parts[part], x)
        return y

    def joint_low_rank(self) -> JointLowRank | None:
        """Return the updates as one, or None unless each is a plain low-rank one on the layer's own input."""
        plain = [(part, update) for part, update in self.updates if isinstance(update, LowRankUpdate)]
        return JointLowRank(plain, self.parts) if len(plain) == len(self.updates) else None


@dataclass(frozen=True)
class JointLowRank:
    """Several low-rank updates of one layer, whose `down` matrices act as one so that the input is read only once."""

    updates: Sequence[tuple[int, LowRankUpdate]]
    parts: OutputParts

    @property
    def ranks(self) -> list[int]:
        return [len(update.down) for _, update in self.updates]

    def project_down(self, x: Tensor) -> Tensor:
        """Return all updates' low-rank activations, side by side."""
        downs = [update.down.to(x.dtype) for _, update in self.updates]
        return F.linear(x, downs[0] if len(downs) == 1 else torch.cat(downs))

    def add_up_(self, y: Tensor, low_rank: Tensor) -> None:
        parts = self.parts.split(y)
        for (part, update), activations in zip(self.updates, low_rank.split(self.ranks, dim=1), strict=True):
            update.add_up_(parts[part], activations)
