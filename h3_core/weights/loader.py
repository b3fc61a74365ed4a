"""What a network is built from: named weights, each layer taking only its own slice.

A network's constructor asks for every tensor by name and shape. Run against a file it loads; run against `Inventory`
it lists what a file must hold. So the architecture is stated once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ops.linear import DenseLinear, FusedLinear, Linear, LoraLinear, LoraUpdate
from ..runtime.devices import QuantKernels, SideStream
from .component import Component
from .key_maps import FusedOrder
from .lora.sharding import Patches
from .quant.linear import QuantisedLinear
from .quant.schemes import NVFP4, Scheme
from .safetensors_file import Mapper

# The width of a LoRA's input -> what leads there from the layer's own, if that is another.
Widen = Callable[[int], Linear | None]


class TensorSource(Protocol):
    qkv: FusedOrder
    gated: FusedOrder
    schemes: Mapping[str, Scheme]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def forget(self, prefix: str) -> None: ...


class OnDisk:
    def __init__(self, component: Component) -> None:
        self.qkv, self.gated = component.qkv, component.gated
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
    def __init__(self, qkv: FusedOrder, gated: FusedOrder, schemes: Mapping[str, Scheme]) -> None:
        self.qkv, self.gated, self.schemes = qkv, gated, schemes
        self.shapes: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        layer, _, suffix = name.rpartition(".")
        scheme = self.schemes.get(layer)
        in_bytes = scheme is not None and (suffix == "weight" or (suffix, scheme.format) == ("weight_scale", NVFP4))
        return torch.empty(shape, dtype=torch.uint8 if in_bytes else torch.float32, device="meta")

    def forget(self, prefix: str) -> None:
        """Nothing is mapped."""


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
    patches: Patches = field(default_factory=Patches)
    kept: dict[Hashable, Any] | None = None  # layers that were placed before, and where to leave new ones
    prefix: str = ""

    def at(self, name: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> Weights:
        return replace(self, dtype=torch.float32)

    @property
    def in_place(self) -> bool:
        """The device computes on the mapped files themselves."""
        return self.device.type == "cpu"

    def forget(self) -> None:
        """Say that the files' pages for this place are not needed soon, so that RAM goes to those that are."""
        self.source.forget(self.prefix)
        self.patches.forget(self.prefix)

    def used(self) -> None:
        """After a use that will recur. Pages that count against the budget go; others stay for the next transfer."""
        if self.in_place:
            self.forget()

    def stored(self, name: str, *shape: int) -> Tensor:
        """As the file has it, on the host."""
        return self.source.read(self.prefix + name, shape)

    def place(self, tensor: Tensor) -> Tensor:
        # float64 and float8 are converted on the host: Ascend has neither.
        return (tensor.float() if tensor.itemsize in (1, 8) else tensor).to(self.device).to(self.dtype)

    def _place_matrix(self, matrix: Tensor) -> Tensor:
        """Converting at each use costs little beside the product, so no rank keeps a second or a wider copy."""
        return matrix.to(self.device) if self.in_place or matrix.itemsize < self.dtype.itemsize else self.place(matrix)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A quantised matrix comes dequantised."""
        if len(shape) == 2 and self.prefix + (layer := name.removesuffix(".weight")) in self.source.schemes:
            layer_matrix = self.matrix(layer, shape[1], shape[0])
            assert isinstance(layer_matrix, QuantisedLinear)
            return layer_matrix.dense(dtype=self.dtype)
        return self.place(self.patches.applied(self.prefix + name, self.stored(name, *shape)))

    def matrix(
        self, name: str, inputs: int, outputs: int, rows: range | None = None, columns: range | None = None
    ) -> DenseLinear | QuantisedLinear:
        """A layer without its bias and its LoRAs."""
        rows, columns = range(outputs) if rows is None else rows, range(inputs) if columns is None else columns
        kept, key = {} if self.kept is None else self.kept, (self.prefix + name, rows, columns)
        if key in kept:
            return kept[key]
        if (scheme := self.source.schemes.get(self.prefix + name)) is None:
            weight = self.stored(f"{name}.weight", outputs, inputs)
            kept[key] = DenseLinear(self._place_matrix(weight[rows.start : rows.stop, columns.start : columns.stop]))
        else:
            layer = QuantisedLinear.read(scheme, self.at(name).stored, inputs, outputs, rows, columns)
            kept[key] = replace(layer.map(lambda x: x.to(self.device)), quant_kernels=self.quant_kernels)
        return kept[key]

    def _base(
        self, name: str, inputs: int, outputs: int, bias: bool, rows: range, columns: range | None = None
    ) -> Linear:
        layer = self.matrix(name, inputs, outputs, rows, columns)
        return replace(layer, bias=self.tensor(f"{name}.bias", outputs)[rows.start : rows.stop]) if bias else layer

    def _patched(self, base: Linear, updates: Sequence[Iterable[LoraUpdate]], widen: Widen | None = None) -> Linear:
        def placed(update: LoraUpdate) -> LoraUpdate:
            up, down = self._place_matrix(update.up), None if update.down is None else self._place_matrix(update.down)
            return LoraUpdate(
                up, down, update.scale, widen((up if down is None else down).shape[-1]) if widen else None
            )

        parts = [[placed(update) for update in own] for own in updates]
        return LoraLinear(base, parts) if any(parts) else base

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
        rows = range(outputs) if rows is None else rows
        cut = slice(None) if columns is None else slice(columns.start, columns.stop)
        updates = self.patches.updates(self.prefix + name, 0, 1, 1, rows, cut)
        return self._patched(self._base(name, inputs, outputs, bias, rows, columns), [updates], widen)

    def around(self, name: str, base: Linear, rows: range) -> Linear:
        """A layer made elsewhere, with the LoRAs of this name beside it."""
        return self._patched(base, [self.patches.updates(self.prefix + name, 0, 1, 1, rows, slice(None))])

    def added(self, name: str, rows: range) -> Linear | None:
        """A layer that the file lacks, if a LoRA brings it."""

        def nothing(x: Tensor, out: Tensor | None = None) -> Tensor:
            return x.new_zeros(len(x), len(rows)) if out is None else out.zero_()

        layer = self.around(name, nothing, rows)
        return layer if isinstance(layer, LoraLinear) else None

    def qkv(
        self, name: str, inputs: int, heads: int, head_dim: int, *, bias: bool = False, keep: range | None = None
    ) -> FusedLinear:
        pieces = self._pieces(name, self.source.qkv, inputs, 3, heads, head_dim, bias, keep)
        return FusedLinear(pieces, 3, heads if keep is None else len(keep), head_dim)

    def gated(
        self, name: str, inputs: int, width: int, *, bias: bool = False, keep: range | None = None
    ) -> Sequence[Linear]:
        """The gate's projection and the value's."""
        return self._pieces(name, self.source.gated, inputs, 2, width, 1, bias, keep)

    def _pieces(
        self,
        name: str,
        order: FusedOrder,
        inputs: int,
        parts: int,
        units: int,
        unit: int,
        bias: bool,
        keep: range | None,
    ) -> list[Linear]:
        keep, width = range(units) if keep is None else keep, units * unit
        start, stop = keep.start * unit, keep.stop * unit
        updates = [self.patches.updates(self.prefix + name, i, parts, unit, keep, slice(None)) for i in range(parts)]
        if order is FusedOrder.INTERLEAVED:
            whole = self._base(name, inputs, parts * width, bias, range(parts * start, parts * stop))
            return [self._patched(whole, updates)]

        def piece(part: int) -> Linear:
            if order is FusedOrder.SEPARATE:
                return self._base(f"{name}.{part}", inputs, width, bias, range(start, stop))
            first = width * (parts - 1 - part if order is FusedOrder.REVERSED else part)
            return self._base(name, inputs, parts * width, bias, range(first + start, first + stop))

        return [self._patched(piece(part), [updates[part]]) for part in range(parts)]
