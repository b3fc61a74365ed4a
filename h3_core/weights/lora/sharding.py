"""A run's LoRAs, cut to the slice of each layer that a rank holds. Everything here is a view of their files."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from ...ops.linear import LoraUpdate
from ..key_maps import FusedOrder
from ..safetensors_file import Mapper, Stored
from .adapter import Adapter, Change


class Patches:
    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters, self._mapper = adapters, Mapper()
        self._used_ranks = functools.cache(functools.partial(_used_ranks, self._mapper))

    def identity(self, pattern: str) -> Hashable:
        """Stays equal for as long as the tensors whose names match are patched alike."""
        return tuple(
            (adapter.address, adapter.stamp)
            for adapter in self._adapters
            if any(re.search(pattern, name) for name in adapter.changes)
        )

    def forget(self, prefix: str) -> None:
        for adapter in self._adapters:
            for change in (
                change for name, own in adapter.changes.items() if name.startswith(prefix) for change in own
            ):
                self._mapper.forget(change.up)
                self._mapper.forget(change.down or change.up)

    def _changes(self, name: str) -> Iterator[Change]:
        return (change for adapter in self._adapters for change in adapter.changes.get(name, ()))

    def applied(self, name: str, vector: Tensor) -> Tensor:
        """A norm's weight or a bias, with its differences added."""
        for change in self._changes(name):
            vector = vector.float().add(_view(self._mapper, change.up).float(), alpha=change.scale)
        return vector

    def with_heads(self, name: str, layer: Tensor, mix: Tensor) -> Tensor:
        """An output layer for each step, [steps, outputs, inputs or 1], with the heads that a LoRA carries for it."""
        for adapter in self._adapters:
            if adapter.heads:
                (up, down), strength = adapter.heads.tensors[name], adapter.address.strength
                mixed = (mix @ self._mapper.view(up).float().view(mix.shape[1], -1)).unflatten(1, (layer.shape[1], -1))
                if down is None:
                    return layer.lerp(mixed, strength)
                return layer + strength * mixed @ self._mapper.view(down).float()
        return layer

    def updates(
        self, layer: str, part: int, parts: int, unit: int, units: range, columns: slice
    ) -> Iterator[LoraUpdate]:
        """Of one part of a layer whose parts are each made of units of rows, such as heads."""
        for name, count in ((f"{layer}.weight", parts), (f"{layer}.{part}.weight", 1)):
            for change in self._changes(name):
                place = part % count, count, unit
                up = _part_of(self._mapper, change, *place)[units.start : units.stop]
                if change.down is None:
                    yield LoraUpdate(up[:, :, columns], None, change.scale)
                    continue
                ranks = self._used_ranks(change, *place) if count > 1 else slice(None)
                yield LoraUpdate(up[:, :, ranks], _view(self._mapper, change.down)[ranks, columns], change.scale)


def _view(mapper: Mapper, stored: Stored) -> Tensor:
    values = mapper.view(stored)
    return values.float() if stored.dtype.itemsize == 1 else values  # few devices can hold float8


def _part_of(mapper: Mapper, change: Change, part: int, parts: int, unit: int) -> Tensor:
    """[units, unit, rank]."""
    up = _view(mapper, change.up)
    if change.order is FusedOrder.INTERLEAVED:
        return up.unflatten(0, (-1, parts, unit))[:, part]
    return up.unflatten(0, (parts, -1, unit))[parts - 1 - part if change.order is FusedOrder.REVERSED else part]


def _used_ranks(mapper: Mapper, change: Change, part: int, parts: int, unit: int) -> slice:
    """Converters fuse the LoRAs of q, k and v along a diagonal, so two thirds of what a part would multiply is zero."""
    used = _part_of(mapper, change, part, parts, unit).any(1).any(0).nonzero().flatten().tolist() or [0]
    mapper.forget(change.up)  # every block is looked at before any is known to stay
    return slice(used[0], used[-1] + 1)
