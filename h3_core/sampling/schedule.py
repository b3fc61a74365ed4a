"""Noise levels. Sigma runs from 1 (noise) to 0 (clean), and the model's time is `1 − sigma`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ..errors import H3Error, positive_number, whole_number

STEPS = 20
MAX_STEPS = 1000
MAX_RATIO = 1e5  # of the two shifts


def shifted(u: float, shift: float) -> float:
    return shift * u / (1 + (shift - 1) * u)


@dataclass(frozen=True)
class Schedule:
    sigmas: tuple[float, ...]  # the video's: one more than there are steps
    video_shift: float
    audio_shift: float
    top: float = 1.0  # the sigma that shifting leaves in place
    scales_noise: bool = True  # by the first sigma. DMD starts from whole noise, whatever its first rung.
    first: int = 0  # how many steps of a distilled model's schedule come before these

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    def step_at(self, sigma: float) -> int | None:
        """The step that starts there, to within float32's rounding."""
        step = min(range(self.steps), key=lambda index: abs(self.sigmas[index] - sigma))
        return step if math.isclose(self.sigmas[step], sigma, rel_tol=1e-6) else None

    def part(self, first: int, steps: int) -> "Schedule":
        sigmas = self.sigmas[first : first + steps + 1]
        return replace(self, sigmas=sigmas, first=first, scales_noise=self.scales_noise or first > 0)

    def audio_carry(self, sigma: float) -> float:
        """The video's sigma over the audio's.

        Audio times this follows the video's schedule, so one sampler serves both.
        """
        ratio = self.video_shift / self.audio_shift
        return ratio + (1 - ratio) * sigma / self.top

    def audio_sigma(self, sigma: float) -> float:
        return sigma / self.audio_carry(sigma)


def make_schedule(
    steps: int | None,
    sigmas: Iterable[float] | None,
    video_shift: float,
    audio_shift: float,
    base_sigmas: Sequence[float] | None = None,
) -> Schedule:
    """A `base_sigmas` takes the place of evenly spaced levels, and is shifted like them."""
    shifts = positive_number("video_shift", video_shift), positive_number("audio_shift", audio_shift)
    if not 1 / MAX_RATIO <= shifts[0] / shifts[1] <= MAX_RATIO:
        raise H3Error(f"Shifts of {video_shift} and {audio_shift} are too far apart. Use values nearer 12 and 3.")
    if sigmas is None:
        count = STEPS if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
        base_sigmas = base_sigmas or [1 - index / count for index in range(count + 1)]
        levels = tuple(1.0 if rung == 1 else shifted(rung, shifts[0]) for rung in base_sigmas)
        if not falls(levels):
            raise H3Error(
                f"video_shift={video_shift} leaves no room between {len(base_sigmas) - 1} steps. Use a value nearer 12."
            )
        return Schedule(levels, *shifts, scales_noise=False)
    try:
        levels = tuple(float(sigma) for sigma in sigmas)
    except (TypeError, ValueError, OverflowError):
        levels = ()
    if not 2 <= len(levels) <= MAX_STEPS + 1 or not falls(levels):
        raise H3Error(f"sigmas must be 2 to {MAX_STEPS + 1} numbers that fall strictly, from at most 1 to at least 0.")
    if steps not in (None, len(levels) - 1):
        raise H3Error(f"steps is {steps}, but {len(levels)} sigmas make {len(levels) - 1} steps. Leave steps unset.")
    return Schedule(levels, *shifts)


def falls(levels: tuple[float, ...]) -> bool:
    return all(1 >= high > low >= 0 for high, low in pairwise(levels))
