"""What a network is built from: named weights, each layer taking only its own slice.

A network's constructor asks for every tensor by name and shape. Run against a file it loads; run against `Inventory`
it lists what a file must hold. So the architecture is stated once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ops.linear import ONE_PART, DenseLinear, FusedLinear, Linear, OutputParts, SideBySide
from ..ops.lora import LoraLinear, Widen
from ..runtime.devices import QuantKernels, SideStream
from .component import Component
from .key_maps import FusedOrder
from .lora.layer_shard import LayerShard, StoredLayer
from .lora.sharding import Patches
from .quant.formats import layer_classes
from .quant.linear import QuantisedLinear
from .quant.schemes import Scheme
from .safetensors_file import Mapper


class TensorSource(Protocol):
    qkv: FusedOrder
    swiglu_order: FusedOrder
    schemes: Mapping[str, Scheme]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def forget(self, prefix: str) -> None: ...


class OnDisk:
    """Gives a component's tensors as views of its files."""

    def __init__(self, component: Component) -> None:
        self.qkv, self.swiglu_order = component.qkv, component.swiglu_order
        self.schemes: Mapping[str, Scheme] = component.schemes
        self._tensors, self._mapper = component.tensors, Mapper()

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._tensors:
            return self._mapper.view(self._tensors[name])
        length, direction = (self._mapper.view(self._tensors[name + suffix]).float() for suffix in ("_g", "_v"))
        return direction * (length / direction.norm(dim=(1, 2), keepdim=True))  # weight normalisation, folded

    def forget(self, prefix: str) -> None:
        for name, stored in self._tensors.items():
            if name.startswith(prefix):
                self._mapper.forget(stored)


class Inventory:
    """Lists the tensors that it is asked for, and gives meta tensors in their place."""

    def __init__(self, qkv: FusedOrder, swiglu_order: FusedOrder, schemes: Mapping[str, Scheme]) -> None:
        self.qkv, self.swiglu_order, self.schemes = qkv, swiglu_order, schemes
        self.shapes: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        layer, _, suffix = name.rpartition(".")
        scheme = self.schemes.get(layer)
        in_bytes = scheme is not None and suffix in scheme.byte_tensors
        return torch.empty(shape, dtype=torch.uint8 if in_bytes else torch.float32, device="meta")

    def forget(self, prefix: str) -> None:
        """Nothing is mapped."""


@dataclass(frozen=True)
class _Slice:
    """Some rows and columns of a stored matrix, which is [outputs, inputs]."""

    name: str
    inputs: int
    outputs: int
    rows: range
    columns: range

    def of(self, weights: Weights) -> Tensor:
        matrix = weights.stored(f"{self.name}.weight", self.outputs, self.inputs)
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, the LoRAs on it, and the device and precision that its tensors go to.

    On the CPU a tensor may be a view of the file, so it must never be written to.
    """

    source: TensorSource
    device: torch.device
    dtype: torch.dtype
    quant_kernels: QuantKernels = QuantKernels.NONE
    side_stream: Callable[[], SideStream] = lambda: nullcontext
    upload: Callable[[Tensor, Tensor], object] = Tensor.copy_  # (target on the device, source on the host)
    patches: Patches = field(default_factory=Patches)
    kept: dict[Hashable, Any] | None = None  # layers that were placed before, and where to leave new ones
    prefix: str = ""

    def at(self, name: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> Weights:
        return replace(self, dtype=torch.float32)

    @property
    def in_place(self) -> bool:
        """Whether the device computes on the mapped files themselves."""
        return self.device.type == "cpu"

    def forget(self) -> None:
        """Say that the files' pages for this place are not needed soon, so that RAM goes to those that are."""
        self.source.forget(self.prefix)
        self.patches.forget(self.prefix)

    def used(self) -> None:
        """Note a use that will recur. On a CPU its pages go, as they count against the budget; elsewhere they stay."""
        if self.in_place:
            self.forget()

    def stored(self, name: str, *shape: int) -> Tensor:
        """Return a tensor as the file has it, on the host."""
        return self.source.read(self.prefix + name, shape)

    def _on_device(self, *tensors: Tensor) -> Tensor:
        """Copy host tensors to the device as one, joined along their first axis. On a CPU, one stays a view."""
        if self.in_place:
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        if len(tensors) == 1 and not tensors[0].ndim:
            return tensors[0].to(self.device)
        lengths = [len(tensor) for tensor in tensors]
        joined = torch.empty(sum(lengths), *tensors[0].shape[1:], dtype=tensors[0].dtype, device=self.device)
        if not joined.is_meta:  # that device only measures sizes
            for target, tensor in zip(joined.split(lengths), tensors, strict=True):
                self.upload(target, tensor)
        return joined

    def place(self, tensor: Tensor) -> Tensor:
        """Bring a tensor to this device and precision."""
        # float64 and float8 are converted on the host: Ascend has neither.
        return self._on_device(tensor.float() if tensor.itemsize in (1, 8) else tensor).to(self.dtype)

    def _place_matrix(self, *parts: Tensor) -> Tensor:
        """Bring a matrix to the device. Converting it at each use costs little, so no rank keeps a wider copy."""
        if self.in_place or parts[0].itemsize < self.dtype.itemsize:
            return self._on_device(*parts)
        return self._on_device(*(part.float() if part.itemsize == 8 else part for part in parts)).to(self.dtype)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Return one tensor on the device, with any LoRA's difference added. A quantised matrix comes dequantised."""
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and self.prefix + layer in self.source.schemes:
            matrix = self.matrix(layer, shape[1], shape[0])
            assert isinstance(matrix, QuantisedLinear)
            return matrix.dense(dtype=self.dtype)
        return self.place(self.patches.applied(self.prefix + name, self.stored(name, *shape)))

    def matrix(self, name: str, inputs: int, outputs: int) -> DenseLinear | QuantisedLinear:
        """Return a whole layer without its bias and its LoRAs."""
        return self._matrix([_Slice(name, inputs, outputs, range(outputs), range(inputs))])

    def _matrix(self, slices: Sequence[_Slice]) -> DenseLinear | QuantisedLinear:
        """Return the layer whose rows are those of all the slices. Several must pass `_can_join`."""
        key = self.prefix, *slices
        if self.kept is not None and key in self.kept:
            return self.kept[key]
        layer: DenseLinear | QuantisedLinear
        if self.prefix + slices[0].name in self.source.schemes:
            layer = self._quantised(slices)
        else:
            layer = DenseLinear(self._place_matrix(*(part.of(self) for part in slices)))
        if self.kept is not None:
            self.kept[key] = layer
        return layer

    def _quantised(self, slices: Sequence[_Slice]) -> QuantisedLinear:
        scheme = self.source.schemes[self.prefix + slices[0].name]  # all have the same
        layer_class = layer_classes()[scheme.format]
        parts = [
            layer_class.read(scheme, self.at(part.name).stored, part.inputs, part.outputs, part.rows, part.columns)
            for part in slices
        ]
        layer = parts[0].map(self._on_device) if len(parts) == 1 else layer_class.joined(parts, self._on_device)
        return replace(layer, quant_kernels=self.quant_kernels)

    def _can_join(self, slices: Sequence[_Slice]) -> bool:
        """Whether several slices become one matrix. That costs nothing where they are copied to a device anyway."""
        schemes = {self.source.schemes.get(self.prefix + part.name) for part in slices}
        if len(schemes) > 1:
            return False
        [scheme] = schemes
        if scheme is None:
            return not self.in_place and len({part.of(self).dtype for part in slices}) == 1
        of_one_layer = len({part.name for part in slices}) == 1
        return layer_classes()[scheme.format].can_join(scheme, self.quant_kernels, of_one_layer)

    def _base(self, slices: Sequence[_Slice], bias: bool) -> Linear:
        """Return the layer made of these slices, with its bias but without LoRAs."""
        if len(slices) > 1 and not self._can_join(slices):
            return SideBySide([self._base([part], bias) for part in slices], len(slices[0].rows))
        layer = self._matrix(slices)
        if not bias:
            return layer
        biases = [self.tensor(f"{part.name}.bias", part.outputs)[part.rows.start : part.rows.stop] for part in slices]
        return replace(layer, bias=biases[0] if len(biases) == 1 else torch.cat(biases))

    def _dense_rows(self, rows: _Slice) -> Tensor:
        """Return rows of the plain matrix that a stored layer stands for, in float32, without keeping them."""
        return replace(self, kept=None, dtype=torch.float32)._matrix([rows]).dense().float()

    def _with_loras(
        self,
        name: str,
        base: Linear,
        units: range,
        stored: StoredLayer | None = None,
        columns: slice = slice(None),
        parts: OutputParts = ONE_PART,
        widen: Widen | None = None,
    ) -> Linear:
        """Put the LoRAs of the layer `name` beside `base`, which holds these `units` of each of its parts."""
        shard = LayerShard(self.prefix + name, parts, units, columns, self._place_matrix, widen, stored)
        return self.patches.beside(base, shard)

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        rows: range | None = None,
        columns: range | None = None,
        widen: Widen | None = None,
    ) -> Linear:
        """Return a linear layer with its LoRAs. `rows` and `columns` keep a tensor-parallel shard of its matrix."""
        rows = range(outputs) if rows is None else rows
        lora_columns = slice(None) if columns is None else slice(columns.start, columns.stop)
        base = self._base([_Slice(name, inputs, outputs, rows, range(inputs) if columns is None else columns)], bias)
        stored = StoredLayer(
            rows=lambda _, some: self._dense_rows(_Slice(name, inputs, outputs, some, range(inputs)))[:, None],
            bias=(lambda: self.tensor(f"{name}.bias", outputs)[rows.start : rows.stop]) if bias else None,
            is_meta=self.device.type == "meta",
        )
        return self._with_loras(name, base, rows, stored, lora_columns, widen=widen)

    def around(self, name: str, base: Linear, rows: range) -> Linear:
        """Return a layer that was made elsewhere, with the LoRAs of this name beside it."""
        return self._with_loras(name, base, rows)

    def added(self, name: str, rows: range) -> Linear | None:
        """Return a layer that the file lacks, if a LoRA brings it."""

        def zeros(x: Tensor, out: Tensor | None = None) -> Tensor:
            return x.new_zeros(len(x), len(rows)) if out is None else out.zero_()

        layer = self.around(name, zeros, rows)
        return layer if isinstance(layer, LoraLinear) else None

    def qkv(
        self, name: str, inputs: int, heads: int, head_dim: int, *, bias: bool = False, keep: range | None = None
    ) -> FusedLinear:
        """Return the projection to q, k and v, for the heads in `keep` or all of them."""
        return self._fused(name, self.source.qkv, inputs, 3, heads, head_dim, bias, keep)

    def gate_and_value(
        self, name: str, inputs: int, width: int, *, bias: bool = False, keep: range | None = None
    ) -> Linear:
        """Return SwiGLU's first layer, for the channels in `keep` or all of them. Its outputs start with the gate."""
        return self._fused(name, self.source.swiglu_order, inputs, 2, width, 1, bias, keep).layer

    def _fused(
        self,
        name: str,
        order: FusedOrder,
        inputs: int,
        part_count: int,
        units: int,
        unit: int,
        bias: bool,
        keep: range | None,
    ) -> FusedLinear:
        keep = range(units) if keep is None else keep
        parts = OutputParts(part_count, unit, interleaved=order is FusedOrder.INTERLEAVED)

        def rows_of_part(part: int, some: range) -> Tensor:
            slices = _fused_slices(name, order, inputs, parts, units, some)
            if len(slices) > 1:
                return self._dense_rows(slices[part]).unflatten(0, (-1, unit))
            return parts.split(self._dense_rows(slices[0]).T)[part].permute(1, 2, 0)

        base = self._base(_fused_slices(name, order, inputs, parts, units, keep), bias)
        stored = None if bias else StoredLayer(rows_of_part, None, self.device.type == "meta")  # the DiT's have no bias
        return FusedLinear(
            self._with_loras(name, base, keep, stored, parts=parts), parts, part_count * len(keep) * unit
        )


def _fused_slices(
    name: str, order: FusedOrder, inputs: int, parts: OutputParts, units: int, keep: range
) -> list[_Slice]:
    """Return where a file has the units `keep` of a fused layer: in one slice, or else in one for each part."""
    width = units * parts.unit  # of one part
    outputs = parts.count * width
    start, stop = keep.start * parts.unit, keep.stop * parts.unit
    columns = range(inputs)
    if order is FusedOrder.INTERLEAVED or (order is FusedOrder.STACKED and len(keep) == units):
        return [_Slice(name, inputs, outputs, range(parts.count * start, parts.count * stop), columns)]
    if order is FusedOrder.SEPARATE:
        return [_Slice(f"{name}.{part}", inputs, width, range(start, stop), columns) for part in range(parts.count)]
    offsets = range(0, outputs, width)
    return [
        _Slice(name, inputs, outputs, range(offset + start, offset + stop), columns)
        for offset in (reversed(offsets) if order is FusedOrder.REVERSED else offsets)
    ]
