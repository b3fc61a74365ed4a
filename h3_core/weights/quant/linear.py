"""Linear layers whose weights stay quantised in memory.

They compute through comfy-kitchen or torch_npu where the device has the kernel. Elsewhere each call dequantises in
plain torch, which every device has, and multiplies in the activations' precision.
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

from ...ops.convrot import rotate
from ...ops.linear import matmul
from ...runtime.devices import QuantKernels
from ...runtime.memory import chunks
from . import minifloat
from .schemes import INT8, NVFP4, Scheme

NVFP4_BLOCK = 16  # inputs that share a scale
NVFP4_RANGE = 448 * 6  # the largest block scale times the largest value
TILE_ROWS, TILE_COLUMNS = 128, 64  # of the weights whose NVFP4 scales lie together
SLAB_VALUES = 2**23  # dequantised at once, which bounds the float32 temporaries
MAX_OUTPUT_VALUES = 2**31 - 1  # of one int8 matmul, so that no 32-bit offset can overflow

Read = Callable[..., Tensor]  # (suffix, *shape) -> the stored tensor


@functools.cache
def import_kitchen() -> Any:
    kitchen = importlib.import_module("comfy_kitchen")
    kitchen.disable_backend("triton")  # as in ComfyUI: it hangs some cards
    return kitchen


@dataclass(frozen=True)
class QuantisedLinear:
    scheme: Scheme
    codes: Tensor  # int8, or bytes
    scale: Tensor  # float32: one for the layer or for each row, [1 or outputs, 1]
    tiles: Tensor | None  # NVFP4's block scales as float8 bytes, [outputs / 128, inputs / 64, 32, 4, 4]
    skipped_rows: int  # of the first tile
    input_scale: Tensor | None
    smoothing: Tensor | None
    margins: tuple[int, int]  # inputs before and after the slice that complete its first and last group
    bias: Tensor | None = None
    quant_kernels: QuantKernels = QuantKernels.NONE

    @staticmethod
    def read(scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range) -> QuantisedLinear:
        """A slice of a layer, still on the host.

        Columns can be cut only between groups. So a slice takes the whole groups that it touches, and calls pad their
        input with zeros. The layer is linear, so slices still add up to the whole, at any cut.
        """
        packed, unit = (2, TILE_COLUMNS) if scheme.format == NVFP4 else (1, scheme.group)
        first, last = columns.start // unit * unit, min(-(-columns.stop // unit) * unit, inputs)
        kept = slice(rows.start, rows.stop)
        codes = read("weight", outputs, inputs // packed)[kept, first // packed : last // packed]
        tiles = None
        if scheme.format == NVFP4:
            # The scales look row-major, but lie in tiles of 128 x 4, in the order that tensor cores read them.
            down, across = -(-outputs // TILE_ROWS), -(-inputs // unit)
            tiles = read("weight_scale", down * TILE_ROWS, across * 4).view(torch.uint8).view(down, across, 32, 4, 4)
            tiles = tiles[rows.start // TILE_ROWS : -(-rows.stop // TILE_ROWS), first // unit : -(-last // unit)]
            scale = read("weight_scale_2")
        else:
            scale = torch.ones(()) if scheme.scale is None else read("weight_scale", *scheme.scale)
        scale = scale.view(-1, 1).float()
        return QuantisedLinear(
            scheme,
            codes if scheme.format == INT8 else codes.view(torch.uint8),
            scale if len(scale) == 1 else scale[kept],
            tiles,
            rows.start % TILE_ROWS,
            None if scheme.input_scale is None else read("input_scale", *scheme.input_scale).view(()).float(),
            read("pre_quant_scale", inputs)[columns.start : columns.stop].float() if scheme.smoothed else None,
            (columns.start - first, last - columns.stop),
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> QuantisedLinear:
        tensors: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def _swizzled(self) -> Tensor | None:
        """NVFP4's block scales as comfy-kitchen takes them, unless the slice does not suit its kernels."""
        if self.tiles is None or self.skipped_rows or len(self.codes) % 16 or self.codes.shape[1] % 32:
            return None
        return self.tiles.reshape(len(self.tiles) * TILE_ROWS, -1).view(torch.float8_e4m3fn)

    def _scaled(self, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
        """Still rotated and smoothed."""
        codes, format = self.codes[rows], self.scheme.format
        if (
            QuantKernels.UNPACK in self.quant_kernels
            and isinstance(rows, slice)
            and (tiles := self._swizzled()) is not None
        ):
            return import_kitchen().dequantize_nvfp4(self.codes.contiguous(), self.scale.view(()), tiles, dtype)[rows]
        scale = self.scale.expand(len(self.codes), 1)[rows]
        weight = codes.new_empty(*codes.shape[:-1], codes.shape[-1] * (2 if format == NVFP4 else 1), dtype=dtype)
        blocks = None
        if self.tiles is not None:
            blocks = rearrange(self.tiles, "r c low high i -> (r high low) (c i)")[self.skipped_rows :]
            blocks = blocks[: len(self.codes), : weight.shape[-1] // NVFP4_BLOCK][rows]
        decode = minifloat.computed if QuantKernels.ARITHMETIC in self.quant_kernels else minifloat.looked_up
        step = max(1, SLAB_VALUES // weight.shape[-1])
        for slab in (slice(start, start + step) for start in range(0, len(codes), step)):
            values = codes[slab] if format == INT8 else decode(codes[slab], format)
            if blocks is not None:
                values.unflatten(-1, (-1, NVFP4_BLOCK)).mul_(decode(blocks[slab], "float8_e4m3fn")[..., None])
            torch.mul(values, scale[slab], out=weight[slab])  # in float32, rounded once
        return weight

    def dense(self, rows: Tensor | slice = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """Rows of the ordinary matrix that an unsliced layer stands for."""
        if self.scheme.group == 1 and self.smoothing is None:
            return self._scaled(dtype, rows)
        weight = rotate(self._scaled(torch.float32, rows), self.scheme.group)
        return (weight if self.smoothing is None else weight.mul_(self.smoothing)).to(dtype)

    @property
    def multiplies_int8(self) -> bool:
        """Whether a call rounds its input to int8 and runs on the device's int8 kernel."""
        scheme = self.scheme
        return scheme.format == INT8 and QuantKernels.INT8 in self.quant_kernels and not scheme.full_precision

    @property
    def takes_input_as_is(self) -> bool:
        """Whether the kernel gets the layer's input unchanged, so that work before the layer can be fused with it."""
        return self.multiplies_int8 and self.smoothing is None and not any(self.margins)

    @property
    def folds_norm_and_residual(self) -> bool:
        """Whether `int8_linear` also takes an RMS norm for its input and a residual for its output."""
        return self.takes_input_as_is and QuantKernels.FOLDING in self.quant_kernels

    def int8_linear(self, x: Tensor, **fused: Any) -> Tensor:
        """Call comfy-kitchen's int8 kernel. `fused` are its arguments for work that it does in the same pass."""
        rotation = {"convrot": True, "convrot_groupsize": self.scheme.group} if self.scheme.group > 1 else {}
        # The scale is flat because the kernel for NVIDIA cards cannot expand a single one that has two axes.
        scale = self.scale.view(-1)
        return import_kitchen().int8_linear(x.contiguous(), self.codes, scale, self.bias, x.dtype, **rotation, **fused)

    def _in_int8(self, x: Tensor, out: Tensor | None) -> Tensor:
        spans = chunks(len(x), MAX_OUTPUT_VALUES // len(self.codes))
        if out is None and len(spans) == 1:
            return self.int8_linear(x)
        out = x.new_empty(len(x), len(self.codes)) if out is None else out
        for tokens in spans:
            out[tokens] = self.int8_linear(x[tokens])
        return out

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        scheme = self.scheme
        has = QuantKernels.NONE if scheme.full_precision else self.quant_kernels
        x = x if self.smoothing is None else x * self.smoothing.to(x.dtype)
        x = F.pad(x, self.margins) if any(self.margins) else x
        if self.multiplies_int8:
            return self._in_int8(x, out)
        aligned = all(side % 16 == 0 for side in self.codes.shape)
        if scheme.format == "float8_e4m3fn" and QuantKernels.FLOAT8 in has and self.input_scale is not None and aligned:
            codes = import_kitchen().quantize_per_tensor_fp8(x.contiguous(), self.input_scale)
            y = torch._scaled_mm(
                codes, self.codes.view(codes.dtype).T, self.input_scale, self.scale.view(()), out_dtype=x.dtype
            )
        elif scheme.format == INT8 and QuantKernels.ASCEND_INT8 in has and x.itemsize == 2 and len(x):
            y = self._in_int8_on_ascend(x)
        elif QuantKernels.FLOAT4 in has and x.itemsize == 2 and (tiles := self._swizzled()) is not None:
            y = self._in_four_bits(x, tiles)
        else:
            return matmul(rotate(x, scheme.group), self._scaled(x.dtype), self.bias, out)
        y = y if self.bias is None else y.add_(self.bias)
        return y if out is None else out.copy_(y)

    def _in_int8_on_ascend(self, x: Tensor) -> Tensor:
        """Quantise each token and multiply. The caller adds the bias, which the operator does not take in float16."""
        torch_npu = importlib.import_module("torch_npu")
        codes, scales = torch_npu.npu_dynamic_quant(rotate(x, self.scheme.group).contiguous())
        weight = self.codes.contiguous().T
        return torch_npu.npu_quant_matmul(
            codes, weight, self.scale.view(-1), pertoken_scale=scales, output_dtype=x.dtype
        )

    def _in_four_bits(self, x: Tensor, tiles: Tensor) -> Tensor:
        scale = self.input_scale
        if scale is None:
            scale = (torch.linalg.vector_norm(x, math.inf).float() / NVFP4_RANGE).clamp_(min=1e-12)
        codes, input_tiles = import_kitchen().quantize_nvfp4(x.contiguous(), scale, pad_16x=True)
        y = import_kitchen().scaled_mm_nvfp4(
            codes, self.codes, scale, self.scale.view(()), input_tiles, tiles, None, x.dtype
        )
        return y[: len(x)]
