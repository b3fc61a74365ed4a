"""What all quantised linear layers share. Each format is a subclass in a file of its own, listed in `formats.py`.

Their weights stay quantised in memory. A layer computes with the device's kernel for its format where there is one.
Elsewhere each call dequantises in plain torch, which every device has, and multiplies in the activations' precision.
"""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.convrot import rotate
from ...ops.linear import matmul
from ...runtime.devices import QuantKernels
from ..safetensors_file import Stored
from . import minifloat
from .schemes import Scheme

SLAB_VALUES = 2**23  # dequantised at once, which bounds the float32 temporaries

Read = Callable[..., Tensor]  # (suffix, *shape) -> the stored tensor
Rows = Tensor | slice
Decoder = Callable[[Tensor, slice], Tensor]  # (a slab's codes, its place among the rows) -> its values before `scale`
Layer = TypeVar("Layer", bound="QuantisedLinear")


@functools.cache
def import_kitchen() -> Any:
    kitchen = importlib.import_module("comfy_kitchen")
    kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards
    return kitchen


@dataclass(frozen=True, kw_only=True)
class QuantisedLinear(ABC):
    """A shard of a quantised layer."""

    values_per_byte: ClassVar[int] = 1
    byte_tensors: ClassVar[tuple[str, ...]] = ("weight",)  # which of its stored tensors have one-byte elements

    scheme: Scheme
    codes: Tensor  # [outputs, inputs / values_per_byte], as int8 or as bytes
    scale: Tensor  # float32: one for the layer or one for each row, [1 or outputs, 1]
    input_scale: Tensor | None
    smoothing: Tensor | None  # AWQ's factor for each input
    margins: tuple[int, int]  # inputs before and after the shard that complete its first and last group
    bias: Tensor | None = None
    quant_kernels: QuantKernels = QuantKernels.NONE

    # What a format defines

    @staticmethod
    @abstractmethod
    def fits(weight: Stored, scale: Stored | None, group: Any) -> bool:
        """Return whether a file's weight, weight_scale and ConvRot group size are valid for this format."""

    @abstractmethod
    def _decoder(self, rows: Rows) -> Decoder:
        """Return what decodes these rows of the weight, a slab of them at a time."""

    @abstractmethod
    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        """Compute the layer with the device's kernel, or return None if it has none that suits."""

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        """Return how many inputs belong together, so that a shard can only be cut between them."""
        return scheme.group

    @classmethod
    def _read_scales(
        cls, scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range
    ) -> dict[str, Any]:
        """Return the field `scale` and any that the format adds, for these rows and whole groups of columns."""
        scale = torch.ones(()) if scheme.scale is None else read("weight_scale", *scheme.scale)
        scale = scale.view(-1, 1).float()
        return {"scale": scale if len(scale) == 1 else scale[rows.start : rows.stop]}

    # What all formats share

    @classmethod
    def read(
        cls: type[Layer], scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range
    ) -> Layer:
        """Return a shard of a layer, still on the host.

        Columns can be cut only between groups. So a shard takes the whole groups that it touches, and calls pad their
        input with zeros. The layer is linear, so shards still add up to the whole, at any cut.
        """
        unit, packed = cls._column_unit(scheme), cls.values_per_byte
        first = columns.start // unit * unit
        stop = min(columns.stop + -columns.stop % unit, inputs)
        codes = read("weight", outputs, inputs // packed)[rows.start : rows.stop, first // packed : stop // packed]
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
            **cls._read_scales(scheme, read, inputs, outputs, rows, range(first, stop)),
        )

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
        codes = self.codes[rows]
        scale = self.scale.expand(len(self.codes), 1)[rows]
        weight = codes.new_empty(*codes.shape[:-1], codes.shape[-1] * self.values_per_byte, dtype=dtype)
        decode = self._decoder(rows)
        step = max(1, SLAB_VALUES // weight.shape[-1])
        for start in range(0, len(codes), step):
            slab = slice(start, start + step)
            torch.mul(decode(codes[slab], slab), scale[slab], out=weight[slab])  # in float32, rounded once
        return weight

    def _decode_bytes(self, codes: Tensor, format: str) -> Tensor:
        decode = minifloat.computed if QuantKernels.ARITHMETIC in self.quant_kernels else minifloat.looked_up
        return decode(codes, format)

    def _finish(self, y: Tensor, out: Tensor | None) -> Tensor:
        """Add the bias to a kernel's result, and put it where the caller wants it."""
        if self.bias is not None:
            y.add_(self.bias)
        return y if out is None else out.copy_(y)
