"""Cache-DiT: skip the middle blocks in steps that change little, and add their cached residual instead.

A residual is what some blocks add to the hidden states. The first blocks always run. If their residual has hardly
changed since the last computed step, the middle blocks' residual is taken to have changed as little.
"""

import math
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from ..runtime.memory import chunks
from .config import CacheConfig
from .decision import Decision

FIRST_DERIVATIVE_STEP = 3  # as in cache-dit, whose published settings were tuned with it


class StepCache:
    """The cache of one sequence on one rank. `token_counts` are its condition, audio and video tokens.

    `all_reduce` must give every rank the same bits, so that all decide alike. A run that resumes after a crash starts
    with an empty cache, so it computes its first step.
    """

    def __init__(
        self, config: CacheConfig, token_counts: tuple[int, int, int], all_reduce: Callable[[Tensor], Tensor]
    ) -> None:
        self._config = config
        self._token_counts = token_counts
        self._all_reduce = all_reduce
        self._last_computed = -1
        self._last_probe: Tensor | None = None  # the first blocks' residual at the last computed step
        self._derivatives: list[Tensor] = []  # the middle blocks' residual, and then its derivatives over the steps
        self.decision = Decision(False)  # of the latest step

    def schedule(self, step: int, blocks: int, x: Tensor) -> Iterator[range]:
        """Yield the runs of blocks that a step computes. The DiT applies each to `x`, in place, before the next."""
        config = self._config
        middle = range(config.fn, blocks - config.bn)
        probe = None
        if config.mask is None:
            probe = yield from _residual(x, range(config.fn))
        else:
            yield range(config.fn)
        self.decision = self._decide(step, probe)
        if self.decision.reused:
            del probe
            self._add_cached_residual_(step, x)
        else:
            self._last_probe = probe
            residual = yield from _residual(x, middle)
            self._remember(step, residual)
        yield range(middle.stop, blocks)

    def _decide(self, step: int, probe: Tensor | None) -> Decision:
        if not self._derivatives:
            return Decision(False)
        skips = self._config.skips(step, skipped_in_a_row=step - self._last_computed - 1)
        if skips is not None:
            return Decision(skips)
        assert probe is not None and self._last_probe is not None
        by_stream = map(_l1_sums, self._last_probe.split(self._token_counts), probe.split(self._token_counts))
        # Tensor-parallel ranks hold the same tokens. They count twice in both sums, which cancels in the ratio.
        sums = self._all_reduce(torch.stack(list(by_stream))).cpu()
        change = {"all": _ratio(sums.sum(0)), "audio": _ratio(sums[1]), "video": _ratio(sums[2])}
        judged = change.values() if self._config.audio_check else [change["all"]]
        return Decision(all(value < self._config.threshold for value in judged), change)

    def _remember(self, step: int, residual: Tensor) -> None:
        """Cache a residual, and update its derivatives by finite differences. Each call adds at most one order."""
        orders = self._config.taylor_order if step >= FIRST_DERIVATIVE_STEP else 0
        previous = self._derivatives[:orders]
        self._derivatives = [residual]
        for old in previous:
            # This is (new − old) / steps between them, written into the old tensor to save memory.
            self._derivatives.append(old.sub_(self._derivatives[-1]).div_(self._last_computed - step))
        self._last_computed = step

    def _add_cached_residual_(self, step: int, x: Tensor) -> None:
        """Add the residual's Taylor series around the last computed step."""
        elapsed = step - self._last_computed
        for tokens in chunks(len(x)):
            residual = self._derivatives[0][tokens]
            for order, derivative in enumerate(self._derivatives[1:], 1):
                residual = residual.add(derivative[tokens], alpha=elapsed**order / math.factorial(order))
            x[tokens] += residual


def _residual(x: Tensor, blocks: range) -> Generator[range, None, Tensor]:
    """Have the DiT compute these blocks, and return what they added to `x`."""
    before = x.clone()
    yield blocks
    return torch.sub(x, before, out=before)


def _l1_sums(old: Tensor, new: Tensor) -> Tensor:
    """Return the sums of `|old − new|` and of `|old|`."""
    sums = old.new_zeros(2, dtype=torch.float32)
    for tokens in chunks(len(new)):
        sums[0] += (old[tokens] - new[tokens]).abs_().sum(dtype=torch.float32)
        sums[1] += old[tokens].abs().sum(dtype=torch.float32)
    return sums


def _ratio(sums: Tensor) -> float:
    """Return the relative change. With nothing to compare against, a step counts as wholly changed."""
    change, size = sums.tolist()
    return change / size if size else 1.0
