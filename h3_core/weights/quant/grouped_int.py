"""W4A8 and W6A8: ConvRot weights of 4 or 6 bits, with a scale for each small group of inputs.

A code's level, times its group's scale, rounds to an int8. From there the layer is an int8 one, with a scale for each
row. A row holds the low four bits of all its codes, two to a byte. With 6 bits, their top bits follow, four to a byte.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.devices import QuantKernels, import_kitchen_backend
from .bits import bit_fields
from .int8 import Int8Linear
from .linear import Place, Read, Rows, Shard, import_kitchen
from .schemes import FLOAT8_E4M3, Scheme, StoredLayer

BITS = {"asym_w4a8_int8": 4, "w6a8_int8": 6}
LINEAR = "w4a8_int8_linear"  # it takes 6 bits too, in newer versions
# No public function gives the int8 matrix, which is needed where the input arrives already rounded.
UNPACK = "_dequant_int4_grouped_to_int8"
KERNEL_CONVROT_GROUP = 256  # with any other, comfy-kitchen's layer falls back to plain torch
KERNEL_COLUMNS = 32  # its kernels read this many codes at once


@dataclass(frozen=True, kw_only=True)
class GroupedScheme(Scheme):
    group_size: int  # inputs that share a scale
    has_codebook: bool  # the levels are listed, rather than evenly spaced

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def has_float8_scales(self) -> bool:
        return "weight_s_rel" in self.byte_tensors

    @property
    def rounds_input_to_int8(self) -> bool:
        return not self.full_precision and not self.smoothed


@dataclass(frozen=True, kw_only=True)
class GroupedIntLinear(Int8Linear):
    names: ClassVar[tuple[str, ...]] = tuple(BITS)

    scheme: GroupedScheme
    group_scales: Tensor  # float8 as bytes, or float32: [outputs, groups]
    codebook: Tensor | None  # float32: the level of each code

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        values_per_byte = Fraction(8, BITS[layer.format])
        outputs, row_bytes = layer.weight.shape
        inputs = int(row_bytes * values_per_byte)
        group = layer.convrot_group(inputs)
        scales = layer.tensors.get("weight_s_rel")
        if layer.weight.dtype != torch.int8 or group is None or scales is None or len(scales.shape) != 2:
            return None
        # The size of the groups is taken from the shapes. A converter may leave the option out, or stale.
        groups = scales.shape[1]
        if not groups or inputs % groups or layer.shape_of("weight_s_channel") != (outputs,):
            return None
        if scales.dtype not in (torch.float8_e4m3fn, torch.uint8, torch.float32):
            return None
        return GroupedScheme(
            group=group,
            values_per_byte=values_per_byte,
            byte_tensors=("weight", "weight_s_rel") if scales.dtype.itemsize == 1 else ("weight",),
            group_size=inputs // groups,
            has_codebook="weight_codebook" in layer.tensors,
            **layer.common_fields(),
        )

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return math.lcm(scheme.group, cast(GroupedScheme, scheme).group_size, KERNEL_COLUMNS)

    @classmethod
    def _read_codes(cls, scheme: Scheme, read: Read, shard: Shard) -> Tensor:
        if BITS[scheme.format] == 4 or shard.columns == slice(0, shard.inputs):
            return super()._read_codes(scheme, read, shard)
        rows = read("weight", shard.outputs, shard.inputs // scheme.values_per_byte)[shard.rows]
        low, top = rows.tensor_split([shard.inputs // 2], dim=1)
        return torch.cat((low[:, shard.columns_in(2)], top[:, shard.columns_in(4)]), dim=1)

    @classmethod
    def _read_scales(cls, scheme: Scheme, read: Read, shard: Shard) -> dict[str, Any]:
        assert isinstance(scheme, GroupedScheme)
        scales = read("weight_s_rel", shard.outputs, shard.inputs // scheme.group_size)
        scales = scales.view(torch.uint8) if scheme.has_float8_scales else scales
        return {
            "scale": read("weight_s_channel", shard.outputs)[shard.rows, None].float(),
            "group_scales": scales[shard.rows, shard.columns_in(scheme.group_size)],
            "codebook": read("weight_codebook", 2**scheme.bits).float() if scheme.has_codebook else None,
        }

    @classmethod
    def can_join(cls, scheme: Scheme, quant_kernels: QuantKernels, of_one_layer: bool) -> bool:
        have_the_same_levels = of_one_layer or not cast(GroupedScheme, scheme).has_codebook
        return have_the_same_levels and super().can_join(scheme, quant_kernels, of_one_layer)

    @classmethod
    def joined(cls, parts: Sequence[GroupedIntLinear], place: Place) -> GroupedIntLinear:
        layer = super().joined(parts, place)
        codebook = None if layer.codebook is None else place(layer.codebook)
        return replace(layer, group_scales=place(*(part.group_scales for part in parts)), codebook=codebook)

    @classmethod
    def kernels_to_try(cls, scheme: Scheme, quant_kernels: QuantKernels) -> tuple[str, ...]:
        return (LINEAR, UNPACK) if scheme.group == KERNEL_CONVROT_GROUP else (UNPACK,)

    @classmethod
    def sample_tensor(cls, scheme: Scheme, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        assert isinstance(scheme, GroupedScheme)
        highest_level = 2 ** (scheme.bits - 1)
        if name == "weight_codebook":
            return highest_level * torch.linspace(-1, 1, shape[0]) ** 3
        if name == "weight_s_rel":
            scales = (1 + torch.rand(shape, generator=generator)) * 64 / highest_level
            return scales.to(torch.float8_e4m3fn) if scheme.has_float8_scales else scales
        return super().sample_tensor(scheme, name, shape, generator)

    def int8_weight(self) -> Tensor:
        if not self._trusts(UNPACK):
            return super().int8_weight()
        unpack = import_kitchen_backend()._dequant_int4_grouped_to_int8
        return unpack(self.codes, self._scales_for_kernels(), self.codebook, self.scheme.group_size)

    def int8_linear(self, x: Tensor, **fused: Any) -> Tensor:
        if not self._trusts(LINEAR) or not fused.keys() <= _parameters_of(import_kitchen().w4a8_int8_linear):
            return super().int8_linear(x, **fused)
        return import_kitchen().w4a8_int8_linear(
            x.contiguous(),
            self.codes,
            self._scales_for_kernels(),
            self.scale.view(-1),
            codebook=self.codebook,
            bias=self.bias,
            group_size=self.scheme.group_size,
            convrot_groupsize=self.scheme.group,
            out_dtype=x.dtype,
            **fused,
        )

    def _scales_for_kernels(self) -> Tensor:
        return self.group_scales.view(torch.float8_e4m3fn) if self.scheme.has_float8_scales else self.group_scales

    def _integers(self, rows: Rows) -> Tensor:
        low, top = self.codes[rows].tensor_split([self.inputs // 2], dim=1)
        codes = bit_fields(low, 4)
        if self.scheme.bits == 6:
            codes.add_(bit_fields(top, 2), alpha=16)
        if self.codebook is None:
            levels = codes.float().sub_(2 ** (self.scheme.bits - 1))
        else:
            levels = F.embedding(codes.int(), self.codebook[:, None]).squeeze(-1)
        scales = self.group_scales[rows]
        scales = self._decode_bytes(scales, FLOAT8_E4M3) if self.scheme.has_float8_scales else scales
        levels.unflatten(1, (-1, self.scheme.group_size)).mul_(scales[..., None])
        return levels.round_().clamp_(-127, 127)


@functools.cache
def _parameters_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
