"""Unpacking numbers that share a byte."""

import torch
from torch import Tensor


def bit_fields(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """Split each byte of [..., n] into numbers of `bits` bits, the lowest first: uint8 [..., n * 8 / bits].

    The bytes are taken in runs. The lowest numbers of a run's bytes come first, then their next, and so on.
    """
    runs = packed.view(torch.uint8).unflatten(-1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (runs >> shifts).bitwise_and_(2**bits - 1).flatten(-3)
