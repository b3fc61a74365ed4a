"""W4A4: ConvRot weights of 4 bits in two's complement, two to a byte, with a scale for each row.

comfy-kitchen's kernel rounds the activations to 4 bits too, unless the file asks for 8. A device without it unpacks
the weights to int8.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...runtime.devices import QuantKernels
from .bits import bit_fields
from .int8 import Int8Linear
from .linear import Rows, import_kitchen
from .schemes import Scheme, StoredLayer

LINEAR = "convrot_w4a4_linear"
KERNEL_COLUMNS = 64  # it reads this many codes at once


@dataclass(frozen=True, kw_only=True)
class Int4Scheme(Scheme):
    linear_dtype: str  # what the activations are rounded to: int4 or int8


@dataclass(frozen=True, kw_only=True)
class Int4Linear(Int8Linear):
    names: ClassVar[tuple[str, ...]] = ("convrot_w4a4",)

    scheme: Int4Scheme

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        outputs, row_bytes = layer.weight.shape
        group = layer.convrot_group(2 * row_bytes)
        linear_dtype = layer.options.get("linear_dtype", "int4")
        has_row_scales = layer.shape_of("weight_scale") in ((outputs,), (outputs, 1))
        if layer.weight.dtype != torch.int8 or not group or not has_row_scales or linear_dtype not in ("int4", "int8"):
            return None
        return Int4Scheme(group=group, values_per_byte=Fraction(2), linear_dtype=linear_dtype, **layer.common_fields())

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return math.lcm(scheme.group, KERNEL_COLUMNS)

    @classmethod
    def kernels_to_try(cls, scheme: Scheme, quant_kernels: QuantKernels) -> tuple[str, ...]:
        return (LINEAR,)

    def int8_linear(self, x: Tensor, **fused: Any) -> Tensor:
        if fused or not self._trusts(LINEAR) or self.inputs % KERNEL_COLUMNS:
            return super().int8_linear(x, **fused)
        return import_kitchen().convrot_w4a4_linear(
            x.contiguous(),
            self.codes,
            self.scale.view(-1),
            self.bias,
            convrot_groupsize=self.scheme.group,
            linear_dtype=self.scheme.linear_dtype,
        )

    def _integers(self, rows: Rows) -> Tensor:
        return bit_fields(self.codes[rows], 4).view(torch.int8).bitwise_xor_(8).sub_(8)  # this extends the sign
