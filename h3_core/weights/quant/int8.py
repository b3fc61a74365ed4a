"""int8 weights, with one scale for the layer or one for each row, and optionally ConvRot.

The formats that pack integers into fewer bits are subclasses. They unpack to int8, and from there work alike.
"""

import importlib
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...ops.convrot import rotate
from ...runtime.devices import QuantKernels
from ...runtime.memory import chunks
from .linear import QuantisedLinear, Rows, import_kitchen
from .schemes import INT8, Scheme, StoredLayer

MAX_OUTPUT_VALUES = 2**31 - 1  # of one matmul, so that no 32-bit offset can overflow


@dataclass(frozen=True, kw_only=True)
class Int8Linear(QuantisedLinear):
    names: ClassVar[tuple[str, ...]] = (INT8,)

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        group = layer.convrot_group(layer.weight.shape[1]) if layer.options.get("convrot") else 1
        if layer.weight.dtype != torch.int8 or group is None or not layer.has_scale_for_layer_or_rows():
            return None
        return Scheme(group=group, **layer.common_fields())

    @classmethod
    def can_join(cls, scheme: Scheme, quant_kernels: QuantKernels, of_one_layer: bool) -> bool:
        """One matrix rounds its input only once."""
        return bool(quant_kernels & (QuantKernels.INT8 | QuantKernels.ASCEND_INT8)) and not scheme.smoothed

    @property
    def takes_input_as_is(self) -> bool:
        """Whether comfy-kitchen's kernel gets the input unchanged, so that work before the layer can fuse with it."""
        return QuantKernels.INT8 in self.quant_kernels and self.scheme.rounds_input_to_int8 and not any(self.margins)

    @property
    def folds_norm_and_residual(self) -> bool:
        """Whether `int8_linear` also takes an RMS norm for its input and a residual for its output."""
        return self.takes_input_as_is and QuantKernels.FOLDING in self.quant_kernels

    def int8_weight(self) -> Tensor:
        """Return the whole matrix as int8, before its `scale`. A packed format unpacks it anew for each call."""
        if self.scheme.values_per_byte == 1:
            return self.codes
        weight = self.codes.new_empty(len(self.codes), self.inputs, dtype=torch.int8)
        for slab, out in self._slabs(slice(None), weight):
            out.copy_(self._integers(slab))
        return weight

    def unrotated(self) -> "Int8Linear":
        """Return the plain int8 layer that does what this one does after rotating its input."""
        scheme = Scheme(INT8, 1, full_precision=False, scale=self.scheme.scale, input_scale=None, smoothed=False)
        return Int8Linear(
            scheme=scheme,
            codes=self.int8_weight(),
            scale=self.scale,
            input_scale=None,
            smoothing=None,
            margins=(0, 0),
            bias=self.bias,
            quant_kernels=self.quant_kernels,
        )

    def int8_linear(self, x: Tensor, **fused: Any) -> Tensor:
        """Call comfy-kitchen's int8 kernel. `fused` are its arguments for work that it does in the same pass."""
        rotation = {"convrot": True, "convrot_groupsize": self.scheme.group} if self.scheme.group > 1 else {}
        # The scale is flat because the kernel for NVIDIA cards cannot expand a single one that has two axes.
        weight, scale = self.int8_weight(), self.scale.view(-1)
        return import_kitchen().int8_linear(x.contiguous(), weight, scale, self.bias, x.dtype, **rotation, **fused)

    def _integers(self, rows: Rows) -> Tensor:
        """Return some rows as whole numbers from -128 to 127, in any dtype."""
        return self.codes[rows]

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        torch.mul(self._integers(rows), self._row_scales(rows), out=out)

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
        weight = self.int8_weight().contiguous().T
        return torch_npu.npu_quant_matmul(
            codes, weight, self.scale.view(-1), pertoken_scale=scales, output_dtype=x.dtype
        )
