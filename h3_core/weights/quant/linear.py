"""What all quantised linear layers share. Each format is a subclass in a file of its own in this folder.

Their weights stay quantised in memory. A layer computes with the device's kernel for its format where there is one.
Elsewhere each call dequantises in plain torch, which every device has, and multiplies in the activations' precision.
"""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.convrot import rotate
from ...ops.linear import matmul
from ...runtime.devices import QuantKernels
from . import minifloat
from .schemes import Scheme, StoredLayer

SLAB_VALUES = 2**23  # dequantised at once, which bounds the float32 temporaries

Read = Callable[..., Tensor]  # (suffix, *shape) -> the stored tensor
Place = Callable[..., Tensor]  # (*host tensors) -> them on the device, joined along their first axis
Rows = Tensor | slice
Layer = TypeVar("Layer", bound="QuantisedLinear")


@functools.cache
def import_kitchen() -> Any:
    kitchen = importlib.import_module("comfy_kitchen")
    kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards
    return kitchen


@dataclass(frozen=True)
class Shard:
    """The part of a stored layer that a rank takes. Its columns are whole units of the format."""

    inputs: int  # of the whole layer
    outputs: int
    rows: slice
    columns: slice

    def columns_in(self, unit: Any) -> slice:
        """Return the columns counted in larger units, such as bytes or blocks. A last, partial unit counts."""
        return slice(self.columns.start // unit, -(-self.columns.stop // unit))


@dataclass(frozen=True, kw_only=True)
class QuantisedLinear(ABC):
    """A shard of a quantised layer."""

    names: ClassVar[tuple[str, ...]] = ()  # of the formats that the class reads
    slab_size: ClassVar[int] = 1  # in units of SLAB_VALUES; more where the temporaries are narrower than float32

    scheme: Scheme
    codes: Tensor  # [outputs, inputs / scheme.values_per_byte], as int8 or as bytes
    scale: Tensor  # float32: one for the layer or one for each row, [1 or outputs, 1]
    input_scale: Tensor | None
    smoothing: Tensor | None  # AWQ's factor for each input
    margins: tuple[int, int]  # inputs before and after the shard that complete its first and last group
    bias: Tensor | None = None
    quant_kernels: QuantKernels = QuantKernels.NONE

    # What every format defines

    @classmethod
    @abstractmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        """Describe a layer whose weight is a matrix, or return None if its tensors or options do not fit the format."""

    @abstractmethod
    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        """Write some rows of the weight, still rotated and smoothed. It computes in float32, and rounds once."""

    # What a format may define

    @classmethod
    def format_of_unmarked(cls, layer: StoredLayer) -> str | None:
        """Return the format's name if a layer's tensors alone show that it has this format."""
        return None

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        """Return how many inputs belong together, so that a shard can only be cut between them."""
        return scheme.group

    @classmethod
    def _read_codes(cls, scheme: Scheme, read: Read, shard: Shard) -> Tensor:
        codes = read("weight", shard.outputs, shard.inputs // scheme.values_per_byte)
        return codes[shard.rows, shard.columns_in(scheme.values_per_byte)]

    @classmethod
    def _read_scales(cls, scheme: Scheme, read: Read, shard: Shard) -> dict[str, Any]:
        """Return the field `scale`, and any that the format adds."""
        scale = torch.ones(()) if scheme.scale is None else read("weight_scale", *scheme.scale)
        scale = scale.view(-1, 1).float()
        return {"scale": scale if len(scale) == 1 else scale[shard.rows]}

    @classmethod
    def can_join(cls, scheme: Scheme, quant_kernels: QuantKernels, of_one_layer: bool) -> bool:
        """Return whether shards with this scheme should become one matrix, by `joined`."""
        return False

    @classmethod
    def joined(cls: type[Layer], parts: Sequence[Layer], place: Place) -> Layer:
        """Return the layer, on the device, that has the rows of all these shards."""
        codes = place(*(part.codes for part in parts))
        scale = place(*(part._row_scales(slice(None)) for part in parts))
        return replace(parts[0], codes=codes, scale=scale, input_scale=None)

    @classmethod
    def kernels_to_try(cls, scheme: Scheme, quant_kernels: QuantKernels) -> tuple[str, ...]:
        """Name comfy-kitchen's functions for this format that a device with these other kernels should have."""
        return ()

    @classmethod
    def sample_tensor(cls, scheme: Scheme, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Return random but valid values for one of a layer's stored tensors, to try those functions with."""
        if name == "weight":
            return torch.randint(-127, 128, shape, generator=generator, dtype=torch.int8)
        return (1 + torch.rand(shape, generator=generator)) / 2000

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        """Compute the layer with the device's kernel, or return None if it has none that suits."""
        return None

    # What all formats share

    @classmethod
    def read(
        cls: type[Layer], scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range
    ) -> Layer:
        """Return a shard of a layer, still on the host.

        Columns can be cut only between groups. So a shard takes the whole groups that it touches, and calls pad their
        input with zeros. The layer is linear, so shards still add up to the whole, at any cut.
        """
        unit = cls._column_unit(scheme)
        first = columns.start // unit * unit
        stop = min(columns.stop + -columns.stop % unit, inputs)
        shard = Shard(inputs, outputs, slice(rows.start, rows.stop), slice(first, stop))
        codes = cls._read_codes(scheme, read, shard)
        input_scale = smoothing = None
        if scheme.input_scale is not None:
            input_scale = read("input_scale", *scheme.input_scale).view(()).float()
        if scheme.smoothed:
            smoothing = read("pre_quant_scale", inputs)[columns.start : columns.stop].float()
        return cls(
            scheme=scheme,
            codes=codes.view(torch.uint8) if codes.is_floating_point() else codes,  # few devices can hold float8
            input_scale=input_scale,
            smoothing=smoothing,
            margins=(columns.start - first, stop - columns.stop),
            **cls._read_scales(scheme, read, shard),
        )

    @property
    def inputs(self) -> int:
        """The width of the matrix, margins included."""
        return int(self.codes.shape[1] * self.scheme.values_per_byte)

    def map(self: Layer, change: Callable[[Tensor], Tensor]) -> Layer:
        """Return the layer with each of its tensors changed, as by a move to a device."""
        tensors: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.smoothing is not None:
            x = x * self.smoothing.to(x.dtype)
        if any(self.margins):
            x = F.pad(x, self.margins)
        y = None if self.scheme.full_precision else self._with_kernel(x, out)
        if y is None:
            y = matmul(rotate(x, self.scheme.group), self._dequantised(x.dtype), self.bias, out)
        return y

    def dense(self, rows: Rows = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """Return rows of the ordinary matrix that an unsharded layer stands for."""
        if self.scheme.group == 1 and self.smoothing is None:
            return self._dequantised(dtype, rows)
        weight = rotate(self._dequantised(torch.float32, rows), self.scheme.group)
        return (weight if self.smoothing is None else weight.mul_(self.smoothing)).to(dtype)

    def _dequantised(self, dtype: torch.dtype, rows: Rows = slice(None)) -> Tensor:
        """Return rows of the weight, still rotated and smoothed."""
        count = len(rows) if isinstance(rows, Tensor) else len(range(len(self.codes))[rows])
        weight = self.codes.new_empty(count, self.inputs, dtype=dtype)
        if not weight.is_meta:  # that device only measures sizes
            for slab, out in self._slabs(rows, weight):
                self._dequantise(slab, out)
        return weight

    def _slabs(self, rows: Rows, out: Tensor) -> Iterator[tuple[Rows, Tensor]]:
        """Divide some rows, and the matrix `out` that is to take them, into pieces that are small enough to decode."""
        step = max(1, self.slab_size * SLAB_VALUES // self.inputs)
        for start in range(0, len(out), step):
            piece = out[start : start + step]
            if isinstance(rows, Tensor):
                yield rows[start : start + step], piece
            else:
                first = range(len(self.codes))[rows][start]
                yield slice(first, first + len(piece)), piece

    def _row_scales(self, rows: Rows) -> Tensor:
        return self.scale.expand(len(self.codes), 1)[rows]

    def _decode_bytes(self, codes: Tensor, format: str) -> Tensor:
        decode = minifloat.computed if QuantKernels.ARITHMETIC in self.quant_kernels else minifloat.looked_up
        return decode(codes, format)

    def _trusts(self, kernel: str) -> bool:
        """Return whether to call one of `kernels_to_try`. A layer that was given no int8 kernel gets none of those."""
        return kernel in self.scheme.kernels and QuantKernels.INT8 in self.quant_kernels

    def _finish(self, y: Tensor, out: Tensor | None) -> Tensor:
        """Add the bias to a kernel's result, and put it where the caller wants it."""
        if self.bias is not None:
            y.add_(self.bias)
        return y if out is None else out.copy_(y)
