"""Noise schedules. Sigma runs from 1 (noise) to 0 (clean), and the model's timestep is `1 − sigma`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ..errors import H3Error, positive_number, whole_number

STEPS = 20
VIDEO_SHIFT = 12.0  # the shifts that H3 was published with
AUDIO_SHIFT = 3.0
MAX_STEPS = 1000
MAX_SHIFT_RATIO = 1e5  # between the video's shift and the audio's


def shifted(sigma: float, shift: float) -> float:
    """Apply flow matching's timestep shift. A shift above 1 spends more of the steps at high noise."""
    return shift * sigma / (1 + (shift - 1) * sigma)


@dataclass(frozen=True)
class Schedule:
    """The sigmas of one run. Video and audio shift the same base sigmas, so the audio's follow from the video's."""

    sigmas: tuple[float, ...]  # the video's: one more than there are steps
    video_shift: float
    audio_shift: float
    top: float = 1.0  # the highest sigma of the whole schedule, which shifting leaves in place
    # Whether the starting noise is multiplied by the first sigma. DMD starts from unit noise, whatever that sigma is.
    scales_noise: bool = True
    first: int = 0  # how many steps of a distilled model's schedule come before these

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    def step_at(self, sigma: float) -> int | None:
        """Return the step that starts at `sigma`, to within float32's rounding, or None if no step does."""
        step = min(range(self.steps), key=lambda index: abs(self.sigmas[index] - sigma))
        return step if math.isclose(self.sigmas[step], sigma, rel_tol=1e-6) else None

    def part(self, first: int, steps: int) -> "Schedule":
        """Return the schedule of `steps` consecutive steps, from step `first` on."""
        sigmas = self.sigmas[first : first + steps + 1]
        return replace(self, sigmas=sigmas, first=self.first + first, scales_noise=self.scales_noise or first > 0)

    def audio_carry(self, sigma: float) -> float:
        """Return the video's sigma divided by the audio's, where the video's is `sigma`.

        Audio latents multiplied by this follow the video's schedule, so one sampler serves both streams.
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
    """Check the settings and build a schedule.

    `sigmas` are used as they are. Without them, `base_sigmas` are shifted, and those default to even spacing.
    """
    shifts = positive_number("video_shift", video_shift), positive_number("audio_shift", audio_shift)
    if not 1 / MAX_SHIFT_RATIO <= shifts[0] / shifts[1] <= MAX_SHIFT_RATIO:
        raise H3Error(
            f"Shifts of {video_shift} and {audio_shift} are too far apart. "
            f"Use values nearer {VIDEO_SHIFT:g} and {AUDIO_SHIFT:g}."
        )
    if sigmas is None:
        count = STEPS if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
        base_sigmas = base_sigmas or [1 - index / count for index in range(count + 1)]
        video_sigmas = tuple(1.0 if sigma == 1 else shifted(sigma, shifts[0]) for sigma in base_sigmas)
        if not falls(video_sigmas):
            raise H3Error(
                f"video_shift={video_shift} leaves no room between {len(base_sigmas) - 1} steps. "
                f"Use a value nearer {VIDEO_SHIFT:g}."
            )
        return Schedule(video_sigmas, *shifts, scales_noise=False)
    try:
        video_sigmas = tuple(float(sigma) for sigma in sigmas)
    except (TypeError, ValueError, OverflowError):
        video_sigmas = ()  # refused below
    count = len(video_sigmas) - 1
    if not 1 <= count <= MAX_STEPS or not falls(video_sigmas):
        raise H3Error(f"sigmas must be 2 to {MAX_STEPS + 1} numbers that fall strictly, from at most 1 to at least 0.")
    if steps not in (None, count):
        raise H3Error(
            f"steps is {steps}, but {len(video_sigmas)} sigmas make {count} steps. Leave steps at its default (0 on "
            "the node)."
        )
    return Schedule(video_sigmas, *shifts)


def falls(sigmas: tuple[float, ...]) -> bool:
    """Return whether the sigmas decrease strictly and stay within 0..1."""
    return all(1 >= high > low >= 0 for high, low in pairwise(sigmas))
