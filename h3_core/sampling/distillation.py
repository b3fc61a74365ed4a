"""What a checkpoint or a distilled LoRA was trained for. It fills in what the user leaves unset, or insists on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error, finite_number
from .schedule import MAX_STEPS, Schedule, make_schedule, shifted

TEXT, KEYFRAMES, REFERENCES = "text alone", "keyframes", "references"
NEAR = 5e-3  # to a trained sigma. ComfyUI's simple schedule is within 0.001 of the published ladders.


@dataclass(frozen=True)
class PDDHeads:
    """PDD: one output head for each interval of a fine grid, of which each step covers a block."""

    edges: tuple[int, ...]  # of the blocks, from 0 to the number of heads
    top: float = 1.0  # the grid's highest sigma
    offsets: bool = False  # every head but the first is stored as its difference from the first

    @property
    def base_sigmas(self) -> tuple[float, ...]:
        return tuple(1 - edge / self.edges[-1] for edge in self.edges)

    def mix(self, shift: float) -> Tensor:
        """[steps, heads]: what each stored head counts for in each step of the stream that has this shift."""
        count = self.edges[-1]
        sigmas = torch.tensor([shifted(1 - head / count, shift) for head in range(count + 1)], dtype=torch.float64)
        mix = torch.zeros(len(self.edges) - 1, count)
        for step, (first, stop) in enumerate(pairwise(self.edges)):
            mix[step, first:stop] = sigmas[first : stop + 1].diff() / (sigmas[stop] - sigmas[first])
        if self.offsets:
            mix[:, 0] = 1
        return mix


@dataclass(frozen=True)
class DistillSpec:
    source: str
    base_sigmas: tuple[float, ...] | None = None  # noise levels before the shift, down to 0
    video_shift: float | None = None
    audio_shift: float | None = None
    fixed: bool = False  # no other schedule is accepted
    heads: PDDHeads | None = None
    task: str | None = None  # the only one that it was distilled for
    sparse: bool = False  # trained with VSA, at these settings where they are known:
    tile: int | None = None
    sparsity: float | None = None
    ref_keep_rate: float | None = None

    def __str__(self) -> str:
        shifts = f" at shifts {self.video_shift:g} and {self.audio_shift:g}" if self.video_shift else ""
        return f"Made for {len(self.base_sigmas) - 1} steps{shifts}." if self.base_sigmas else ""


def governing(checkpoint: DistillSpec, loras: Sequence[DistillSpec]) -> DistillSpec:
    """The checkpoint's, unless a LoRA's is binding."""
    fixed = [recipe for recipe in (checkpoint, *loras) if recipe.fixed]
    if len(fixed) > 1:
        raise H3Error(
            f"{fixed[0].source} and {fixed[1].source} are each distilled for a schedule of their own. Use the LoRA "
            "on MiniMax-H3 itself, and alone."
        )
    return next(iter(fixed), checkpoint)


def schedule_for(
    recipe: DistillSpec,
    loras: Sequence[DistillSpec],
    steps: int | None,
    sigmas: Iterable[float] | None,
    video_shift: float | None,
    audio_shift: float | None,
    denoise: float | None = None,
) -> Schedule:
    """Each setting is the user's, else the LoRAs', else that of the governing `recipe`."""
    if denoise is not None and (sigmas is not None or not 0 < finite_number("denoise", denoise) <= 1):
        raise H3Error(f"denoise is {denoise}. Give a number above 0 and up to 1, and leave it at 1 beside sigmas.")
    if recipe.fixed:
        return _last(_trained_schedule(recipe, steps, sigmas, video_shift, audio_shift), denoise)

    def default(field: str, setting: str) -> Any:
        brought = {value: own.source for own in loras if (value := vars(own)[field]) is not None}
        if len(brought) > 1:
            raise H3Error(
                f"{' and '.join(brought.values())} were trained for different {setting}. Set {setting}, or use only "
                "one of them."
            )
        return next(iter(brought), vars(recipe)[field])

    if steps is None:
        base_sigmas = default("base_sigmas", "steps") if sigmas is None else None
    else:  # a ladder of that length is the one meant
        base_sigmas = next(
            (own.base_sigmas for own in loras if own.base_sigmas and len(own.base_sigmas) - 1 == steps), None
        )
    shifts = (
        default("video_shift", "video_shift") if video_shift is None else video_shift,
        default("audio_shift", "audio_shift") if audio_shift is None else audio_shift,
    )
    schedule = make_schedule(steps, sigmas, *shifts, base_sigmas)
    if denoise is None or (base_sigmas and steps is None):
        return _last(schedule, denoise)
    if (whole := int(schedule.steps / denoise)) > 100 * MAX_STEPS:
        raise H3Error(f"denoise is {denoise}, which leaves no room for {schedule.steps} steps. Raise it.")
    # As in KSampler: all the steps are taken, as the last of a longer schedule.
    return make_schedule(None, [shifted(left / whole, shifts[0]) for left in range(schedule.steps, -1, -1)], *shifts)


def _last(schedule: Schedule, share: float | None) -> Schedule:
    """A distilled model knows only its own sigmas, so less denoising means fewer steps."""
    steps = schedule.steps if share is None else max(1, round(schedule.steps * share))
    return schedule.part(schedule.steps - steps, steps)


def _trained_schedule(
    recipe: DistillSpec, steps: int | None, sigmas: Iterable[float] | None, *shifts: float | None
) -> Schedule:
    assert recipe.video_shift and recipe.audio_shift
    own = make_schedule(None, None, recipe.video_shift, recipe.audio_shift, recipe.base_sigmas)
    if recipe.heads:
        top = recipe.heads.top
        own = replace(own, sigmas=tuple(top * sigma for sigma in own.sigmas), top=top, scales_noise=True)
    trained = {"steps": own.steps, "video_shift": own.video_shift, "audio_shift": own.audio_shift}
    for (name, value), given in zip(trained.items(), (steps, *shifts), strict=True):
        if given not in (None, value):
            raise H3Error(
                f"{name} is {given!r}, but {recipe.source} was distilled for {value:g} only. Use {value:g}, or leave "
                f"{name} unset (0 on the node)."
            )
    if sigmas is None:
        return own
    levels = make_schedule(None, sigmas, own.video_shift, own.audio_shift).sigmas
    parts = [own.part(first, len(levels) - 1) for first in range(len(own.sigmas) - len(levels) + 1)]
    gaps = [max(abs(a - b) for a, b in zip(levels, part.sigmas, strict=True)) for part in parts]
    if not gaps or min(gaps) > NEAR:
        raise H3Error(
            f"{recipe.source} was distilled for its own {own.steps} steps only, at sigmas "
            f"{', '.join(f'{sigma:.4g}' for sigma in own.sigmas)}. Leave sigmas unset, or give those or a run of them."
        )
    return replace(parts[gaps.index(min(gaps))], sigmas=levels)
