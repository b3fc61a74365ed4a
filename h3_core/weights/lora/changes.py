"""What an adapter file adds to one tensor, and the shard of that which a rank holds. It has the two simplest kinds."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...ops.lora import FullUpdate, LowRankUpdate, MatrixUpdate, Place
from ..key_maps import FusedOrder
from ..safetensors_file import Mapper, Stored
from .roles import Role


class MisfitError(Exception):
    """A layer's tensors cannot be applied. The message gives the cause and the remedy."""


class Projection(NamedTuple):
    """One of the projections that a layer fuses, such as q of q, k and v. A plain layer is its own only one."""

    part: int
    parts: int
    unit: int  # its rows come in groups of this many, such as an attention head's


class Cut(NamedTuple):
    """A shard of a layer: some groups of rows of one projection, and some input columns."""

    projection: Projection
    units: range
    columns: slice = slice(None)


class ChangeReader:
    """Gives the matrices of changes as views of their files."""

    def __init__(self) -> None:
        self.mapper = Mapper()
        self.nonzero_columns = functools.cache(functools.partial(_nonzero_columns, self.mapper))

    def view(self, stored: Stored) -> Tensor:
        return _view(self.mapper, stored)

    def rows_of(self, stored: Stored, order: FusedOrder, cut: Cut) -> Tensor:
        """Return a shard's rows of a matrix that has one for each of the layer's outputs, as [units, unit, columns]."""
        return rows_in(self.view(stored), order, cut.projection)[cut.units.start : cut.units.stop]


@dataclass(frozen=True, kw_only=True)
class Change(ABC):
    """A matrix or vector that is added to one of the transformer's."""

    order: FusedOrder  # of the output rows, if the layer is fused
    scale: float = 1.0

    @property
    @abstractmethod
    def tensors(self) -> tuple[Stored, ...]:
        """Those that it has in the file."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of what it adds. Raises MisfitError if its tensors do not fit each other."""

    @property
    def rank(self) -> int | None:
        """What alpha is divided by, or None if alpha does not scale this change."""
        return None

    @abstractmethod
    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        """Return its update to one shard of the layer. `place` brings a matrix to the device."""


class AdapterKind(Change):
    """A way in which adapter files store a change."""

    roles: ClassVar[tuple[str, ...]]  # the ends of the names of its tensors, which tell the kinds apart

    @classmethod
    @abstractmethod
    def of(cls, tensors: Mapping[str, Stored], order: FusedOrder) -> Change:
        """Make one from a layer's tensors, by role. Raises KeyError if one is missing."""


def product_shape(left: Stored, right: Stored) -> tuple[int, int]:
    """Return the shape of the product of two matrices, or raise MisfitError if they have none."""
    if not (len(left.shape) == len(right.shape) == 2 and left.shape[1] == right.shape[0]):
        raise MisfitError(f"Its halves are {list(left.shape)} and {list(right.shape)}: export it again")
    return left.shape[0], right.shape[1]


@dataclass(frozen=True, kw_only=True)
class LowRankChange(AdapterKind):
    """A LoRA proper: `scale · up · down`."""

    roles = (Role.UP, Role.DOWN)

    up: Stored
    down: Stored

    @classmethod
    def of(cls, tensors: Mapping[str, Stored], order: FusedOrder) -> Change:
        return cls(up=tensors[Role.UP], down=tensors[Role.DOWN], order=order)

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return self.up, self.down

    @property
    def shape(self) -> tuple[int, ...]:
        return product_shape(self.up, self.down)

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        used = reader.nonzero_columns(self.up, self.order, cut.projection) if cut.projection.parts > 1 else slice(None)
        up = reader.rows_of(self.up, self.order, cut)[:, :, used]
        return LowRankUpdate(place(up), place(reader.view(self.down)[used, cut.columns]), self.scale)


@dataclass(frozen=True, kw_only=True)
class FullChange(AdapterKind):
    """`scale · difference`, for a matrix, a norm's weight or a bias."""

    roles = (Role.DIFF,)

    difference: Stored

    @classmethod
    def of(cls, tensors: Mapping[str, Stored], order: FusedOrder) -> Change:
        [difference] = tensors.values()
        return cls(difference=difference, order=order)

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.difference,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.difference.shape

    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        return FullUpdate(place(reader.rows_of(self.difference, self.order, cut)[:, :, cut.columns]), self.scale)


def _view(mapper: Mapper, stored: Stored) -> Tensor:
    values = mapper.view(stored)
    return values.float() if stored.dtype.itemsize == 1 else values  # few devices can hold float8


def rows_in(matrix: Tensor, order: FusedOrder, projection: Projection) -> Tensor:
    """Return the rows of a matrix that belong to one projection of a fused layer, as [units, unit, columns]."""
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
    is_used = rows_in(_view(mapper, up), order, projection).any(1).any(0)
    used = is_used.nonzero().flatten().tolist() or [0]
    mapper.forget(up)  # every block is scanned before it is known which of them stay in memory
    return slice(used[0], used[-1] + 1)
