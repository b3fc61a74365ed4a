"""Which AdaLN modulation each token takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class AdaLNRun(NamedTuple):
    """Consecutive tokens of one modality. They share a timestep, except under a mask, where each has its own."""

    tokens: slice
    timestep: int | Tensor  # which of the step's timesteps
    modality: int


@dataclass(frozen=True)
class AdaLNIndex:
    """Each token's timestep and modality: as runs of tokens for plain torch, and token by token for a kernel."""

    runs: Sequence[AdaLNRun]
    index: Tensor  # [tokens, (timestep, modality)]

    @staticmethod
    def of(runs: Sequence[AdaLNRun], device: torch.device) -> "AdaLNIndex":
        index = torch.empty(runs[-1].tokens.stop if runs else 0, 2, dtype=torch.int32)
        for tokens, timestep, modality in runs:
            index[tokens, 0], index[tokens, 1] = timestep, modality
        placed = [
            run if isinstance(run.timestep, int) else run._replace(timestep=run.timestep.to(device)) for run in runs
        ]
        return AdaLNIndex(placed, index.to(device))

    def __getitem__(self, tokens: slice) -> "AdaLNIndex":
        """Return the index of a span of the tokens, counted from the span's start."""
        runs = []
        for run in self.runs:
            start, stop = max(run.tokens.start, tokens.start), min(run.tokens.stop, tokens.stop)
            if start < stop:
                timestep = run.timestep
                if not isinstance(timestep, int):
                    timestep = timestep[start - run.tokens.start : stop - run.tokens.start]
                runs.append(AdaLNRun(slice(start - tokens.start, stop - tokens.start), timestep, run.modality))
        return AdaLNIndex(runs, self.index[tokens])
