"""Decoding float8 and NVFP4 bytes on devices that have neither type, by a table or by arithmetic.

Both give the same float32 values. A table takes fewer passes over memory, but gathering one or two values at a time
does not suit an NPU, so each accelerator times the two.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .schemes import FLOAT8_E4M3, FLOAT8_E5M2, NVFP4

NVFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FLOAT8_DTYPES = {FLOAT8_E4M3: torch.float8_e4m3fn, FLOAT8_E5M2: torch.float8_e5m2}
FLOAT8_BITS = {FLOAT8_E4M3: (4, 3), FLOAT8_E5M2: (5, 2)}  # of the exponent and of the mantissa


def looked_up(codes: Tensor, format: str) -> Tensor:
    """Decode bytes [..., n] to [..., n] values of float8, or [..., 2 n] of NVFP4."""
    return F.embedding(codes.int(), _byte_values(format, codes.device)).flatten(-2)


@functools.cache
def _byte_values(format: str, device: torch.device) -> Tensor:
    """Tabulate what each byte stands for, [256, values in a byte]."""
    codes = torch.arange(256)
    if format != NVFP4:
        return codes.to(torch.uint8).view(FLOAT8_DTYPES[format]).float()[:, None].to(device)
    nibbles = torch.tensor(NVFP4_VALUES + tuple(-value for value in NVFP4_VALUES))
    return torch.stack((nibbles[codes // 16], nibbles[codes % 16]), dim=1).to(device)  # the high nibble comes first


def computed(codes: Tensor, format: str) -> Tensor:
    """Do what `looked_up` does with element-wise arithmetic alone. The codes of NaN and infinity come out finite."""
    if format != NVFP4:
        return _float8(codes.float(), *FLOAT8_BITS[format])
    nibbles = torch.stack(_divmod_(codes.half(), 16), dim=-1).flatten(-2)
    negative, index = _divmod_(nibbles, 8)
    # NVFP4_VALUES rises by 0.5, then by 1, then by 2, so it is the greatest of three straight lines.
    magnitude = torch.maximum(index / 2, index - 2)
    magnitude = torch.maximum(magnitude, index.mul_(2).sub_(8))
    return magnitude.addcmul_(magnitude, negative, value=-2).float()


def _float8(codes: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    negative, codes = _divmod_(codes, 128)
    exponent, mantissa = _divmod_(codes, 2**mantissa_bits)
    mantissa.add_(exponent.clamp(max=1), alpha=2**mantissa_bits)  # the leading 1, which subnormal numbers lack
    bias = 2 ** (exponent_bits - 1) - 1
    magnitude = mantissa.mul_(exponent.clamp_(min=1).sub_(bias + mantissa_bits).exp2_())
    return magnitude.addcmul_(magnitude, negative, value=-2)


def _divmod_(x: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Divide whole numbers, held as floats, by a power of two. `x` becomes the remainder."""
    quotient = (x * (1 / divisor)).floor_()
    return quotient, x.sub_(quotient, alpha=divisor)
