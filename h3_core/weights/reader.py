"""What a network is built from: named weights, each layer taking only its own slice.

A network's constructor asks for every tensor by name and shape. Run against a file it loads; run against `Inventory`
it lists what a file must hold. So the architecture is stated once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import LowBits
from .component import Component
from .files import Mapper
from .naming import Rows
from .quantised import Quantised
from .schemes import NVFP4, Scheme


class Source(Protocol):
    qkv: Rows
    gated: Rows
    schemes: Mapping[str, Scheme]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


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


class Inventory:
    def __init__(self, qkv: Rows, gated: Rows, schemes: Mapping[str, Scheme]) -> None:
        self.qkv, self.gated, self.schemes = qkv, gated, schemes
        self.shapes: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        layer, _, suffix = name.rpartition(".")
        scheme = self.schemes.get(layer)
        in_bytes = scheme is not None and (suffix == "weight" or (suffix, scheme.format) == ("weight_scale", NVFP4))
        return torch.empty(shape, dtype=torch.uint8 if in_bytes else torch.float32, device="meta")


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.weight[rows]


Linear = Dense | Quantised


@dataclass(frozen=True)
class Fused:
    """Several projections of one input, in the file's own row order: activations are reordered, never weights."""

    pieces: Sequence[Linear]  # one for each part, or a single interleaved one
    parts: int
    unit: int

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """[..., inputs] -> `parts` of [..., units, unit]."""
        if len(self.pieces) == 1:
            return self.pieces[0](x).unflatten(-1, (-1, self.parts, self.unit)).unbind(-2)
        return [piece(x).unflatten(-1, (-1, self.unit)) for piece in self.pieces]


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, and the device and precision that its tensors go to.

    On the CPU at the stored precision a tensor is a view of the file, so it must never be written to.
    """

    source: Source
    device: torch.device
    dtype: torch.dtype
    device_has: LowBits = LowBits.NONE
    in_place: bool = False
    prefix: str = ""

    def at(self, name: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> Weights:
        return replace(self, dtype=torch.float32)

    def as_stored(self) -> Weights:
        """On the host, in the file's own precision."""
        return replace(self, device=torch.device("cpu"), in_place=True)

    def stored(self, name: str, *shape: int) -> Tensor:
        """As the file has it, on the host."""
        return self.source.read(self.prefix + name, shape)

    def place(self, tensor: Tensor) -> Tensor:
        if self.in_place:
            return tensor
        # float64 is narrowed on the host: Ascend has none.
        return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(self.device, self.dtype)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A quantised matrix comes dequantised."""
        if len(shape) == 2 and self.prefix + (layer := name.removesuffix(".weight")) in self.source.schemes:
            return self.linear(layer, shape[1], shape[0]).dense().to(self.dtype)
        return self.place(self.stored(name, *shape))

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Linear:
        rows, columns = range(outputs) if rows is None else rows, range(inputs) if columns is None else columns
        offsets = self.place(self.stored(f"{name}.bias", outputs)[rows.start : rows.stop]) if bias else None
        if (scheme := self.source.schemes.get(self.prefix + name)) is not None:
            layer = Quantised.read(scheme, self.at(name).stored, inputs, outputs, rows, columns)
            return replace(
                layer.map(lambda x: x.to(self.device).contiguous()), bias=offsets, device_has=self.device_has
            )
        weight = self.stored(f"{name}.weight", outputs, inputs)[rows.start : rows.stop, columns.start : columns.stop]
        return Dense(self.place(weight), offsets)

    def qkv(
        self, name: str, inputs: int, heads: int, head_dim: int, *, bias: bool = False, keep: range | None = None
    ) -> Fused:
        return Fused(self._pieces(name, self.source.qkv, inputs, 3, heads, head_dim, bias, keep), 3, head_dim)

    def gated(
        self, name: str, inputs: int, width: int, *, bias: bool = False, keep: range | None = None
    ) -> Sequence[Linear]:
        """The gate's projection and the value's."""
        return self._pieces(name, self.source.gated, inputs, 2, width, 1, bias, keep)

    def _pieces(
        self, name: str, order: Rows, inputs: int, parts: int, units: int, unit: int, bias: bool, keep: range | None
    ) -> list[Linear]:
        start, stop = (0, units * unit) if keep is None else (keep.start * unit, keep.stop * unit)
        width = units * unit
        if order is Rows.SEPARATE:
            return [
                self.linear(f"{name}.{part}", inputs, width, bias=bias, rows=range(start, stop))
                for part in range(parts)
            ]
        if order is Rows.INTERLEAVED:
            runs = [range(parts * start, parts * stop)]
        else:
            runs = [range(part * width + start, part * width + stop) for part in range(parts)]
        pieces = [self.linear(name, inputs, parts * width, bias=bias, rows=run) for run in runs]
        return pieces[::-1] if order is Rows.REVERSED else pieces
