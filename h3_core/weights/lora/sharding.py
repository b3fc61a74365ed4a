"""Cuts a run's LoRAs to the shard of each layer that a worker holds. The matrices stay views of their files."""

import re
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from ...ops.lora import LoraUpdate
from .adapter import Adapter
from .changes import Change, ChangeReader, FullChange, Projection


class Patches:
    """All the LoRAs of a run, looked up by the internal name of the tensor or layer that they change."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = adapters
        self._reader = ChangeReader()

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
                for stored in change.tensors:
                    self._reader.mapper.forget(stored)

    def _changes(self, name: str) -> Iterator[Change]:
        return (change for adapter in self._adapters for change in adapter.changes.get(name, ()))

    def applied(self, name: str, vector: Tensor) -> Tensor:
        """Return `vector`, a norm's weight or a bias, with the LoRAs' differences added."""
        for change in self._changes(name):
            assert isinstance(change, FullChange)  # a low-rank change fits only a matrix
            vector = vector.float().add(self._reader.view(change.difference).float(), alpha=change.scale)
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
                heads = self._reader.view(up).float().view(head_count, -1)
                mixed = (mix @ heads).unflatten(1, (outputs, -1))
                if down is None:  # whole heads replace the layer
                    return layer.lerp(mixed, strength)
                return layer + strength * mixed @ self._reader.view(down).float()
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
            yield change.shard(self._reader, Projection(part, parts, unit), units, columns)
        for change in self._changes(f"{layer}.{part}.weight"):
            yield change.shard(self._reader, Projection(0, 1, unit), units, columns)
