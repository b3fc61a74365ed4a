"""A run's ControlNets: their files and settings, checked against the transformer and the schedule."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..architecture import ControlNetConfig, Part
from ..checkpoint import demo, demo_controlnet
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.controlnet import checked_places, config_of, open_controlnet
from ..errors import H3Error, as_path, finite_number
from ..geometry import ClipShape
from ..inputs.control import Control, EncodedControl
from ..inputs.control_media import ControlMedia
from ..rpc.run_config import ControlConfig
from ..sampling.schedule import Schedule, shifted
from ..weights.component import Component


@dataclass(frozen=True, eq=False)
class ResolvedControl:
    """A ControlNet of one run."""

    file: Component
    settings: ControlConfig  # as the workers get them
    hint: ControlMedia | Tensor | Callable[[ClipShape], Tensor]  # what it is made from, or the finished one

    @property
    def network(self) -> ControlNetConfig:
        return config_of(self.file)

    @property
    def videos_to_encode(self) -> int:
        """How often the video VAE encodes a whole clip for its hint."""
        if not isinstance(self.hint, ControlMedia):
            return 0
        return (self.hint.video is not None) + (self.hint.mask is not None)

    def active_steps(self, schedule: Schedule) -> list[int]:
        return [step for step, sigma in enumerate(schedule.sigmas[:-1]) if self.settings.is_active_at(sigma)]

    def report(self, schedule: Schedule) -> dict[str, Any]:
        settings = self.settings
        return {
            "path": settings.model.path,
            "strength": settings.strength,
            "blocks": list(settings.places),
            "steps": self.active_steps(schedule),
        }


def open_controls(
    controls: Iterable[Control | EncodedControl] | None, checkpoint: Checkpoint, schedule: Schedule
) -> tuple[ResolvedControl, ...]:
    """Check the ControlNets, and return those that are switched on. One at strength 0 is checked like the others."""
    if controls is None:
        return ()
    given = list(controls) if isinstance(controls, Iterable) else [controls]
    if not all(isinstance(control, Control | EncodedControl) for control in given):
        raise H3Error('controls must be a list of Control, like [Control(file, video="depth.mp4")].')
    resolved = [_open_control(control, checkpoint, schedule) for control in given]
    return tuple(control for control in resolved if control.settings.strength != 0)


def _open_control(control: Control | EncodedControl, checkpoint: Checkpoint, schedule: Schedule) -> ResolvedControl:
    strength = finite_number("A ControlNet's strength", control.strength)
    if control.file == demo.NAME:
        path = demo_controlnet.beside(checkpoint.components[Part.DIT])
    else:
        path = as_path("A ControlNet's file", control.file)
    file = open_controlnet(path, checkpoint.dit)
    network = config_of(file)
    places = network.places

    if isinstance(control, EncodedControl):
        if control.places is not None:
            places = checked_places(control.places, len(places), checkpoint.dit, "places")
        sigmas = finite_number("sigma_start", control.sigma_start), finite_number("sigma_end", control.sigma_end)
        return ResolvedControl(file, ControlConfig(file.address, places, strength, *sigmas), control.hint)

    if control.mask is not None and network.hint_channels == checkpoint.dit.video_channels:
        raise H3Error(f"{path} was not trained to paint in. Give it no mask, or use a Fun ControlNet-Union.")
    sigmas = _sigma_range(control, schedule)
    return ResolvedControl(file, ControlConfig(file.address, places, strength, *sigmas), ControlMedia(control))


def _sigma_range(control: Control, schedule: Schedule) -> tuple[float, float]:
    """Turn `start` and `end` into sigmas as ComfyUI does: they are shares of the whole schedule before its shift."""
    start = finite_number("A ControlNet's start", control.start)
    end = finite_number("A ControlNet's end", control.end)
    if not 0 <= start <= end <= 1:
        raise H3Error(f"A ControlNet's start is {start:g} and its end is {end:g}. Give 0 <= start <= end <= 1.")
    return shifted(1 - start, schedule.video_shift), shifted(1 - end, schedule.video_shift)


def control_notices(controls: Iterable[ResolvedControl], schedule: Schedule | None) -> list[str]:
    """List the warnings about these ControlNets. `schedule` is None if the sampler has not given its sigmas yet."""
    notices: list[str] = []
    for control in controls:
        name = control.file.path.name
        notices += control.file.notices
        if schedule is not None and not control.active_steps(schedule):
            notices.append(f"{name} has no effect, because no step lies between its start and its end. Widen them.")
        if isinstance(control.hint, ControlMedia) and control.hint.mask and not control.hint.source:
            notices.append(f"{name} has a mask but no source, so it is told that all outside the mask is black.")
    return notices
