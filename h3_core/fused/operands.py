"""What the operations know about each row: where it lies, and which modulation it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """Consecutive rows that share their modulation, or under a mask each have a level of their own."""

    rows: slice
    level: int | Tensor
    modality: int


@dataclass(frozen=True)
class Bands:
    """The same twice: torch goes run by run, and a kernel looks each row up."""

    runs: Sequence[Run]
    index: Tensor  # [rows, (level, modality)]

    @staticmethod
    def of(runs: Sequence[Run], device: torch.device) -> "Bands":
        index = torch.empty(runs[-1].rows.stop if runs else 0, 2, dtype=torch.int32)
        for rows, level, modality in runs:
            index[rows, 0], index[rows, 1] = level, modality
        placed = [run if isinstance(run.level, int) else run._replace(level=run.level.to(device)) for run in runs]
        return Bands(placed, index.to(device))


@dataclass(frozen=True)
class Rotary:
    """Rotary positions over three axes. Channel i pairs with channel i + n, and channels from 2n on do not turn."""

    turns: Tensor  # [rows, 1, n, 2, 2]: each pair's rotation matrix, as comfy-kitchen takes it

    @staticmethod
    def of(positions: Tensor, frequencies: Tensor, device: torch.device, dtype: torch.dtype) -> "Rotary":
        """`positions` [rows, 3] and `frequencies` [n / 3], on the host."""
        angles = (positions.float()[:, :, None] * frequencies).flatten(1)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return Rotary(torch.stack((cos, -sin, sin, cos), dim=-1).unflatten(-1, (2, 2)).to(device))

    def __getitem__(self, rows: slice) -> "Rotary":
        return Rotary(self.turns[rows])

    @property
    def cos_sin(self) -> tuple[Tensor, Tensor]:
        return self.turns[..., 0, 0].contiguous(), self.turns[..., 1, 0].contiguous()

    def rotate_(self, x: Tensor) -> Tensor:
        """[..., rows, heads, D], in place."""
        (cos, sin), n = self.cos_sin, self.turns.shape[2]
        first, second = x[..., :n], x[..., n : 2 * n]
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(first_sin)
        return x
