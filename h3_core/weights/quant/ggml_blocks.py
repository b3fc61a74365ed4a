"""GGML's block formats, unpacked with operations that every device has.

In each, a block holds small integers, and a scale for each group of them. A value is its integer times its group's
scale, plus the group's offset if the format has one. Each function here takes bytes [blocks, bytes in a block].
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bits import bit_fields

# What the 16 codes of IQ4_NL and IQ4_XS stand for.
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Unpacked(NamedTuple):
    integers: Tensor  # [blocks, values in a block]
    scales: Tensor  # float32, [blocks, groups in a block]
    offsets: Tensor | None = None  # the same shape


def _float16(two_bytes: Tensor) -> Tensor:
    return two_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _centred(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8).sub_(zero)


def _joined(low: Tensor, high: Tensor, low_bits: int = 4) -> Tensor:
    """Put `high` above the bits of `low`, in place."""
    return low.add_(high, alpha=2**low_bits)


@functools.cache
def _levels_table(device: torch.device) -> Tensor:
    return torch.tensor(NONLINEAR_LEVELS, dtype=torch.float16)[:, None].to(device)


def _nonlinear(codes: Tensor) -> Tensor:
    return F.embedding(codes.int(), _levels_table(codes.device)).squeeze(-1)


def _q8_0(blocks: Tensor) -> Unpacked:
    scale, codes = blocks.split([2, 32], dim=1)
    return Unpacked(codes.view(torch.int8), _float16(scale))


def _q4_0(blocks: Tensor) -> Unpacked:
    scale, codes = blocks.split([2, 16], dim=1)
    return Unpacked(_centred(bit_fields(codes, 4, run=16), 8), _float16(scale))


def _q4_1(blocks: Tensor) -> Unpacked:
    scale, offset, codes = blocks.split([2, 2, 16], dim=1)
    return Unpacked(bit_fields(codes, 4, run=16), _float16(scale), _float16(offset))


def _q5_0(blocks: Tensor) -> Unpacked:
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    return Unpacked(_centred(_joined(bit_fields(low, 4, run=16), bit_fields(high, 1)), 16), _float16(scale))


def _q5_1(blocks: Tensor) -> Unpacked:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], dim=1)
    return Unpacked(_joined(bit_fields(low, 4, run=16), bit_fields(high, 1)), _float16(scale), _float16(offset))


def _iq4_nl(blocks: Tensor) -> Unpacked:
    scale, codes = blocks.split([2, 16], dim=1)
    return Unpacked(_nonlinear(bit_fields(codes, 4, run=16)), _float16(scale))


# The rest have blocks of 256 values. Their groups' scales and offsets are integers too, with a unit for the block.


def _q2_k(blocks: Tensor) -> Unpacked:
    groups, codes, scale_unit, offset_unit = blocks.split([16, 64, 2, 2], dim=1)
    scales, offsets = bit_fields(groups, 4, run=16).chunk(2, dim=1)
    return Unpacked(bit_fields(codes, 2, run=32), scales * _float16(scale_unit), offsets * -_float16(offset_unit))


def _q3_k(blocks: Tensor) -> Unpacked:
    high, low, scales_low, scales_high, unit = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = _joined(bit_fields(low, 2, run=32), bit_fields(high, 1, run=32), low_bits=2)
    scales = _joined(bit_fields(scales_low, 4, run=8), bit_fields(scales_high, 2, run=4))
    return Unpacked(_centred(codes, 4), _centred(scales, 32) * _float16(unit))


def _with_six_bit_groups(codes: Tensor, head: Tensor) -> Unpacked:
    """Add the 8 scales and 8 offsets that Q4_K and Q5_K keep in a block's first 16 bytes.

    The first four of each have a byte to themselves. The top two bits of those bytes complete the last four.
    """
    scale_unit, offset_unit, scale_bytes, offset_bytes, shared = head.split([2, 2, 4, 4, 4], dim=1)
    scales_low, offsets_low = bit_fields(shared, 4, run=4).chunk(2, dim=1)
    scales = torch.cat((scale_bytes & 63, _joined(scales_low, scale_bytes >> 6)), dim=1)
    offsets = torch.cat((offset_bytes & 63, _joined(offsets_low, offset_bytes >> 6)), dim=1)
    return Unpacked(codes, scales * _float16(scale_unit), offsets * -_float16(offset_unit))


def _q4_k(blocks: Tensor) -> Unpacked:
    head, codes = blocks.split([16, 128], dim=1)
    return _with_six_bit_groups(bit_fields(codes, 4, run=32), head)


def _q5_k(blocks: Tensor) -> Unpacked:
    head, high, low = blocks.split([16, 32, 128], dim=1)
    return _with_six_bit_groups(_joined(bit_fields(low, 4, run=32), bit_fields(high, 1, run=32)), head)


def _q6_k(blocks: Tensor) -> Unpacked:
    low, high, scales, unit = blocks.split([128, 64, 16, 2], dim=1)
    codes = _joined(bit_fields(low, 4, run=64), bit_fields(high, 2, run=32))
    return Unpacked(_centred(codes, 32), scales.view(torch.int8) * _float16(unit))


def _iq4_xs(blocks: Tensor) -> Unpacked:
    unit, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = _joined(bit_fields(scales_low, 4), bit_fields(scales_high, 2))
    return Unpacked(_nonlinear(bit_fields(codes, 4, run=16)), _centred(scales, 32) * _float16(unit))


UNPACKERS: dict[str, Callable[[Tensor], Unpacked]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q5_1": _q5_1,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_1": _q4_1,
    "Q4_0": _q4_0,
    "IQ4_XS": _iq4_xs,
    "IQ4_NL": _iq4_nl,
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
}
