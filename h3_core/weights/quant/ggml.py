"""The quantised matrices of GGUF files. They have no low-precision matmul, so each call dequantises them."""

from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, cast

import torch
from torch import Tensor

from ..gguf_file import GGMLBlocks, block_sizes, dequantise_on_host
from .ggml_blocks import UNPACKERS
from .linear import QuantisedLinear, Rows
from .schemes import Scheme, StoredLayer

NAME = "gguf"


@dataclass(frozen=True, kw_only=True)
class GGMLScheme(Scheme):
    ggml_type: str
    block_values: int
    block_bytes: int

    @property
    def label(self) -> str:
        return self.ggml_type

    @property
    def drawback(self) -> str | None:
        if self.ggml_type in UNPACKERS:
            return None
        return "which are dequantised on the CPU at every use. A Q4_K or another K quantisation is far faster"


@dataclass(frozen=True, kw_only=True)
class GGMLLinear(QuantisedLinear):
    names: ClassVar[tuple[str, ...]] = (NAME,)
    slab_size: ClassVar[int] = 4

    scheme: GGMLScheme

    @classmethod
    def format_of_unmarked(cls, layer: StoredLayer) -> str | None:
        return NAME if isinstance(layer.weight, GGMLBlocks) else None

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        if not isinstance(layer.weight, GGMLBlocks) or "weight_scale" in layer.tensors:
            return None
        block_values, block_bytes = block_sizes(layer.weight.ggml_type)
        return GGMLScheme(
            group=1,
            values_per_byte=Fraction(block_values, block_bytes),
            ggml_type=layer.weight.ggml_type,
            block_values=block_values,
            block_bytes=block_bytes,
            **layer.common_fields(),
        )

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return cast(GGMLScheme, scheme).block_values

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        blocks = self.codes[rows].reshape(-1, self.scheme.block_bytes)
        if self.scheme.ggml_type not in UNPACKERS:
            out.copy_(dequantise_on_host(blocks, self.scheme.ggml_type).view(out.shape))
            return
        integers, scales, offsets = UNPACKERS[self.scheme.ggml_type](blocks)
        groups = integers.unflatten(1, (scales.shape[1], -1))
        if offsets is None:
            torch.mul(groups, scales[..., None], out=out.view(groups.shape))
        else:
            torch.addcmul(offsets[..., None], groups, scales[..., None], out=out.view(groups.shape))
