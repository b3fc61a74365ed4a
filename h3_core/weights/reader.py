"""What a network is built from: named weights, each layer taking only its own slice.

A network's constructor asks for every tensor by name and shape. Run against a file it loads; run against `Inventory`
it lists what a file must hold. So the architecture is stated once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .component import Component
from .files import Mapper
from .naming import Rows


class Source(Protocol):
    qkv: Rows
    gated: Rows

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class OnDisk:
    def __init__(self, component: Component) -> None:
        self.qkv, self.gated = component.qkv, component.gated
        self._tensors, self._mapper = component.tensors, Mapper()

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._tensors:
            return self._mapper.view(self._tensors[name])
        length, direction = (self._mapper.view(self._tensors[name + suffix]).float() for suffix in ("_g", "_v"))
        return direction * (length / direction.norm(dim=(1, 2), keepdim=True))  # weight normalisation, folded


class Inventory:
    def __init__(self, qkv: Rows, gated: Rows) -> None:
        self.qkv, self.gated = qkv, gated
        self.shapes: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device="meta")


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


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
    prefix: str = ""

    def at(self, name: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> Weights:
        return replace(self, dtype=torch.float32)

    def stored(self, name: str, *shape: int) -> Tensor:
        """As the file has it, on the host."""
        return self.source.read(self.prefix + name, shape)

    def place(self, tensor: Tensor) -> Tensor:
        # float64 is narrowed on the host: Ascend has none.
        return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(self.device, self.dtype)

    def tensor(self, name: str, *shape: int) -> Tensor:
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
        kept_rows, kept_columns = (
            slice(None) if run is None else slice(run.start, run.stop) for run in (rows, columns)
        )
        weight = self.stored(f"{name}.weight", outputs, inputs)[kept_rows, kept_columns]
        return Linear(self.place(weight), self.place(self.stored(f"{name}.bias", outputs)[kept_rows]) if bias else None)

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
