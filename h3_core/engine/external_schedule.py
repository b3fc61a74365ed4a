"""The schedule of a run that another program's sampler steps, such as ComfyUI's.

There the steps and shifts are set on that program's nodes, so the messages here name those and none of our settings.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..errors import H3Error
from ..sampling.distillation import DistillSpec, schedule_for
from ..sampling.schedule import Schedule, make_schedule

ANY_SIGMAS = (1.0, 0.0)


def external_schedule(
    sigmas: Iterable[float] | None,
    shifts: tuple[float | None, float | None],
    recipe: DistillSpec,
    lora_recipes: Sequence[DistillSpec],
    notes: list[str],
) -> Schedule:
    """Check the sampler's sigmas and its video and audio shifts against the model. It adds notices to `notes`.

    The sigmas need not fall. Before the sampler has given them, only the result's shifts mean anything.
    """
    given = None if sigmas is None else tuple(sigmas)
    if recipe.fixed:
        schedule = _for_distilled_model(given, shifts, recipe, notes)
    else:
        _refuse_differing_shifts(shifts, lora_recipes)
        schedule = schedule_for(recipe, lora_recipes, None, ANY_SIGMAS, *shifts)
    return schedule if given is None else replace(schedule, sigmas=given, top=1.0)


def _for_distilled_model(
    sigmas: tuple[float, ...] | None, shifts: tuple[float | None, float | None], recipe: DistillSpec, notes: list[str]
) -> Schedule:
    """A PDD model has output layers for its own steps alone. Any other model runs on any schedule, only less well."""
    trained = schedule_for(recipe, (), None, None, None, None)
    try:
        return schedule_for(recipe, (), None, sigmas, *shifts)
    except H3Error:
        message = (
            f"{recipe.source} was distilled for its own {trained.steps} steps only, and this run has another schedule. "
            f"Choose {trained.steps} steps and the simple scheduler, with ModelSamplingMiniMaxH3 at "
            f"{trained.video_shift:g} and {trained.audio_shift:g} or removed."
        )
    if recipe.heads:
        raise H3Error(message)
    notes.append(message)
    return make_schedule(None, ANY_SIGMAS, shifts[0] or trained.video_shift, shifts[1] or trained.audio_shift)


def _refuse_differing_shifts(shifts: tuple[float | None, float | None], lora_recipes: Sequence[DistillSpec]) -> None:
    by_shifts = {(lora.video_shift, lora.audio_shift): lora.source for lora in lora_recipes if lora.video_shift}
    if len(by_shifts) > 1 and None in shifts:
        raise H3Error(
            f"{' and '.join(by_shifts.values())} were trained for different shifts. Use only one of them, or load them "
            "with ComfyUI's own LoRA loader, which leaves the shifts to you."
        )
