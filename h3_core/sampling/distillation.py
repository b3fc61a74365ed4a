"""The sampling settings that a checkpoint or a distilled LoRA was trained for.

They are defaults for what the user leaves unset. A model that works on no other schedule makes them mandatory.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error, finite_number
from .schedule import MAX_STEPS, Schedule, make_schedule, shifted

TEXT, KEYFRAMES, REFERENCES = "text alone", "keyframes", "references"
# How far a given sigma may be from a trained one. ComfyUI's simple schedule is within 0.001 of the published ones.
SIGMA_TOLERANCE = 5e-3


@dataclass(frozen=True)
class PDDHeads:
    """The output heads of a model distilled by PDD.

    It has one head for each interval of a fine grid of sigmas, and a sampling step spans several intervals.
    """

    edges: tuple[int, ...]  # step i uses the heads from edges[i] up to edges[i + 1]; the last is the number of heads
    top: float = 1.0  # the grid's highest sigma
    offsets: bool = False  # every head but the first is stored as its difference from the first

    @property
    def base_sigmas(self) -> tuple[float, ...]:
        return tuple(1 - edge / self.edges[-1] for edge in self.edges)

    def mix(self, shift: float) -> Tensor:
        """Return each stored head's weight in each step, [steps, heads], for the stream that has this shift.

        A head's weight is its interval's share of the step's fall in sigma.
        """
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
    """What one checkpoint or LoRA was trained for. A field is None where the file says nothing about it."""

    source: str  # its name in messages
    base_sigmas: tuple[float, ...] | None = None  # the sigmas before the shift, down to 0
    video_shift: float | None = None
    audio_shift: float | None = None
    fixed: bool = False  # no other schedule is accepted
    heads: PDDHeads | None = None
    task: str | None = None  # TEXT, KEYFRAMES or REFERENCES, if it was distilled for only one of them
    sparse: bool = False  # it was trained with VSA, at the three settings below
    tile: int | None = None
    sparsity: float | None = None
    ref_keep_rate: float | None = None
    caveat: str | None = None  # why its defaults may not be what it needs, and what to set

    def __str__(self) -> str:
        shifts = f" at shifts {self.video_shift:g} and {self.audio_shift:g}" if self.video_shift else ""
        made_for = f"Made for {len(self.base_sigmas) - 1} steps{shifts}." if self.base_sigmas else None
        return " ".join(filter(None, (made_for, self.caveat)))


def unknown_steps(loras: Sequence[DistillSpec]) -> list[str]:
    """List the warnings for a run that leaves its steps to these LoRAs."""
    has_steps = any(lora.base_sigmas for lora in loras)
    return [lora.caveat for lora in loras if lora.caveat and (lora.base_sigmas or not has_steps)]


def governing(checkpoint: DistillSpec, loras: Sequence[DistillSpec]) -> DistillSpec:
    """Return the spec that a run follows: the one with a fixed schedule if there is one, else the checkpoint's."""
    fixed = [spec for spec in (checkpoint, *loras) if spec.fixed]
    if len(fixed) > 1:
        raise H3Error(
            f"{fixed[0].source} and {fixed[1].source} are each distilled for a schedule of their own. Use the LoRA "
            "on MiniMax-H3 itself, and alone."
        )
    return fixed[0] if fixed else checkpoint


def schedule_for(
    spec: DistillSpec,
    loras: Sequence[DistillSpec],
    steps: int | None,
    sigmas: Iterable[float] | None,
    video_shift: float | None,
    audio_shift: float | None,
    denoise: float | None = None,
) -> Schedule:
    """Build a run's schedule. Each setting is the user's, else the LoRAs', else that of the governing `spec`."""
    if denoise is not None and (sigmas is not None or not 0 < finite_number("denoise", denoise) <= 1):
        raise H3Error(f"denoise is {denoise}. Give a number above 0 and up to 1, and leave it at 1 beside sigmas.")
    if spec.fixed:
        return _last_steps(_fixed_schedule(spec, steps, sigmas, video_shift, audio_shift), denoise)

    base_sigmas = None
    if steps is not None:
        base_sigmas = _base_sigmas_for(steps, loras)
    elif sigmas is None:
        base_sigmas = _default("steps", lambda trained: trained.base_sigmas, spec, loras)
    if video_shift is None:
        video_shift = _default("video_shift", lambda trained: trained.video_shift, spec, loras)
    if audio_shift is None:
        audio_shift = _default("audio_shift", lambda trained: trained.audio_shift, spec, loras)
    schedule = make_schedule(steps, sigmas, video_shift, audio_shift, base_sigmas)
    if denoise is None:
        return schedule
    if base_sigmas and steps is None:
        return _last_steps(schedule, denoise)

    # As in KSampler, all the steps are taken, as the last ones of a longer schedule.
    total_steps = int(schedule.steps / denoise)
    if total_steps > 100 * MAX_STEPS:
        raise H3Error(f"denoise is {denoise}, which leaves no room for {schedule.steps} steps. Raise it.")
    last_sigmas = [shifted(steps_left / total_steps, video_shift) for steps_left in range(schedule.steps, -1, -1)]
    return make_schedule(None, last_sigmas, video_shift, audio_shift)


def _default(setting: str, read: Callable[[DistillSpec], Any], spec: DistillSpec, loras: Sequence[DistillSpec]) -> Any:
    """Return the value that the LoRAs agree on for a setting, or that of `spec` if none of them has one."""
    source_by_value = {read(lora): lora.source for lora in loras if read(lora) is not None}
    if len(source_by_value) > 1:
        raise H3Error(
            f"{' and '.join(source_by_value.values())} were trained for different {setting}. Set {setting}, or use "
            "only one of them."
        )
    return next(iter(source_by_value), read(spec))


def _base_sigmas_for(steps: int, loras: Sequence[DistillSpec]) -> tuple[float, ...] | None:
    """Return the sigmas of a LoRA that was trained for this many steps. Whoever asks for that many means those."""
    for lora in loras:
        if lora.base_sigmas and len(lora.base_sigmas) - 1 == steps:
            return lora.base_sigmas
    return None


def _last_steps(schedule: Schedule, denoise: float | None) -> Schedule:
    """Keep the last `denoise` of the steps. A distilled model knows only the sigmas that it was trained on."""
    steps = schedule.steps if denoise is None else max(1, round(schedule.steps * denoise))
    return schedule.part(schedule.steps - steps, steps)


def _fixed_schedule(
    spec: DistillSpec,
    steps: int | None,
    sigmas: Iterable[float] | None,
    video_shift: float | None,
    audio_shift: float | None,
) -> Schedule:
    """Return the schedule that `spec` fixes, or the part of it that `sigmas` match. Refuse settings that differ."""
    assert spec.video_shift and spec.audio_shift
    trained = make_schedule(None, None, spec.video_shift, spec.audio_shift, spec.base_sigmas)
    if spec.heads:
        top = spec.heads.top
        trained = replace(trained, sigmas=tuple(top * sigma for sigma in trained.sigmas), top=top, scales_noise=True)
    for name, given, required in (
        ("steps", steps, trained.steps),
        ("video_shift", video_shift, trained.video_shift),
        ("audio_shift", audio_shift, trained.audio_shift),
    ):
        if given not in (None, required):
            raise H3Error(
                f"{name} is {given!r}, but {spec.source} was distilled for {required:g} only. Use {required:g}, or "
                f"leave {name} at its default (0 on the node)."
            )
    if sigmas is None:
        return trained

    asked = make_schedule(None, sigmas, trained.video_shift, trained.audio_shift)

    def distance(part: Schedule) -> float:
        return max(abs(a - b) for a, b in zip(asked.sigmas, part.sigmas, strict=True))

    parts = [trained.part(first, asked.steps) for first in range(trained.steps - asked.steps + 1)]
    nearest = min(parts, key=distance, default=None)
    if nearest is None or distance(nearest) > SIGMA_TOLERANCE:
        listed = ", ".join(f"{sigma:.4g}" for sigma in trained.sigmas)
        raise H3Error(
            f"{spec.source} was distilled for its own {trained.steps} steps only, at sigmas {listed}. Leave sigmas "
            "out, or give those or a run of them."
        )
    return replace(nearest, sigmas=asked.sigmas)
