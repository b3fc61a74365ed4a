"""Cache-DiT on one rank's tokens, for one run.

The first blocks always run. If their effect has hardly changed since the last computed step, the middle blocks' effect
is taken to have changed as little, and is added from memory.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.memory import chunks
from .config import CacheConfig

FIRST_DERIVATIVE_STEP = 3  # as in cache-dit, whose published settings were tuned with it


@dataclass(frozen=True)
class Decision:
    reused: bool
    change: dict[str, float] | None = None  # of "all", "audio" and "video" tokens, where the step was judged


class StepCache:
    """`streams` counts this rank's condition, audio and video tokens. `sum_ranks` must give all ranks the same bits.

    A run that resumes after a crash starts with an empty cache, so it computes its first step.
    """

    def __init__(
        self, config: CacheConfig, streams: tuple[int, int, int], sum_ranks: Callable[[Tensor], Tensor]
    ) -> None:
        self._config, self._streams, self._sum_ranks = config, streams, sum_ranks
        self._step = self._last_computed = -1
        self._reference: Tensor | None = None  # the first blocks' effect at the last computed step
        self._derivatives: list[Tensor] = []  # of the middle blocks' effect, from order 0
        self.decision = Decision(False)  # of the latest step

    def schedule(self, step: int, blocks: int, x: Tensor) -> Iterator[range]:
        """Yield the runs of blocks that a step computes. The DiT applies each to `x`, in place, before the next."""
        config, self._step = self._config, step
        middle = range(config.fn, blocks - config.bn)
        probe = None
        if config.mask is None:
            probe = yield from _effect(x, range(config.fn))
        else:
            yield range(config.fn)
        self.decision = self._decide(probe)
        if self.decision.reused:
            del probe
            self._extrapolate_(x)
        else:
            self._reference = probe
            self._remember((yield from _effect(x, middle)))
        yield range(middle.stop, blocks)

    def _decide(self, probe: Tensor | None) -> Decision:
        if not self._derivatives:
            return Decision(False)
        if (forced := self._config.verdict(self._step, self._step - self._last_computed - 1)) is not None:
            return Decision(forced)
        assert probe is not None and self._reference is not None
        # Tensor-parallel neighbours count their tokens twice in both sums, which cancels.
        own = map(_sums, self._reference.split(self._streams), probe.split(self._streams))
        sums = self._sum_ranks(torch.stack(list(own))).cpu()
        change = {"all": _ratio(sums.sum(0)), "audio": _ratio(sums[1]), "video": _ratio(sums[2])}
        judged = change.values() if self._config.audio_check else [change["all"]]
        return Decision(all(value < self._config.threshold for value in judged), change)

    def _remember(self, effect: Tensor) -> None:
        """Each computed step adds at most one order. A derivative takes the place of the old one below it."""
        orders = self._config.taylor_order if self._step >= FIRST_DERIVATIVE_STEP else 0
        older, self._derivatives = self._derivatives[:orders], [effect]
        for old in older:
            self._derivatives.append(old.sub_(self._derivatives[-1]).div_(self._last_computed - self._step))
        self._last_computed = self._step

    def _extrapolate_(self, x: Tensor) -> None:
        elapsed = self._step - self._last_computed
        for tokens in chunks(len(x)):
            effect = self._derivatives[0][tokens]
            for order, derivative in enumerate(self._derivatives[1:], 1):
                effect = effect.add(derivative[tokens], alpha=elapsed**order / math.factorial(order))
            x[tokens] += effect


def _effect(x: Tensor, blocks: range) -> Generator[range, None, Tensor]:
    """Have these blocks computed, and return what they added to `x`."""
    before = x.clone()
    yield blocks
    return torch.sub(x, before, out=before)


def _sums(reference: Tensor, probe: Tensor) -> Tensor:
    """Of the absolute change, and of the reference's absolute values."""
    total = reference.new_zeros(2, dtype=torch.float32)
    for tokens in chunks(len(probe)):
        total[0] += (reference[tokens] - probe[tokens]).abs_().sum(dtype=torch.float32)
        total[1] += reference[tokens].abs().sum(dtype=torch.float32)
    return total


def _ratio(sums: Tensor) -> float:
    """With nothing to compare against, a step counts as wholly changed."""
    change, size = sums.tolist()
    return change / size if size else 1.0
