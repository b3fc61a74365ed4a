"""Which AdaLN modulation each token takes."""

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
