"""float8 weights with a scale for each block of rows and columns, as in Qwen's own FP8 release.

The scales are called `weight_scale_inv`, though they multiply.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from .linear import QuantisedLinear, Read, Rows, Shard
from .schemes import FLOAT8_E4M3, Scheme, StoredLayer

NAME = "float8_blockwise"
USUAL_BLOCK_SIDE = 128


@dataclass(frozen=True, kw_only=True)
class BlockScheme(Scheme):
    block_rows: int
    block_columns: int


@dataclass(frozen=True, kw_only=True)
class BlockFloat8Linear(QuantisedLinear):
    names: ClassVar[tuple[str, ...]] = (NAME,)

    block_scales: Tensor  # float32, repeated for each row: [outputs, blocks of columns]

    @classmethod
    def format_of_unmarked(cls, layer: StoredLayer) -> str | None:
        return NAME if "weight_scale_inv" in layer.tensors else None

    @classmethod
    def scheme_of(cls, layer: StoredLayer) -> Scheme | None:
        blocks = layer.shape_of("weight_scale_inv")
        if layer.weight.dtype != torch.float8_e4m3fn or blocks is None or len(blocks) != 2:
            return None
        rows, columns = map(_block_side, layer.weight.shape, blocks)
        if rows is None or columns is None:
            return None
        return BlockScheme(group=1, block_rows=rows, block_columns=columns, **layer.common_fields())

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return cast(BlockScheme, scheme).block_columns

    @classmethod
    def _read_scales(cls, scheme: Scheme, read: Read, shard: Shard) -> dict[str, Any]:
        assert isinstance(scheme, BlockScheme)
        down, across = math.ceil(shard.outputs / scheme.block_rows), math.ceil(shard.inputs / scheme.block_columns)
        scales = read("weight_scale_inv", down, across).float()[:, shard.columns_in(scheme.block_columns)]
        by_row = scales[:, None].expand(-1, scheme.block_rows, -1).flatten(0, 1)
        return {"scale": torch.ones(1, 1), "block_scales": by_row[shard.rows].contiguous()}

    def _dequantise(self, rows: Rows, out: Tensor) -> None:
        scales = self.block_scales[rows][..., None].expand(-1, -1, self._column_unit(self.scheme)).flatten(1)
        torch.mul(self._decode_bytes(self.codes[rows], FLOAT8_E4M3), scales[:, : self.inputs], out=out)


def _block_side(length: int, blocks: int) -> int | None:
    """Return the side of the blocks along one axis. Only with the usual side may the last block be partial."""
    if blocks == math.ceil(length / USUAL_BLOCK_SIDE):
        return USUAL_BLOCK_SIDE
    return length // blocks if blocks and length % blocks == 0 else None
