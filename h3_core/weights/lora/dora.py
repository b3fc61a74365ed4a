"""DoRA: any other kind of adapter, with a trained magnitude for each of the weight's rows or each of its columns.

With the weight W, the inner adapter's matrix Δ and the strength s, the layer's weight becomes

    W + s · (gain ⊙ (W + Δ) − W),    where gain = magnitude / norm.

A gain for each row scales the layer's output, and one for each column its input, so nothing has to be merged. As in
ComfyUI, W includes the adapters that come earlier in the list.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import H3Error
from ...ops.linear import Linear, OutputParts
from ...ops.lora import UPDATE_TOKENS, LoraUpdate, MatrixUpdate, Place
from ...runtime.memory import chunks
from ..safetensors_file import Stored
from .changes import Change, ChangeReader, Cut, MisfitError, rows_in
from .layer_shard import LayerShard, Patch, StoredLayer

SLAB_VALUES = 2**23  # of the weight, in float32 at a time, while its norms are taken
EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True, kw_only=True)
class DoraChange(Change):
    """Its `scale` is the strength, and that of `inner` is alpha / rank."""

    inner: Change
    magnitude: Stored
    by_rows: bool
    # Whether the norms are those of W + Δ, as in the paper and in PEFT. ComfyUI takes a row's from W alone.
    norms_include_inner: bool

    @staticmethod
    def around(inner: Change, magnitude: Stored, strength: float, is_pefts: bool) -> DoraChange:
        outputs, inputs = inner.shape
        by_rows = magnitude.shape in ((outputs,), (outputs, 1))
        if not by_rows and magnitude.shape not in ((inputs,), (1, inputs)):
            raise MisfitError(
                f"Its DoRA magnitudes are {list(magnitude.shape)}, for a layer of {[outputs, inputs]}: export it again"
            )
        return DoraChange(
            inner=inner,
            magnitude=magnitude,
            by_rows=by_rows,
            norms_include_inner=is_pefts or not by_rows,
            order=inner.order,
            scale=strength,
        )

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return *self.inner.tensors, self.magnitude

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def rank(self) -> int | None:
        return self.inner.rank

    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        """Return Δ alone. `Rescaler` adds the gains."""
        return self.inner.shard(reader, cut, place)


# The gains are close to 1, and 16 bits would round most of their effect away. So these classes hold a `growth`, which
# is the factor on the earlier weight, less 1.


@dataclass(frozen=True)
class RowDoraUpdate:
    """A DoRA with a gain for each output. It rescales all that `y` holds so far, apart from the bias."""

    inner: LoraUpdate
    inner_gain: Tensor  # [units, unit]
    growth: Tensor
    bias: Tensor | None

    def apply_(self, y: Tensor, x: Tensor) -> None:
        inner_gain, growth = self.inner_gain.to(y.dtype), self.growth.to(y.dtype)
        for tokens in chunks(len(x), UPDATE_TOKENS):
            change = y.new_zeros(y[tokens].shape)
            self.inner.apply_(change, x[tokens])
            product = y[tokens] if self.bias is None else y[tokens] - self.bias
            y[tokens].add_(change.mul_(inner_gain).addcmul_(product, growth))


@dataclass(frozen=True)
class ColumnDoraUpdate:
    """The inner adapter of a DoRA with a gain for each input."""

    inner: LoraUpdate
    inner_gain: Tensor  # [inputs]

    def apply_(self, y: Tensor, x: Tensor) -> None:
        inner_gain = self.inner_gain.to(x.dtype)
        for tokens in chunks(len(x), UPDATE_TOKENS):
            self.inner.apply_(y[tokens], x[tokens] * inner_gain)


@dataclass(frozen=True)
class RescaledInputs:
    """A layer whose columns a DoRA rescales. Where q, k and v have gains of their own, it runs once for each."""

    layer: Linear
    parts: OutputParts
    outputs: int
    growths: Sequence[Tensor | None]  # [inputs], for each part

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), self.outputs) if out is None else out
        first = self.growths[0]
        for tokens in chunks(len(x), UPDATE_TOKENS):
            self.layer(_grown(x[tokens], first), out[tokens])
            for part, growth in enumerate(self.growths):
                if growth is not first:
                    own = self.parts.split(self.layer(_grown(x[tokens], growth)))[part]
                    self.parts.split(out[tokens])[part].copy_(own)
        return out


def _grown(x: Tensor, growth: Tensor | None) -> Tensor:
    return x if growth is None else x.addcmul(x, growth.to(x.dtype))


class Rescaler:
    """Finds the gains of a run's DoRAs, and builds the layers that apply them.

    A gain takes a pass over the whole stored layer, whichever shard a rank holds. So each is kept, on the host. In the
    methods, `in_order` lists all the layer's patches in the order in which they apply.
    """

    def __init__(self, reader: ChangeReader) -> None:
        self._reader = reader
        self._gains: dict[Hashable, Tensor] = {}

    def with_inputs_rescaled(
        self, layer: Linear, shard: LayerShard, patches: Sequence[Patch], in_order: Sequence[Patch]
    ) -> Linear | None:
        """Return `layer` with the column gains of one adapter's patches, or None if they have none."""
        by_source: dict[Hashable, Tensor] = {}
        growths: list[Tensor | None] = [None] * shard.parts.count
        for patch in patches:
            if isinstance(patch.change, DoraChange) and not patch.change.by_rows:
                if patch.source not in by_source:
                    gain = self._gain(shard, patch, in_order)[shard.columns]
                    by_source[patch.source] = shard.place(patch.change.scale * (gain - 1))
                growths[patch.part] = by_source[patch.source]
        outputs = shard.parts.count * len(shard.units) * shard.parts.unit
        return RescaledInputs(layer, shard.parts, outputs, growths) if by_source else None

    def rescaled(self, inner: LoraUpdate, shard: LayerShard, patch: Patch, in_order: Sequence[Patch]) -> LoraUpdate:
        """Return a DoRA's update, given that of its inner adapter."""
        change, gain = _dora(patch), self._gain(shard, patch, in_order)
        if not change.by_rows:
            return ColumnDoraUpdate(inner, shard.place(change.scale * gain[shard.columns]))
        gain = gain[shard.units.start : shard.units.stop, :, 0]
        load_bias = _stored(shard).bias
        bias = load_bias().view(gain.shape) if load_bias else None
        return RowDoraUpdate(inner, shard.place(change.scale * gain), shard.place(change.scale * (gain - 1)), bias)

    def _gain(self, shard: LayerShard, patch: Patch, in_order: Sequence[Patch]) -> Tensor:
        """Return the gains of a whole part, [units, unit, 1], or those of the columns, [inputs]."""
        change = _dora(patch)
        key = patch.source, patch.part if change.by_rows else None
        if key in self._gains:
            return self._gains[key]
        magnitude = self._reader.view(change.magnitude).float().flatten()
        if change.by_rows:
            magnitude = rows_in(magnitude[:, None], change.order, patch.projection)
        if _stored(shard).is_meta:
            return magnitude
        if change.by_rows:
            norms = torch.cat([slab.norm(dim=2, keepdim=True) for slab in self._slabs(shard, patch, in_order)])
        else:  # a column runs through all the parts that the change covers
            covered = [other for other in in_order if other.source == patch.source]
            slabs = (slab for other in covered for slab in self._slabs(shard, other, in_order))
            norms = torch.stack([slab.square().sum((0, 1)) for slab in slabs]).sum(0).sqrt()
        self._gains[key] = magnitude / (norms.cpu() + EPSILON)
        return self._gains[key]

    def _slabs(self, shard: LayerShard, patch: Patch, in_order: Sequence[Patch]) -> Iterator[Tensor]:
        """Yield the matrix whose norms a DoRA divides by, a few units of one part at a time."""
        change = _dora(patch)
        outputs, inputs = change.shape
        _, parts, unit = patch.projection
        earlier = [other for other in in_order[: in_order.index(patch)] if other.part == patch.part]
        for span in chunks(outputs // (parts * unit), max(1, SLAB_VALUES // (unit * inputs))):
            units = range(span.start, span.stop)
            weight = _stored(shard).rows(patch.part, units)
            for other in earlier:
                weight = self._merged(weight, shard, other, units, in_order)
            yield weight + self._matrix(shard, patch, units) if change.norms_include_inner else weight

    def _merged(
        self, weight: Tensor, shard: LayerShard, patch: Patch, units: range, in_order: Sequence[Patch]
    ) -> Tensor:
        """Return some units of a weight as they would be with a patch merged into them."""
        if patch.change.shape[1] != weight.shape[2]:
            raise H3Error(
                f"A DoRA on {shard.name} follows a LoRA that was made for an unpruned transformer. Put the DoRA first."
            )
        changed = weight + self._matrix(shard, patch, units)
        if not isinstance(patch.change, DoraChange):
            return changed
        gain = self._gain(shard, patch, in_order).to(weight.device)
        return weight.lerp(
            changed * (gain[units.start : units.stop] if patch.change.by_rows else gain), patch.change.scale
        )

    def _matrix(self, shard: LayerShard, patch: Patch, units: range) -> Tensor:
        return patch.change.shard(self._reader, Cut(patch.projection, units), shard.place).dense()


def _dora(patch: Patch) -> DoraChange:
    assert isinstance(patch.change, DoraChange)
    return patch.change


def _stored(shard: LayerShard) -> StoredLayer:
    if shard.stored is None:
        raise H3Error(f"A DoRA cannot rescale {shard.name}, which has PDD's output heads. Use only one of the two.")
    return shard.stored
