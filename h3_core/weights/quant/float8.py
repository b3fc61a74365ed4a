"""float8 weights, E4M3 or E5M2, with no scale, one for the layer, or one for each row."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...runtime.devices import QuantKernels
from .linear import QuantisedLinear, Rows, import_kitchen
from .minifloat import FLOAT8_DTYPES
from .schemes import FLOAT8_E4M3, SCALAR_SHAPES, Scheme, StoredLayer


@dataclass(frozen=True, kw_only=True)
class Float8Linear(QuantisedLinear):
    names: ClassVar[tuple[str, ...]] = tuple(FLOAT8_DTYPES)

    @classmethod
    def format_of_unmarked(cls, layer: StoredLayer) -> str | None:
        if "weight_scale_inv" in layer.tensors:  # it has a scale for each block
            return None
        return next((name for name, dtype in FLOAT8_DTYPES.items() if dtype == layer.weight.dtype), None)

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        scale_fits = "weight_scale" not in layer.tensors or layer.has_scale_for_layer_or_rows()
        if layer.weight.dtype != FLOAT8_DTYPES[layer.format] or not scale_fits or layer.options.get("convrot"):
            return None
        return Scheme(group=1, **layer.common_fields())

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        torch.mul(self._decode_bytes(self.codes[rows], self.scheme.format), self._row_scales(rows), out=out)

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        has_kernel = QuantKernels.FLOAT8 in self.quant_kernels and self.scheme.format == FLOAT8_E4M3
        has_one_scale = self.scheme.scale in (None, *SCALAR_SHAPES)
        if (
            not (has_kernel and has_one_scale)
            or self.input_scale is None
            or any(side % 16 for side in self.codes.shape)
        ):
            return None
        codes = import_kitchen().quantize_per_tensor_fp8(x.contiguous(), self.input_scale)
        weight = self.codes.view(codes.dtype).T
        y = torch._scaled_mm(codes, weight, self.input_scale, self.scale.view(()), out_dtype=x.dtype)
        return self._finish(y, out)
