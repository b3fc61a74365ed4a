"""NVFP4 weights: two 4-bit floats in a byte, a float8 scale for each block of 16, and one scale for the layer."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...runtime.devices import QuantKernels
from .linear import Read, Rows, Shard, import_kitchen
from .schemes import FLOAT8_E4M3, NVFP4, Scheme, StoredLayer
from .tiled_scales import TiledScalesLinear

LARGEST = 448 * 6  # the largest block scale times the largest value


@dataclass(frozen=True, kw_only=True)
class NVFP4Linear(TiledScalesLinear):
    names: ClassVar[tuple[str, ...]] = (NVFP4,)
    block: ClassVar[int] = 16

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        scales = layer.tensors.get("weight_scale")
        if layer.weight.dtype != torch.uint8 or 2 * layer.weight.shape[1] % cls.block or layer.options.get("convrot"):
            return None
        if scales is None or scales.dtype.itemsize != 1:
            return None
        byte_tensors = ("weight", "weight_scale")
        return Scheme(group=1, values_per_byte=Fraction(2), byte_tensors=byte_tensors, **layer.common_fields())

    @classmethod
    def _read_scales(cls, scheme: Scheme, read: Read, shard: Shard) -> dict[str, Any]:
        return {"scale": read("weight_scale_2").view(1, 1).float(), **cls._read_tiles(read, shard)}

    @property
    def _suits_kernels(self) -> bool:
        return not self.skipped_rows and len(self.codes) % 16 == 0 and self.codes.shape[1] % 32 == 0

    def _dequantised(self, dtype: torch.dtype, rows: Rows = slice(None)) -> Tensor:
        if QuantKernels.UNPACK in self.quant_kernels and isinstance(rows, slice) and self._suits_kernels:
            scales = self.scale.view(()), self._swizzled_scales(torch.float8_e4m3fn)
            return import_kitchen().dequantize_nvfp4(self.codes.contiguous(), *scales, dtype)[rows]
        return super()._dequantised(dtype, rows)

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        values = self._decode_bytes(self.codes[rows], NVFP4)
        values.unflatten(-1, (-1, self.block)).mul_(self._decode_bytes(self._block_scales(rows), FLOAT8_E4M3))
        torch.mul(values, self.scale, out=out)

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        if QuantKernels.FLOAT4 not in self.quant_kernels or x.itemsize != 2 or not self._suits_kernels:
            return None
        input_scale = self.input_scale
        if input_scale is None:
            input_scale = (torch.linalg.vector_norm(x, math.inf).float() / LARGEST).clamp_(min=1e-12)
        kitchen = import_kitchen()
        codes, input_tiles = kitchen.quantize_nvfp4(x.contiguous(), input_scale, pad_16x=True)
        tiles = self._swizzled_scales(torch.float8_e4m3fn)
        y = kitchen.scaled_mm_nvfp4(
            codes, self.codes, input_scale, self.scale.view(()), input_tiles, tiles, None, x.dtype
        )
        return self._finish(y[: len(x)], out)
