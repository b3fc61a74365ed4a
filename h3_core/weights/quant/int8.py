"""int8 weights, with one scale for the layer or one for each row, and optionally ConvRot."""

import importlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...ops.convrot import rotate
from ...runtime.devices import QuantKernels
from ...runtime.memory import chunks
from ..safetensors_file import Stored
from .linear import Decoder, QuantisedLinear, Rows, import_kitchen
from .schemes import SCALAR_SHAPES

CONVROT_GROUP_SIZES = (4, 16, 64, 256, 1024, 4096)
MAX_OUTPUT_VALUES = 2**31 - 1  # of one matmul, so that no 32-bit offset can overflow


@dataclass(frozen=True, kw_only=True)
class Int8Linear(QuantisedLinear):
    @staticmethod
    def fits(weight: Stored, scale: Stored | None, group: Any) -> bool:
        rows, columns = weight.shape
        group_fits = group in (1, *CONVROT_GROUP_SIZES) and columns % group == 0
        return group_fits and scale is not None and scale.shape in (*SCALAR_SHAPES, (rows, 1), (rows,))

    @property
    def takes_input_as_is(self) -> bool:
        """Whether comfy-kitchen's kernel gets the input unchanged, so that work before the layer can fuse with it."""
        uses_kernel = QuantKernels.INT8 in self.quant_kernels and not self.scheme.full_precision
        return uses_kernel and self.smoothing is None and not any(self.margins)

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

    def _decoder(self, rows: Rows) -> Decoder:
        return lambda codes, slab: codes

    def _with_kernel(self, x: Tensor, out: Tensor | None) -> Tensor | None:
        if QuantKernels.INT8 in self.quant_kernels:
            return self._with_kitchen(x, out)
        if QuantKernels.ASCEND_INT8 in self.quant_kernels and x.itemsize == 2 and len(x):
            return self._finish(self._on_ascend(x), out)  # the operator takes no bias in float16
        return None

    def _with_kitchen(self, x: Tensor, out: Tensor | None) -> Tensor:
        spans = chunks(len(x), MAX_OUTPUT_VALUES // len(self.codes))
        if out is None and len(spans) == 1:
            return self.int8_linear(x)
        out = x.new_empty(len(x), len(self.codes)) if out is None else out
        for tokens in spans:
            out[tokens] = self.int8_linear(x[tokens])
        return out

    def _on_ascend(self, x: Tensor) -> Tensor:
        torch_npu = importlib.import_module("torch_npu")
        codes, scales = torch_npu.npu_dynamic_quant(rotate(x, self.scheme.group).contiguous())
        weight = self.codes.contiguous().T
        return torch_npu.npu_quant_matmul(
            codes, weight, self.scale.view(-1), pertoken_scale=scales, output_dtype=x.dtype
        )
