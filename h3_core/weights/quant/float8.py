"""float8 weights, E4M3 or E5M2, with at most one scale for the layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runtime.devices import QuantKernels
from ..safetensors_file import Stored
from .linear import Decoder, QuantisedLinear, Rows, import_kitchen
from .schemes import FLOAT8_E4M3, SCALAR_SHAPES


@dataclass(frozen=True, kw_only=True)
class Float8Linear(QuantisedLinear):
    @staticmethod
    def fits(weight: Stored, scale: Stored | None, group: Any) -> bool:
        return group == 1 and (scale is None or scale.shape in SCALAR_SHAPES)

    def _decoder(self, rows: Rows) -> Decoder:
        return lambda codes, slab: self._decode_bytes(codes, self.scheme.format)

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        has_kernel = QuantKernels.FLOAT8 in self.quant_kernels and self.scheme.format == FLOAT8_E4M3
        if not has_kernel or self.input_scale is None or any(side % 16 for side in self.codes.shape):
            return None
        codes = import_kitchen().quantize_per_tensor_fp8(x.contiguous(), self.input_scale)
        weight = self.codes.view(codes.dtype).T
        y = torch._scaled_mm(codes, weight, self.input_scale, self.scale.view(()), out_dtype=x.dtype)
        return self._finish(y, out)
