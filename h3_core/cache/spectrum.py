"""Spectrum (arXiv 2603.01623): skip every block in some steps, and forecast their result from earlier steps.

Each value of the last hidden states is taken to be a smooth function of the step. A ridge regression fits Chebyshev
polynomials to the computed steps, and the fit at a skipped step is a weighted sum of their states. The weights depend
only on step numbers, so each rank forecasts its own tokens and no rank needs to talk to another.

The constants are those that SGLang 1.0.1 uses for H3.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor

from ..runtime.memory import chunks
from .decision import Decision

HISTORY = 8  # the latest computed steps, to which the polynomials are fitted
DEGREE = 4
RIDGE = 0.1
HORIZON = 50  # the steps that are mapped onto [-1, 1], also in a shorter run
FIT_SHARE = 0.5  # the video's forecast is this much of the fit, and the rest is its last computed state


def forecast_weights(computed_steps: Sequence[int], step: int, steps: int) -> list[float]:
    """Return the weight of each computed step's video states in the forecast for `step`."""
    # Outside [-1, 1] the polynomials grow fast and the fit amplifies noise, so a longer run is squeezed into it.
    times = 2 * np.array([*computed_steps, step]) / max(HORIZON, steps) - 1
    basis = chebvander(times, DEGREE)  # [times, DEGREE + 1]
    known = basis[:-1]
    fit = np.linalg.solve(known.T @ known + RIDGE * np.eye(DEGREE + 1), known.T)  # from states to coefficients
    weights = FIT_SHARE * basis[-1] @ fit
    weights[-1] += 1 - FIT_SHARE
    return list(map(float, weights))


def most_states(mask: Sequence[int]) -> int:
    """Return how many states a run with this step mask keeps at most. An empty mask stands for any run."""
    if not mask:
        return HISTORY
    last_forecast = max((step for step, computed in enumerate(mask) if not computed), default=0)
    return min(HISTORY, sum(mask[:last_forecast]))


class Spectrum:
    """The forecasts of one sequence on one rank. `token_counts` are its condition, audio and video tokens.

    A sequence can start late with no history, as after a crash. It then computes as many steps as the warm-up had
    before it forecasts again.
    """

    def __init__(self, mask: Sequence[int], token_counts: tuple[int, int, int]) -> None:
        self._mask = mask
        self._token_counts = token_counts
        self._capacity = most_states(mask)
        self._least_states = min(mask.index(0), HISTORY)
        self._video: dict[int, Tensor] = {}  # by computed step, oldest first
        self._audio: Tensor | None = None  # of the last computed step; audio is held, not fitted
        self.decision = Decision(False)  # of the latest step

    def schedule(self, step: int, blocks: int, x: Tensor) -> Iterator[range]:
        """Yield all the blocks, for the DiT to apply to `x` in place. Or yield none, and write the forecast to `x`."""
        _, audio, video = x.split(self._token_counts)  # the conditions have no output, so they need no forecast
        self.decision = Decision(not self._mask[step] and len(self._video) >= self._least_states)
        if self.decision.reused:
            self._forecast_(step, audio, video)
            return
        yield range(blocks)
        if not all(self._mask[step + 1 :]):  # a later step will need this one
            self._remember(step, audio, video)

    def _remember(self, step: int, audio: Tensor, video: Tensor) -> None:
        if len(self._video) == self._capacity:
            del self._video[min(self._video)]
        self._video[step] = video.clone()
        self._audio = audio.clone()

    def _forecast_(self, step: int, audio: Tensor, video: Tensor) -> None:
        assert self._audio is not None
        audio.copy_(self._audio)
        weights = forecast_weights(list(self._video), step, len(self._mask))
        for tokens in chunks(len(video)):
            total = torch.zeros_like(video[tokens], dtype=torch.float32)  # the weights have mixed signs
            for weight, state in zip(weights, self._video.values(), strict=True):
                total.add_(state[tokens], alpha=weight)
            video[tokens] = total
