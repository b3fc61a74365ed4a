"""MXFP8 weights: float8 E4M3, with a power of two as the scale of each block of 32."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...runtime.devices import QuantKernels
from .linear import Read, Rows, Shard, import_kitchen
from .schemes import FLOAT8_E4M3, Scheme, StoredLayer
from .tiled_scales import TiledScalesLinear

EXPONENT_BIAS = 127
QUANTISE = "quantize_mxfp8"  # for the activations; the matmul is torch's


@dataclass(frozen=True, kw_only=True)
class MXFP8Linear(TiledScalesLinear):
    names: ClassVar[tuple[str, ...]] = ("mxfp8",)
    block: ClassVar[int] = 32

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        scales = layer.tensors.get("weight_scale")
        if layer.weight.dtype != torch.float8_e4m3fn or layer.weight.shape[1] % cls.block:
            return None
        if scales is None or scales.dtype.itemsize != 1 or layer.options.get("convrot"):
            return None
        return Scheme(group=1, byte_tensors=("weight", "weight_scale"), **layer.common_fields())

    @classmethod
    def _read_scales(cls, scheme: Scheme, read: Read, shard: Shard) -> dict[str, Any]:
        return {"scale": torch.ones(1, 1), **cls._read_tiles(read, shard)}

    @classmethod
    def kernels_to_try(cls, scheme: Scheme, quant_kernels: QuantKernels) -> tuple[str, ...]:
        return (QUANTISE,) if QuantKernels.FLOAT4 in quant_kernels else ()  # both need Blackwell's tensor cores

    @classmethod
    def sample_tensor(cls, scheme: Scheme, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if name == "weight":
            return torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        return torch.randint(EXPONENT_BIAS - 6, EXPONENT_BIAS - 2, shape, generator=generator, dtype=torch.uint8)

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        values = self._decode_bytes(self.codes[rows], FLOAT8_E4M3).unflatten(1, (-1, self.block))
        scales = self._block_scales(rows).float().sub_(EXPONENT_BIAS).exp2_()
        torch.mul(values, scales, out=out.view(values.shape))

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        if not self._trusts(QUANTISE) or x.itemsize != 2 or not len(x) or self.skipped_rows or len(self.codes) % 16:
            return None
        codes, input_tiles = import_kitchen().quantize_mxfp8(x.contiguous(), pad_32x=True)
        weight = self.codes.view(codes.dtype).T
        y = torch._scaled_mm(codes, weight, input_tiles, self._swizzled_scales(input_tiles.dtype), out_dtype=x.dtype)
        return self._finish(y[: len(x)], out)
