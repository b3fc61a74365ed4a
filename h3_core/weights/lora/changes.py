"""What an adapter file adds to one tensor, one class for each kind, and the shard of that which a rank holds."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...ops.lora import FullUpdate, LoraUpdate, LowRankUpdate
from ..key_maps import FusedOrder
from ..safetensors_file import Mapper, Stored


class Projection(NamedTuple):
    """One of the projections that a layer fuses, such as q of q, k and v. A plain layer is its own only one."""

    part: int
    parts: int
    unit: int  # its rows come in groups of this many, such as an attention head's


class ChangeReader:
    """Gives the matrices of changes as views of their files."""

    def __init__(self) -> None:
        self.mapper = Mapper()
        self.nonzero_columns = functools.cache(functools.partial(_nonzero_columns, self.mapper))

    def view(self, stored: Stored) -> Tensor:
        return _view(self.mapper, stored)

    def rows_of(self, stored: Stored, order: FusedOrder, projection: Projection) -> Tensor:
        return _rows_of(self.mapper, stored, order, projection)


@dataclass(frozen=True, kw_only=True)
class Change(ABC):
    scale: float
    order: FusedOrder  # of the output rows, if the layer is fused

    @property
    @abstractmethod
    def tensors(self) -> tuple[Stored, ...]:
        """Those that it has in the file."""

    @abstractmethod
    def shard(self, reader: ChangeReader, projection: Projection, units: range, columns: slice) -> LoraUpdate:
        """Return its update to these groups of rows of a projection, and to these input columns."""


@dataclass(frozen=True, kw_only=True)
class LowRankChange(Change):
    """`scale · up · down`."""

    up: Stored
    down: Stored

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return self.up, self.down

    def shard(self, reader: ChangeReader, projection: Projection, units: range, columns: slice) -> LoraUpdate:
        up = reader.rows_of(self.up, self.order, projection)[units.start : units.stop]
        used = reader.nonzero_columns(self.up, self.order, projection) if projection.parts > 1 else slice(None)
        return LowRankUpdate(up[:, :, used], reader.view(self.down)[used, columns], self.scale)


@dataclass(frozen=True, kw_only=True)
class FullChange(Change):
    """`scale · difference`, for a matrix, a norm's weight or a bias."""

    difference: Stored

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.difference,)

    def shard(self, reader: ChangeReader, projection: Projection, units: range, columns: slice) -> LoraUpdate:
        rows = reader.rows_of(self.difference, self.order, projection)
        return FullUpdate(rows[units.start : units.stop, :, columns], self.scale)


def _view(mapper: Mapper, stored: Stored) -> Tensor:
    values = mapper.view(stored)
    return values.float() if stored.dtype.itemsize == 1 else values  # few devices can hold float8


def _rows_of(mapper: Mapper, stored: Stored, order: FusedOrder, projection: Projection) -> Tensor:
    """Return the rows of a matrix that belong to one projection of a fused layer, as [units, unit, columns]."""
    matrix = _view(mapper, stored)
    part, parts, unit = projection
    if order is FusedOrder.INTERLEAVED:
        return matrix.unflatten(0, (-1, parts, unit))[:, part]
    position = parts - 1 - part if order is FusedOrder.REVERSED else part
    return matrix.unflatten(0, (parts, -1, unit))[position]


def _nonzero_columns(mapper: Mapper, up: Stored, order: FusedOrder, projection: Projection) -> slice:
    """Return the span of the columns of `up` that one projection uses.

    Converters fuse the LoRAs of q, k and v into a block-diagonal matrix, so two thirds of each one's columns are zero
    and need not be multiplied.
    """
    is_used = _rows_of(mapper, up, order, projection).any(1).any(0)
    used = is_used.nonzero().flatten().tolist() or [0]
    mapper.forget(up)  # every block is scanned before it is known which of them stay in memory
    return slice(used[0], used[-1] + 1)
