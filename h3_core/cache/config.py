"""The cache's settings and presets: which method skips blocks, and in which steps it may."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ..errors import H3Error, finite_number, one_of, whole_number
from ..sampling.schedule import MAX_STEPS
from .masks import parse_mask, stretched_mask, widening_mask
from .spectrum import most_states

MAX_BLOCKS = 1000
MAX_ORDER = 8
FEW_STEPS = 10  # a schedule up to this long is told that it gains little

CACHE_DIT = "cache-dit"
SPECTRUM = "spectrum"
# The settings that only one method reads. Both read `warmup` and `mask`.
METHOD_SETTINGS = {
    CACHE_DIT: ("fn", "bn", "threshold", "max_consecutive", "taylor_order", "audio_check"),
    SPECTRUM: ("window", "window_growth"),
}
# The settings that choose the steps to skip, which a mask does in their place.
SCHEDULE_SETTINGS = ("warmup", "threshold", "max_consecutive", "window", "window_growth")


@dataclass(frozen=True)
class CacheConfig:
    """How a run skips blocks. The defaults are the preset `balanced`; docs/cache.md explains each setting."""

    fn: int = 1  # the first blocks, which always run; how much their residual has changed decides the step
    bn: int = 0  # the last blocks, which always run
    warmup: int = 4  # the first steps, which are always computed
    threshold: float = 0.08  # a step that changes less is reused; 0 never reuses, and 1 always does
    max_consecutive: int | None = 3  # reused steps in a row; None or -1 for no cap
    taylor_order: int = 0  # the number of derivatives with which the cached residual is extrapolated
    mask: Sequence[int] | str | None = None  # for each step, 1 to compute and 0 to skip; it alone then decides
    audio_check: bool = True  # compare the audio and the video with the threshold separately, too
    stretch_mask: bool = False  # resize the mask to any number of steps
    method: str = CACHE_DIT
    window: float = 2.0  # after the warm-up, Spectrum computes one step in this many
    window_growth: float = 0.75  # added to the window after each computed step

    def __post_init__(self) -> None:
        cap = whole_number(
            "max_consecutive", -1 if self.max_consecutive is None else self.max_consecutive, -1, MAX_STEPS
        )
        if finite_number("threshold", self.threshold) < 0:
            raise H3Error(f"threshold is {self.threshold}. Give 0 or more; useful values lie between 0.04 and 0.4.")
        if self.audio_check not in (True, False):
            raise H3Error(f"audio_check is {self.audio_check!r}. Give True or False.")
        # The class is frozen, so the checked values go into its dictionary directly.
        vars(self).update(
            fn=whole_number("fn", self.fn, 1, MAX_BLOCKS),
            bn=whole_number("bn", self.bn, 0, MAX_BLOCKS),
            warmup=whole_number("warmup", self.warmup, 0, MAX_STEPS),
            threshold=float(self.threshold),
            max_consecutive=None if cap < 0 else cap,
            taylor_order=whole_number("taylor_order", self.taylor_order, 0, MAX_ORDER),
            mask=None if self.mask is None else parse_mask(self.mask),
            audio_check=bool(self.audio_check),
            stretch_mask=bool(self.stretch_mask),
            method=one_of("The cache's method", self.method, METHOD_SETTINGS),
            window=_step_count("window", self.window, least=1),
            window_growth=_step_count("window_growth", self.window_growth, least=0),
        )
        self._refuse_other_method([field.name for field in fields(self) if vars(self)[field.name] != field.default])

    def _refuse_other_method(self, given: Iterable[str]) -> None:
        others = [name for method, names in METHOD_SETTINGS.items() if method != self.method for name in names]
        if unused := " and ".join(name for name in given if name in others):
            if self.method == SPECTRUM:
                raise H3Error(
                    f"Spectrum does not use {unused}, which only Cache-DiT has. Leave that at its default (-1 on "
                    "the node), or choose another preset. Spectrum's settings are warmup, window, window_growth and "
                    "mask."
                )
            raise H3Error(
                f"Only Spectrum uses {unused}. Leave that at its default (-1 on the node), or choose the preset "
                "spectrum."
            )

    @staticmethod
    def preset(name: str) -> CacheConfig:
        return PRESETS[one_of("The cache preset", name, PRESETS)].config

    def changed(self, **settings: Any) -> CacheConfig:
        """Return a copy with these settings, except those that are None. A mask given here is not stretched."""
        given = {name: value for name, value in settings.items() if value is not None}
        stretch_mask = self.stretch_mask and "mask" not in given
        config = replace(self, **{"stretch_mask": stretch_mask, **given})
        config._refuse_other_method(given)
        return config

    def fitted(self, steps: int, blocks: int) -> CacheConfig:
        """Return the settings for one run. Their mask has one entry for each step, and Spectrum always has one."""
        if self.fn + self.bn > blocks:
            raise H3Error(f"fn + bn is {self.fn + self.bn}, but the transformer has {blocks} blocks. Lower them.")
        if self.mask is None and self.method == SPECTRUM:
            mask = widening_mask(steps, self.warmup, self.window, self.window_growth)
            return replace(PRESETS[SPECTRUM].config, mask=mask)
        if self.mask is None or len(self.mask) == steps:
            return self
        if not self.stretch_mask:
            raise H3Error(f"The cache's mask has {len(self.mask)} entries for {steps} steps. Give one for each step.")
        return replace(self, mask=stretched_mask(self.flags, steps))

    @property
    def flags(self) -> tuple[int, ...]:
        """The mask as numbers, whatever form it was given in. It is empty if there is none."""
        return tuple(map(int, self.mask or ()))

    def skips(self, step: int, skipped_in_a_row: int) -> bool | None:
        """Return whether these fitted settings skip a step, or None if that depends on how much it has changed."""
        if self.mask is not None:
            return not self.mask[step]
        capped = self.max_consecutive is not None and skipped_in_a_row >= self.max_consecutive
        if step < max(self.warmup, 1) or capped or self.threshold == 0:
            return False
        return True if self.threshold >= 1 else None

    def share_saved(self, skipped_steps: int, steps: int, blocks: int) -> float:
        """Return the share of a run's blocks that did not run."""
        always_run = 0 if self.method == SPECTRUM else self.fn + self.bn
        return skipped_steps * (blocks - always_run) / (steps * blocks)

    def most_saved(self, steps: int, blocks: int) -> float:
        """Return the share of blocks that is saved if every step that may be skipped is."""
        config = self.fitted(steps, blocks)
        skipped = 0
        in_a_row = 0
        for step in range(steps):
            if config.skips(step, in_a_row) is False:
                in_a_row = 0
            else:
                in_a_row += 1
                skipped += 1
        return self.share_saved(skipped, steps, blocks)

    @property
    def kept_states(self) -> int:
        """The most copies of a rank's hidden states that the cache holds at once."""
        if self.method == SPECTRUM:
            return most_states(self.flags)
        # The residual and its derivatives, the next residual while it is computed, and the one that judges a step.
        return self.taylor_order + 2 + (self.mask is None)

    def notices(self, steps: int, blocks: int) -> list[str]:
        """Return what a user should know about these settings in a run of this size."""
        notices = []
        most = self.most_saved(steps, blocks)
        if steps <= FEW_STEPS:
            notices.append(
                f"With only {steps} steps the cache gains little: at most {most:.0%} of the blocks, and each step that "
                "it skips costs more quality than in a long schedule."
            )
        elif not most and self.threshold:
            notices.append("These cache settings leave nothing to skip.")
        usual = self.preset(SPECTRUM if self.method == SPECTRUM else "balanced")
        overruled = [name for name in SCHEDULE_SETTINGS if vars(self)[name] != vars(usual)[name]]
        if self.mask is not None and overruled:
            notices.append(f"The cache's mask alone decides the steps, so {' and '.join(overruled)} had no effect.")
        return notices


def _step_count(name: str, value: object, least: int) -> float:
    count = finite_number(name, value)
    if not least <= count <= MAX_STEPS:
        raise H3Error(f"{name} is {count:g}. Give a number of steps from {least} to {MAX_STEPS}.")
    return count


@dataclass(frozen=True)
class Preset:
    config: CacheConfig
    published: str  # for 50 steps of text-to-video, without the audio check; docs/cache.md gives the sources


_STATIC_STEPS = (*range(15), 16, 18, 20, 22, 24, 32, 40, 48, 49)
PRESETS = {
    "conservative": Preset(CacheConfig(threshold=0.04, max_consecutive=1), "1.4x at SSIM 0.90"),
    "balanced": Preset(CacheConfig(), "2.2x at SSIM 0.80"),
    "aggressive": Preset(
        CacheConfig(fn=2, bn=1, threshold=0.4, max_consecutive=4, taylor_order=2),
        "2.9x on Ascend; quality not published",
    ),
    "static": Preset(
        CacheConfig(mask=[int(step in _STATIC_STEPS) for step in range(50)], stretch_mask=True),
        "24 fixed steps of 50, at SSIM 0.91",
    ),
    SPECTRUM: Preset(
        CacheConfig(method=SPECTRUM, warmup=5),
        "14 fixed steps of 50, quality not published; 1.9x at 30.8 dB with warmup 15, window 5 and window_growth 0",
    ),
}
