"""Which AdaLN modulation each token takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class AdaLNRun(NamedTuple):
    """Consecutive tokens that share their modulation, or under a mask each have a level of their own."""

    tokens: slice
    level: int | Tensor
    modality: int


@dataclass(frozen=True)
class AdaLNIndex:
    """The same twice: torch goes run by run, and a kernel looks each token up."""

    runs: Sequence[AdaLNRun]
    index: Tensor  # [tokens, (level, modality)]

    @staticmethod
    def of(runs: Sequence[AdaLNRun], device: torch.device) -> "AdaLNIndex":
        index = torch.empty(runs[-1].tokens.stop if runs else 0, 2, dtype=torch.int32)
        for tokens, level, modality in runs:
            index[tokens, 0], index[tokens, 1] = level, modality
        placed = [run if isinstance(run.level, int) else run._replace(level=run.level.to(device)) for run in runs]
        return AdaLNIndex(placed, index.to(device))
