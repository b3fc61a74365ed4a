"""Cache-DiT's settings: which blocks always run, and when the others' last result may stand in for them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import H3Error, finite_number, one_of, whole_number
from ..sampling.schedule import MAX_STEPS

MAX_BLOCKS, MAX_ORDER = 1000, 8
FEW_STEPS = 10


@dataclass(frozen=True)
class CacheConfig:
    """The defaults are the preset `balanced`."""

    fn: int = 1  # first blocks, which always run; how much their effect has changed decides the step
    bn: int = 0  # last blocks, which always run
    warmup: int = 4  # first steps, which are always computed
    threshold: float = 0.08  # 0 never reuses, and 1 always does
    max_consecutive: int | None = 3  # None or -1 for no cap
    taylor_order: int = 0  # derivatives with which the last result is extrapolated
    mask: Sequence[int] | str | None = None  # for each step, 1 to compute and 0 to reuse. It alone then decides.
    audio_check: bool = True
    stretch_mask: bool = False  # to any number of steps

    def __post_init__(self) -> None:
        cap = -1 if self.max_consecutive is None else self.max_consecutive
        checked = {
            "fn": whole_number("fn", self.fn, 1, MAX_BLOCKS),
            "bn": whole_number("bn", self.bn, 0, MAX_BLOCKS),
            "warmup": whole_number("warmup", self.warmup, 0, MAX_STEPS),
            "threshold": finite_number("threshold", self.threshold),
            "max_consecutive": None if whole_number("max_consecutive", cap, -1, MAX_STEPS) < 0 else int(cap),
            "taylor_order": whole_number("taylor_order", self.taylor_order, 0, MAX_ORDER),
            "mask": None if self.mask is None else _flags(self.mask),
        }
        if self.threshold < 0:
            raise H3Error(f"threshold is {self.threshold}. Give 0 or more; useful values lie between 0.04 and 0.4.")
        if self.audio_check not in (True, False):
            raise H3Error(f"audio_check is {self.audio_check!r}. Give True or False.")
        vars(self).update(checked, audio_check=bool(self.audio_check), stretch_mask=bool(self.stretch_mask))

    @staticmethod
    def preset(name: str) -> CacheConfig:
        return PRESETS[one_of("The cache preset", name, PRESETS)].config

    def changed(self, **settings: Any) -> CacheConfig:
        """With those of the settings that are not None. A mask given here must fit the run."""
        given = {name: value for name, value in settings.items() if value is not None}
        return replace(self, stretch_mask=self.stretch_mask and "mask" not in given, **given)

    def fitted(self, steps: int, blocks: int) -> CacheConfig:
        """For one run: its mask, if any, has one entry a step."""
        if self.fn + self.bn > blocks:
            raise H3Error(f"fn + bn is {self.fn + self.bn}, but the transformer has {blocks} blocks. Lower them.")
        if self.mask is None or len(self.mask) == steps:
            return self
        if not self.stretch_mask:
            raise H3Error(f"The cache's mask has {len(self.mask)} entries for {steps} steps. Give one for each step.")
        # A step is computed if any step of the mask that it overlaps is, so no gap in time grows.
        length = len(self.mask)
        spans = (self.mask[step * length // steps : -(-(step + 1) * length // steps)] for step in range(steps))
        return replace(self, mask=[int(any(span)) for span in spans])

    def verdict(self, step: int, streak: int) -> bool | None:
        """Whether a step is reused after `streak` reused ones; None if that depends on how much has changed."""
        if self.mask is not None:
            return not self.mask[step]
        capped = self.max_consecutive is not None and streak >= self.max_consecutive
        if step < max(self.warmup, 1) or capped or not self.threshold:
            return False
        return True if self.threshold >= 1 else None

    def share_saved(self, reused: int, steps: int, blocks: int) -> float:
        return reused * (blocks - self.fn - self.bn) / (steps * blocks)

    def most_saved(self, steps: int, blocks: int) -> float:
        """The share of blocks saved if every step that may be reused is."""
        reused = streak = 0
        for step in range(steps):
            streak = 0 if self.verdict(step, streak) is False else streak + 1
            reused += bool(streak)
        return self.share_saved(reused, steps, blocks)

    @property
    def kept_states(self) -> int:
        """Copies of a rank's tokens: the derivatives, the reference, and one in the making."""
        return self.taylor_order + 2 + (self.mask is None)

    def notices(self, steps: int, blocks: int) -> list[str]:
        found, most = [], self.most_saved(steps, blocks)
        if steps <= FEW_STEPS:
            found.append(
                f"With only {steps} steps the cache gains little: at most {most:.0%} of the blocks, and each step that "
                "it skips costs more quality than in a long schedule."
            )
        elif not most and self.threshold:
            found.append("These cache settings leave nothing to skip.")
        usual = CacheConfig()
        idle = [name for name in ("warmup", "threshold", "max_consecutive") if vars(self)[name] != vars(usual)[name]]
        if self.mask is not None and idle:
            found.append(f"The cache's mask alone decides the steps, so {' and '.join(idle)} had no effect.")
        return found


def _flags(mask: object) -> tuple[int, ...]:
    if isinstance(mask, str):
        mask = [{"0": 0, "1": 1}.get(mark) for mark in re.sub(r"[\s,\[\]]", "", mask)]
    flags = list(mask) if isinstance(mask, Iterable) else []
    if not 0 < len(flags) <= MAX_STEPS or flags[0] != 1 or not all(flag in (0, 1) for flag in flags):
        raise H3Error('A cache mask has 1 to compute and 0 to reuse for each step, and starts with 1, like "1110101".')
    return tuple(map(int, flags))


@dataclass(frozen=True)
class Preset:
    config: CacheConfig
    published: str  # for 50 steps of text-to-video, without the audio check; docs/cache.md gives the sources


_STATIC_STEPS = (*range(15), 16, 18, 20, 22, 24, 32, 40, 48, 49)
PRESETS = {
    "conservative": Preset(CacheConfig(threshold=0.04, max_consecutive=1), "1.4x at SSIM 0.90"),
    "balanced": Preset(CacheConfig(), "2.2x at SSIM 0.80"),
    "aggressive": Preset(CacheConfig(2, 1, 4, 0.4, 4, taylor_order=2), "2.9x on Ascend; quality not published"),
    "static": Preset(
        CacheConfig(mask=[int(step in _STATIC_STEPS) for step in range(50)], stretch_mask=True),
        "24 fixed steps of 50, at SSIM 0.91",
    ),
}
