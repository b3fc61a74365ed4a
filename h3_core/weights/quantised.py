"""Linear layers whose weights stay quantised in memory.

They compute through comfy-kitchen where the device has its kernel. Elsewhere each call dequantises in plain torch,
which every device has, and multiplies in the activations' precision.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..devices import LowBits
from .schemes import INT8, NVFP4, STORAGE, Scheme

NVFP4_BLOCK = 16  # inputs that share a scale
NVFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Read = Callable[..., Tensor]  # (suffix, *shape) -> the stored tensor


@functools.cache
def _kitchen() -> Any:
    kitchen = importlib.import_module("comfy_kitchen")
    kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards
    return kitchen


@functools.cache
def _rotation(group: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """ConvRot's Hadamard matrix: symmetric, its own inverse, and not in Sylvester's order."""
    base = 1 - 2 * torch.eye(4).flip(0)
    return (functools.reduce(torch.kron, [base] * round(math.log(group, 4))) / math.sqrt(group)).to(device, dtype)


def _rotated(x: Tensor, group: int) -> Tensor:
    return x if group == 1 else (x.unflatten(-1, (-1, group)) @ _rotation(group, x.device, x.dtype)).flatten(-2)


@functools.cache
def _byte_values(format: str, device: torch.device) -> Tensor:
    """What each of the 256 bytes stands for, [256, values in a byte]. A table needs no float8 on the device."""
    codes = torch.arange(256)
    if format != NVFP4:
        return codes.to(torch.uint8).view(STORAGE[format]).float()[:, None].to(device)
    nibbles = torch.tensor(NVFP4_VALUES + tuple(-value for value in NVFP4_VALUES))
    return torch.stack((nibbles[codes // 16], nibbles[codes % 16]), dim=1).to(device)  # the high nibble comes first


def _decoded(codes: Tensor, format: str) -> Tensor:
    return F.embedding(codes.int(), _byte_values(format, codes.device)).flatten(-2)


@dataclass(frozen=True)
class Quantised:
    scheme: Scheme
    codes: Tensor  # int8, or bytes
    scale: Tensor  # float32: one for the layer or for each row, [1 or outputs, 1]
    block_scales: Tensor | None  # NVFP4's, as float8 bytes in row order
    input_scale: Tensor | None
    smoothing: Tensor | None
    margins: tuple[int, int]  # inputs before and after the slice that complete its first and last group
    bias: Tensor | None = None
    device_has: LowBits = LowBits.NONE

    @staticmethod
    def read(scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range) -> Quantised:
        """A slice of a layer, still on the host.

        Columns can be cut only between groups. So a slice takes the whole groups that it touches, and calls pad their
        input with zeros. The layer is linear, so slices still add up to the whole, at any cut.
        """
        packed = 2 if scheme.format == NVFP4 else 1
        unit = NVFP4_BLOCK if scheme.format == NVFP4 else scheme.group
        first, last = columns.start // unit * unit, -(-columns.stop // unit) * unit
        kept = slice(rows.start, rows.stop)
        codes = read("weight", outputs, inputs // packed)[kept, first // packed : last // packed]
        block_scales = None
        if scheme.format == NVFP4:
            # The scales look row-major, but lie in tiles of 128 x 4, in the order that tensor cores read them.
            tiles = read("weight_scale", -(-outputs // 128) * 128, -(-inputs // 64) * 4).view(torch.uint8)
            tiles = tiles.view(len(tiles) // 128, -1, 32, 4, 4)
            block_scales = rearrange(tiles, "r c low high i -> (r high low) (c i)")[kept, first // unit : last // unit]
            scale = read("weight_scale_2")
        else:
            scale = torch.ones(()) if scheme.scale is None else read("weight_scale", *scheme.scale)
        scale = scale.view(-1, 1).float()
        return Quantised(
            scheme,
            codes if scheme.format == INT8 else codes.view(torch.uint8),
            scale if len(scale) == 1 else scale[kept],
            block_scales,
            None if scheme.input_scale is None else read("input_scale", *scheme.input_scale).view(()).float(),
            read("pre_quant_scale", inputs)[columns.start : columns.stop].float() if scheme.smoothed else None,
            (columns.start - first, last - columns.stop),
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> Quantised:
        tensors: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def _scaled(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """In float32, still rotated and smoothed."""
        codes = self.codes[rows]
        values = codes.float() if self.scheme.format == INT8 else _decoded(codes, self.scheme.format)
        if self.block_scales is not None:
            values.unflatten(-1, (-1, NVFP4_BLOCK)).mul_(_decoded(self.block_scales[rows], "float8_e4m3fn")[..., None])
        return values.mul_(self.scale[0] if len(self.scale) == 1 else self.scale[rows])

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Rows of the ordinary float32 matrix that an unsliced layer stands for."""
        weight = _rotated(self._scaled(rows), self.scheme.group)
        return weight if self.smoothing is None else weight.mul_(self.smoothing)

    def __call__(self, x: Tensor) -> Tensor:
        scheme = self.scheme
        has = LowBits.NONE if scheme.full_precision else self.device_has
        x = x if self.smoothing is None else x * self.smoothing.to(x.dtype)
        x = F.pad(x, self.margins) if any(self.margins) else x
        if scheme.format == INT8 and LowBits.INT8 in has:
            rotation = {"convrot": True, "convrot_groupsize": scheme.group} if scheme.group > 1 else {}
            return _kitchen().int8_linear(x.contiguous(), self.codes, self.scale, self.bias, x.dtype, **rotation)
        aligned = all(side % 16 == 0 for side in self.codes.shape)
        if scheme.format == "float8_e4m3fn" and LowBits.FLOAT8 in has and self.input_scale is not None and aligned:
            codes = _kitchen().quantize_per_tensor_fp8(x.contiguous(), self.input_scale)
            y = torch._scaled_mm(
                codes, self.codes.view(codes.dtype).T, self.input_scale, self.scale.view(()), out_dtype=x.dtype
            )
            return y if self.bias is None else y.add_(self.bias)
        return F.linear(_rotated(x, scheme.group), self._scaled().to(x.dtype), self.bias)
