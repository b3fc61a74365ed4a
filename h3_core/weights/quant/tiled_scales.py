"""What NVFP4 and MXFP8 share: a one-byte scale for each short block of a row, stored in tiles for tensor cores.

The stored matrix of scales looks row-major. But it is a grid of tiles, each with 128 rows of 4 scales.
"""

import math
from abc import ABC
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from .linear import QuantisedLinear, Read, Rows, Shard
from .schemes import Scheme

TILE_ROWS, TILE_BLOCKS = 128, 4


@dataclass(frozen=True, kw_only=True)
class TiledScalesLinear(QuantisedLinear, ABC):
    block: ClassVar[int]  # inputs that share a scale

    tiles: Tensor  # the block scales as bytes, [tiles down, tiles across, 32, 4, 4]
    skipped_rows: int  # of the first tile, which belong to another shard

    @classmethod
    def _column_unit(cls, scheme: Scheme) -> int:
        return TILE_BLOCKS * cls.block

    @classmethod
    def _read_tiles(cls, read: Read, shard: Shard) -> dict[str, Any]:
        """Return the fields `tiles` and `skipped_rows`."""
        tile_columns = TILE_BLOCKS * cls.block
        down, across = math.ceil(shard.outputs / TILE_ROWS), math.ceil(shard.inputs / tile_columns)
        scales = read("weight_scale", down * TILE_ROWS, across * TILE_BLOCKS)
        tiles = scales.view(torch.uint8).view(down, across, 32, 4, TILE_BLOCKS)
        return {
            "tiles": tiles[_tiles_of(shard.rows.start, shard.rows.stop), shard.columns_in(tile_columns)],
            "skipped_rows": shard.rows.start % TILE_ROWS,
        }

    def _swizzled_scales(self, dtype: torch.dtype) -> Tensor:
        """Return the block scales as kernels take them."""
        return self.tiles.reshape(len(self.tiles) * TILE_ROWS, -1).view(dtype)

    def _block_scales(self, rows: Rows) -> Tensor:
        """Return the bytes of some rows' scales, [rows, blocks, 1]."""
        tiles = self.tiles
        if isinstance(rows, Tensor):
            rows = rows + self.skipped_rows
        else:  # only the tiles of these rows are put in order
            start, stop = rows.start + self.skipped_rows, rows.stop + self.skipped_rows
            tiles = tiles[_tiles_of(start, stop)]
            rows = slice(start % TILE_ROWS, start % TILE_ROWS + stop - start)
        scales = rearrange(tiles, "r c low high i -> (r high low) (c i)")
        return scales[rows, : self.inputs // self.block, None]


def _tiles_of(first_row: int, stop_row: int) -> slice:
    return slice(first_row // TILE_ROWS, math.ceil(stop_row / TILE_ROWS))
