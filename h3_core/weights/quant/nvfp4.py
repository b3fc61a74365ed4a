"""NVFP4 weights: two 4-bit floats in a byte, a float8 scale for each block of 16, and one scale for the layer."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from ...runtime.devices import QuantKernels
from ..safetensors_file import Stored
from .linear import Decoder, QuantisedLinear, Read, Rows, import_kitchen
from .schemes import FLOAT8_E4M3, NVFP4, Scheme

BLOCK = 16  # inputs that share a scale
LARGEST = 448 * 6  # the largest block scale times the largest value
TILE_ROWS, TILE_COLUMNS = 128, 64  # of the weights whose block scales lie together


@dataclass(frozen=True, kw_only=True)
class NVFP4Linear(QuantisedLinear):
    values_per_byte: ClassVar[int] = 2
    byte_tensors: ClassVar[tuple[str, ...]] = ("weight", "weight_scale")

    tiles: Tensor  # the block scales as float8 bytes, [outputs / 128, inputs / 64, 32, 4, 4]
    skipped_rows: int  # of the first tile, which belong to another shard

    @staticmethod
    def fits(weight: Stored, scale: Stored | None, group: Any) -> bool:
        whole_blocks = weight.shape[1] % (BLOCK // 2) == 0
        return group == 1 and whole_blocks and scale is not None and scale.dtype.itemsize == 1

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return TILE_COLUMNS

    @classmethod
    def _read_scales(
        cls, scheme: Scheme, read: Read, inputs: int, outputs: int, rows: range, columns: range
    ) -> dict[str, Any]:
        # The block scales look row-major, but lie in tiles of 128 x 4, in the order that tensor cores read them.
        down, across = math.ceil(outputs / TILE_ROWS), math.ceil(inputs / TILE_COLUMNS)
        tiles = read("weight_scale", down * TILE_ROWS, across * 4).view(torch.uint8).view(down, across, 32, 4, 4)
        return {
            "scale": read("weight_scale_2").view(1, 1).float(),
            "tiles": tiles[_tiles_of(rows, TILE_ROWS), _tiles_of(columns, TILE_COLUMNS)],
            "skipped_rows": rows.start % TILE_ROWS,
        }

    @property
    def _suits_kernels(self) -> bool:
        return not self.skipped_rows and len(self.codes) % 16 == 0 and self.codes.shape[1] % 32 == 0

    def _swizzled_scales(self) -> Tensor:
        """Return the block scales as comfy-kitchen takes them."""
        return self.tiles.reshape(len(self.tiles) * TILE_ROWS, -1).view(torch.float8_e4m3fn)

    def _dequantised(self, dtype: torch.dtype, rows: Rows = slice(None)) -> Tensor:
        if QuantKernels.UNPACK in self.quant_kernels and isinstance(rows, slice) and self._suits_kernels:
            scales = self.scale.view(()), self._swizzled_scales()
            return import_kitchen().dequantize_nvfp4(self.codes.contiguous(), *scales, dtype)[rows]
        return super()._dequantised(dtype, rows)

    def _decoder(self, rows: Rows) -> Decoder:
        block_scales = rearrange(self.tiles, "r c low high i -> (r high low) (c i)")[self.skipped_rows :]
        block_scales = block_scales[: len(self.codes), : 2 * self.codes.shape[1] // BLOCK][rows]

        def decode(codes: Tensor, slab: slice) -> Tensor:
            values = self._decode_bytes(codes, NVFP4)
            values.unflatten(-1, (-1, BLOCK)).mul_(self._decode_bytes(block_scales[slab], FLOAT8_E4M3)[..., None])
            return values

        return decode

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        if QuantKernels.FLOAT4 not in self.quant_kernels or x.itemsize != 2 or not self._suits_kernels:
            return None
        input_scale = self.input_scale
        if input_scale is None:
            input_scale = (torch.linalg.vector_norm(x, math.inf).float() / LARGEST).clamp_(min=1e-12)
        kitchen = import_kitchen()
        codes, input_tiles = kitchen.quantize_nvfp4(x.contiguous(), input_scale, pad_16x=True)
        y = kitchen.scaled_mm_nvfp4(
            codes, self.codes, input_scale, self.scale.view(()), input_tiles, self._swizzled_scales(), None, x.dtype
        )
        return self._finish(y[: len(x)], out)


def _tiles_of(span: range, side: int) -> slice:
    """Return the tiles that a span of rows or columns touches."""
    return slice(span.start // side, math.ceil(span.stop / side))
