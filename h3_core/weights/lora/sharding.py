"""Cuts a run's LoRAs to the shard of each layer that a worker holds. The matrices stay views of their files."""

import re
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from ...ops.linear import DenseLinear, Linear
from ...ops.lora import LoraLinear, LoraUpdate, WidenedUpdate
from .adapter import Adapter
from .changes import Change, ChangeReader, Cut, FullChange, Projection
from .dora import DoraChange, Rescaler
from .layer_shard import LayerShard, Patch


class Patches:
    """All the LoRAs of a run, looked up by the internal name of the tensor or layer that they change."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = adapters
        self._reader = ChangeReader()
        self._rescaler = Rescaler(self._reader)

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

    def beside(self, base: Linear, shard: LayerShard) -> Linear:
        """Return `base`, which is that shard of a linear layer, with the LoRAs' updates beside it."""
        by_adapter = [list(self._patches(number, shard)) for number in range(len(self._adapters))]
        in_order = [patch for patches in by_adapter for patch in patches]
        updates: list[tuple[int, LoraUpdate]] = []

        def so_far() -> Linear:
            return LoraLinear(base, updates, shard.parts) if updates else base

        for adapter, patches in zip(self._adapters, by_adapter, strict=True):
            if rescaled := self._rescaler.with_inputs_rescaled(so_far(), shard, patches, in_order):
                base, updates = rescaled, []
            for patch in patches:
                cut = Cut(patch.projection, shard.units, shard.columns)
                update: LoraUpdate = patch.change.shard(self._reader, cut, shard.place)
                if isinstance(patch.change, DoraChange):
                    update = self._rescaler.rescaled(update, shard, patch, in_order)
                elif widen := _widening(adapter, patch.change, shard):
                    update = WidenedUpdate(update, widen)
                updates.append((patch.part, update))
        return so_far()

    def _patches(self, number: int, shard: LayerShard) -> Iterator[Patch]:
        """Yield one LoRA's changes to each part of a layer. It changes a fused one as a whole, or names each part."""
        count, unit = shard.parts.count, shard.parts.unit
        for part in range(count):
            for target, projection in (
                (f"{shard.name}.weight", Projection(part, count, unit)),
                (f"{shard.name}.{part}.weight", Projection(0, 1, unit)),
            ):
                for index, change in enumerate(self._adapters[number].changes.get(target, ())):
                    yield Patch((number, target, index), change, part, projection)


def _widening(adapter: Adapter, change: Change, shard: LayerShard) -> Linear | None:
    """Return the layer that gives an unpruned AdaLN's input, if the change was trained on one and this is pruned."""
    if shard.widen is None:
        return None
    inputs = change.shape[1]
    basis = adapter.address.time_basis
    if basis is not None and inputs == basis.shape[1]:
        return DenseLinear(shard.place(basis[:-1]).T, shard.place(basis[-1]))
    return shard.widen(inputs)
