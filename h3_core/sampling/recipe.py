"""The schedule that a checkpoint or a distilled LoRA was trained for. It fills in what the user leaves unset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import H3Error
from .schedule import Schedule, make_schedule


@dataclass(frozen=True)
class Recipe:
    source: str
    ladder: tuple[float, ...] | None = None  # noise levels before the shift, down to 0
    video_shift: float | None = None
    audio_shift: float | None = None

    def __str__(self) -> str:
        shifts = f" at shifts {self.video_shift:g} and {self.audio_shift:g}" if self.video_shift else ""
        return f"Made for {len(self.ladder) - 1} steps{shifts}." if self.ladder else ""


def schedule_for(
    checkpoint: Recipe,
    loras: Sequence[Recipe],
    steps: int | None,
    sigmas: Iterable[float] | None,
    video_shift: float | None,
    audio_shift: float | None,
) -> Schedule:
    """Each setting is the user's, else the LoRAs', else the checkpoint's."""

    def default(field: str, setting: str) -> Any:
        brought = {value: recipe.source for recipe in loras if (value := vars(recipe)[field]) is not None}
        if len(brought) > 1:
            raise H3Error(
                f"{' and '.join(brought.values())} were trained for different {setting}. Set {setting}, or use only "
                "one of them."
            )
        return next(iter(brought), vars(checkpoint)[field])

    if steps is None:
        ladder = default("ladder", "steps") if sigmas is None else None
    else:  # a ladder of that length is the one meant
        ladders = (recipe.ladder for recipe in (*loras, checkpoint))
        ladder = next((own for own in ladders if own and len(own) - 1 == steps), None)
    return make_schedule(
        steps,
        sigmas,
        default("video_shift", "video_shift") if video_shift is None else video_shift,
        default("audio_shift", "audio_shift") if audio_shift is None else audio_shift,
        ladder,
    )
