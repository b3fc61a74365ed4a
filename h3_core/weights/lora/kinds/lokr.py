"""LoKr: an adapter that adds the Kronecker product of a small matrix, w1, and a larger one, w2.

Either may be stored as two low-rank factors. The product is never formed: with one token's input laid out as a matrix
X, the output is `w1 · X · w2ᵀ`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.lora import UPDATE_TOKENS, MatrixUpdate, Place
from ....runtime.memory import chunks
from ...key_maps import FusedOrder
from ...safetensors_file import Stored
from ..changes import AdapterKind, Change, ChangeReader, Cut, MisfitError, product_shape, rows_in

Factors = tuple[Stored, ...]  # a matrix, or two whose product it is


@dataclass(frozen=True, kw_only=True)
class LoKrChange(AdapterKind):
    roles = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")

    w1: Factors
    w2: Factors

    @classmethod
    def of(cls, tensors: Mapping[str, Stored], order: FusedOrder) -> Change:
        def factors(name: str) -> Factors:
            return (tensors[name],) if name in tensors else (tensors[f"{name}_a"], tensors[f"{name}_b"])

        return cls(w1=factors("lokr_w1"), w2=factors("lokr_w2"), order=order)

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return *self.w1, *self.w2

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(small * large for small, large in zip(_shape(self.w1), _shape(self.w2), strict=True))

    @property
    def rank(self) -> int | None:
        """That of w2's factors, or else of w1's. Where neither is factored, LyCORIS and ComfyUI ignore alpha."""
        return next((factors[1].shape[0] for factors in (self.w2, self.w1) if len(factors) == 2), None)

    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        outputs, inputs = self.shape
        height, width = _shape(self.w2)  # of the block of the product that each value of w1 scales
        rows = rows_in(torch.arange(outputs), self.order, cut.projection)[cut.units.start : cut.units.stop]
        first_row, last_row = int(rows[0, 0]), int(rows[-1, -1])
        first_column, stop_column, _ = cut.columns.indices(inputs)

        # Only the blocks that the shard touches are computed.
        w1 = functools.reduce(torch.matmul, (reader.view(factor).float() for factor in self.w1))
        w1 = w1[first_row // height : last_row // height + 1, first_column // width : math.ceil(stop_column / width)]
        return LoKrUpdate(
            w1=place(w1),
            w2=tuple(place(reader.view(factor)) for factor in self.w2),
            scale=self.scale,
            margins=(first_column % width, -stop_column % width),
            rows=slice(first_row % height, first_row % height + last_row - first_row + 1),
            unit=cut.projection.unit,
            unit_stride=rows.stride(0) if len(rows) > 1 else cut.projection.unit,
        )


def _shape(factors: Factors) -> tuple[int, ...]:
    if len(factors) == 2:
        return product_shape(*factors)
    if len(factors[0].shape) != 2:
        raise MisfitError(f"It has a LoKr factor of {list(factors[0].shape)}, which is made for a convolution")
    return factors[0].shape


@dataclass(frozen=True)
class LoKrUpdate:
    """A shard of `scale · kron(w1, w2)`."""

    w1: Tensor
    w2: tuple[Tensor, ...]  # it is their product
    scale: float
    margins: tuple[int, int]  # the product's inputs before and after those of the shard
    rows: slice  # the product's outputs from the shard's first to its last
    unit: int
    unit_stride: int  # larger than `unit` where the rows of other projections lie between the shard's

    def apply_(self, y: Tensor, x: Tensor) -> None:
        w1 = self.w1.to(x.dtype)
        w2 = [factor.to(x.dtype) for factor in self.w2]
        for tokens in chunks(len(x), UPDATE_TOKENS):
            inputs = F.pad(x[tokens], self.margins) if any(self.margins) else x[tokens]
            blocks = w1 @ inputs.unflatten(1, (w1.shape[1], -1))
            for factor in reversed(w2):
                blocks = F.linear(blocks, factor)
            y[tokens].add_(self._own_rows(blocks.flatten(1)), alpha=self.scale)

    def dense(self) -> Tensor:
        w2 = functools.reduce(torch.matmul, (factor.float() for factor in self.w2))
        rows = self._own_rows(torch.arange(len(self.w1) * len(w2), device=w2.device)[None])[0]
        product = (self.w1.float()[rows // len(w2), :, None] * w2[rows % len(w2), None, :]).flatten(2)
        return self.scale * product[:, :, self.margins[0] : product.shape[2] - self.margins[1]]

    def _own_rows(self, outputs: Tensor) -> Tensor:
        """Pick [tokens, units, unit] from all the product's outputs."""
        return outputs[:, self.rows].unfold(1, self.unit, self.unit_stride)
