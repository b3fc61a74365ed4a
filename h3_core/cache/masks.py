"""Step masks, which fix in advance what each step does: 1 computes it, and 0 skips it."""

import math
import re
from collections.abc import Iterable, Sequence

from ..errors import H3Error
from ..sampling.schedule import MAX_STEPS


def parse_mask(mask: object) -> tuple[int, ...]:
    """Check a mask, given as a sequence or as text like "1110101" or "[1, 1, 0]"."""
    if isinstance(mask, str):
        digits = re.sub(r"[\s,\[\]]", "", mask)
        mask = [int(digit) if digit in "01" else None for digit in digits]
    flags = list(mask) if isinstance(mask, Iterable) else []
    if not 0 < len(flags) <= MAX_STEPS or flags[0] != 1 or not all(flag in (0, 1) for flag in flags):
        raise H3Error('A cache mask has 1 to compute and 0 to reuse for each step, and starts with 1, like "1110101".')
    return tuple(map(int, flags))


def stretched_mask(mask: Sequence[int], steps: int) -> list[int]:
    """Resize a mask. A step is computed if it overlaps a computed step of the original, so no gap in time grows."""
    flags = []
    for step in range(steps):
        first = step * len(mask) // steps
        stop = math.ceil((step + 1) * len(mask) / steps)
        flags.append(int(any(mask[first:stop])))
    return flags


def widening_mask(steps: int, warmup: int, window: float, growth: float) -> list[int]:
    """Return Spectrum's schedule: the warm-up, and then one computed step at the end of each ever longer window."""
    flags = [1] * max(warmup, 1)
    while len(flags) < steps:
        flags += [0] * (math.floor(window) - 1) + [1]
        window = round(window + growth, 3)  # without rounding, ten times 0.1 would fall short of a whole step
    return flags[:steps]
