"""Cuts a run's LoRAs to the shard of each layer that a worker holds. The matrices stay views of their files."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from ...ops.linear import LoraUpdate
from ..key_maps import FusedOrder
from ..safetensors_file import Mapper, Stored
from .adapter import Adapter, Change


class Patches:
    """All the LoRAs of a run, looked up by the internal name of the tensor or layer that they change."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = adapters
        self._mapper = Mapper()
        self._nonzero_columns = functools.cache(functools.partial(_nonzero_columns, self._mapper))

    def identity(self, pattern: str) -> Hashable:
        """Return a cache key that changes whenever the LoRAs on the tensors whose names match `pattern` do."""
        return tuple(
            (adapter.address, adapter.stamp)
            for adapter in self._adapters
            if any(re.search(pattern, name) for name in adapter.changes)
        )

    def forget(self, prefix: str) -> None:
        """Drop from this process's memory the mapped pages of the changes to tensors under `prefix`."""
        for adapter in self._adapters:
            for change in adapter.changes_in(re.escape(prefix)):
                self._mapper.forget(change.up)
                if change.down:
                    self._mapper.forget(change.down)

    def _changes(self, name: str) -> Iterator[Change]:
        return (change for adapter in self._adapters for change in adapter.changes.get(name, ()))

    def applied(self, name: str, vector: Tensor) -> Tensor:
        """Return `vector`, a norm's weight or a bias, with the LoRAs' differences added."""
        for change in self._changes(name):
            vector = vector.float().add(_view(self._mapper, change.up).float(), alpha=change.scale)
        return vector

    def with_heads(self, name: str, layer: Tensor, mix: Tensor) -> Tensor:
        """Apply the PDD heads that a LoRA carries, if one does, to an output layer's weight or bias.

        `layer` and the result are [steps, outputs, inputs], with 1 input for a bias. `mix` is [steps, PDD heads], and
        gives each head's weight in each step.
        """
        head_count = mix.shape[1]
        outputs = layer.shape[1]
        for adapter in self._adapters:
            if adapter.pdd_heads:
                up, down = adapter.pdd_heads.tensors[name]
                strength = adapter.address.strength
                heads = self._mapper.view(up).float().view(head_count, -1)
                mixed = (mix @ heads).unflatten(1, (outputs, -1))
                if down is None:  # whole heads replace the layer
                    return layer.lerp(mixed, strength)
                return layer + strength * mixed @ self._mapper.view(down).float()
        return layer

    def updates(
        self, layer: str, part: int, parts: int, unit: int, units: range, columns: slice
    ) -> Iterator[LoraUpdate]:
        """Yield each LoRA's update to one shard of a linear layer.

        The layer fuses `parts` projections, such as q, k and v, and the shard lies in number `part`. A projection's
        rows come in groups of `unit`, such as an attention head's. The shard has the groups `units` and the input
        `columns`. A plain layer has one part, and groups of one row.
        """
        # A LoRA either changes the fused layer as a whole, or names each projection separately.
        for change in self._changes(f"{layer}.weight"):
            yield self._shard(change, part, parts, unit, units, columns)
        for change in self._changes(f"{layer}.{part}.weight"):
            yield self._shard(change, 0, 1, unit, units, columns)

    def _shard(self, change: Change, part: int, parts: int, unit: int, units: range, columns: slice) -> LoraUpdate:
        up = _rows_of_part(self._mapper, change, part, parts, unit)[units.start : units.stop]
        if change.down is None:
            return LoraUpdate(up[:, :, columns], None, change.scale)
        used = self._nonzero_columns(change, part, parts, unit) if parts > 1 else slice(None)
        return LoraUpdate(up[:, :, used], _view(self._mapper, change.down)[used, columns], change.scale)


def _view(mapper: Mapper, stored: Stored) -> Tensor:
    values = mapper.view(stored)
    return values.float() if stored.dtype.itemsize == 1 else values  # few devices can hold float8


def _rows_of_part(mapper: Mapper, change: Change, part: int, parts: int, unit: int) -> Tensor:
    """Return the rows of `up` that belong to one projection of a fused layer, as [units, unit, LoRA rank]."""
    up = _view(mapper, change.up)
    if change.order is FusedOrder.INTERLEAVED:
        return up.unflatten(0, (-1, parts, unit))[:, part]
    position = parts - 1 - part if change.order is FusedOrder.REVERSED else part
    return up.unflatten(0, (parts, -1, unit))[position]


def _nonzero_columns(mapper: Mapper, change: Change, part: int, parts: int, unit: int) -> slice:
    """Return the span of the columns of `up` that one projection uses.

    Converters fuse the LoRAs of q, k and v into a block-diagonal matrix, so two thirds of each one's columns are zero
    and need not be multiplied.
    """
    is_used = _rows_of_part(mapper, change, part, parts, unit).any(1).any(0)
    used = is_used.nonzero().flatten().tolist() or [0]
    mapper.forget(change.up)  # every block is scanned before it is known which of them stay in memory
    return slice(used[0], used[-1] + 1)
