"""A film's plan: where each shot lies, and the job that makes it. Every shot is checked before any is made."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..engine.engine import Engine
from ..engine.job import OUTPUT, Job
from ..engine.recipe import excerpt_recipe
from ..engine.recipe_format import IN_MEMORY, MADE_FROM
from ..engine.recorder import Recorder
from ..engine.settings import as_list, merged
from ..errors import H3Error, whole_number
from ..geometry import SIDE_STEP, ClipShape, Latents, resolve_shape
from ..inputs.conditions import Keyframe, prepare_inputs
from ..inputs.continuation import Continuation
from ..inputs.control import Control
from ..media.output import Output
from ..media.video import Poll
from ..sampling.noise import MAX_SEED, latent_shapes
from .shots import CUT, Shot, Span, checked_overlap, reusable
from .soundtrack import FilmSoundtrack

FRAME_SIZE = ("width", "height", "aspect_ratio", "short_edge")
LENGTH = ("frames", "seconds")
ONLY_FOR_SHOTS = ("source", "mask", "denoise", "noise")  # each describes one clip's frames


class FilmPlan:
    """The checked shots of a film. `settings` are those of `generate` that hold for all of them."""

    def __init__(
        self,
        engine: Engine,
        shots: object,
        overlap: int,
        settings: dict[str, Any],
        output: Output | None,
        poll: Poll = lambda: None,
    ) -> None:
        self._engine = engine
        self._output = output
        self._poll = poll
        self._overlap = checked_overlap(overlap)
        self._given = reusable(settings)
        self.shots = _checked_shots(shots)
        _refuse_misplaced(self._given, self.shots)
        self._seed = whole_number("seed", self._given.get("seed", 0), 0, MAX_SEED)
        self.soundtrack = FilmSoundtrack(self._given["soundtrack"]) if "soundtrack" in self._given else None
        self.spans = self._lay_out()
        self._frame_size = {name: self._given[name] for name in FRAME_SIZE if name in self._given}

        first = self.job(0, None)
        self.shape = ClipShape(first.shape.width, first.shape.height, self.spans[-1].end)
        self._frame_size = {"width": self.shape.width, "height": self.shape.height}
        self.steps = [first.sampling.schedule.steps]  # of each shot
        for index in range(1, len(self.shots)):
            self.steps.append(self.job(index, self._blank_latents(index - 1)).sampling.schedule.steps)
        self.recipe = self._recipe(first.recipe)
        self.notices = self.soundtrack.notices(self.shape.frames) if self.soundtrack else []

    def job(self, index: int, previous: Latents | None) -> Job:
        """Return the job of a shot, given the latents of the one before it."""
        shot, span = self.shots[index], self.spans[index]
        shared = {name: value for name, value in self._given.items() if name not in (*FRAME_SIZE, *LENGTH)}
        shared |= self._frame_size | {"seed": (self._seed + index) & MAX_SEED}
        shared["conditions"] = self._conditions_during(span)
        shared["controls"] = [_from_frame(control, span.start) for control in as_list(shared.get("controls"))]
        with naming_shot(index):
            if self.soundtrack is not None:
                shared["soundtrack"] = self.soundtrack.under(span.start, span.end)
            settings = merged(shared, shot.settings | {"frames": span.frames, "seconds": None})
            if span.overlap:
                assert previous is not None
                settings["conditions"].append(Continuation(previous, span.overlap))
            # The job writes no file. With one, its check knows that the frames need not all fit in memory.
            output = self._output.path if self._output else None
            job = self._engine.check(shot.prompt, poll=self._poll, output=output, **settings)
        if self.soundtrack is not None and self.soundtrack.path is not None:  # the job saw only its samples
            digest = job.recipe["settings"]["soundtrack"][IN_MEMORY]
            job.recipe.setdefault(MADE_FROM, {})[digest] = excerpt_recipe(self.soundtrack.path, span.start, span.end)
        return job

    def _lay_out(self) -> list[Span]:
        spans: list[Span] = []
        for index, shot in enumerate(self.shots):
            with naming_shot(index):
                overlap, frames = self._overlap_of(index, shot), self._length_of(shot)
                if overlap >= frames:
                    raise H3Error(
                        f"Its overlap of {overlap} frames is as long as the shot or longer. The shot has {frames} "
                        "frames, which include the overlap. Make it longer, or the overlap shorter."
                    )
                if spans and overlap > spans[-1].frames:
                    raise H3Error(
                        f"Its overlap of {overlap} frames is longer than the shot before, which has "
                        f"{spans[-1].frames}. Make that longer, or the overlap shorter."
                    )
            spans.append(Span(spans[-1].end - overlap if spans else 0, frames, overlap))
        return spans

    def _overlap_of(self, index: int, shot: Shot) -> int:
        if index > 0:
            return self._overlap if shot.overlap is None else shot.overlap
        if shot.overlap:
            raise H3Error("It has an overlap, but no shot before it. To extend a clip, give the film a Continuation.")
        return CUT

    def _length_of(self, shot: Shot) -> int:
        """Return a shot's frames: as it says, else as the film says, else those of its own source or soundtrack."""
        settings = merged({name: self._given.get(name) for name in LENGTH}, shot.settings)
        length = {name: settings[name] for name in LENGTH if name in settings}
        if length or not settings.keys() & {"source", "soundtrack"}:
            return resolve_shape(width=SIDE_STEP, height=SIDE_STEP, **length).frames
        media: dict[str, Any] = {name: settings.get(name) for name in ("source", "soundtrack")}
        return prepare_inputs(None, self._poll, width=SIDE_STEP, height=SIDE_STEP, **media).shape.frames

    def _conditions_during(self, span: Span) -> list[Any]:
        """Return the film's conditions that fall to a shot: all references, and the keyframes that it shows."""
        frames = self.spans[-1].end
        conditions = []
        for condition in as_list(self._given.get("conditions")):
            if isinstance(condition, Keyframe):
                frame = whole_number("A keyframe's frame in the film", condition.frame, -frames, frames - 1) % frames
                if span.first_shown <= frame < span.end:
                    conditions.append(replace(condition, frame=frame - span.start))
            elif span is self.spans[0] or not isinstance(condition, Continuation):
                conditions.append(condition)
        return conditions

    def _blank_latents(self, index: int) -> Latents:
        """Return zeros that stand in for a shot's latents, so that the next shot can be checked before it is made."""
        shape = replace(self.shape, frames=self.spans[index].frames)
        return Latents(*(torch.zeros(size) for size in latent_shapes(self._engine.checkpoint.dit, shape)))

    def _recipe(self, of_first_shot: dict[str, Any]) -> dict[str, Any]:
        recorder = Recorder()
        shared = {name: value for name, value in self._given.items() if name not in (*FRAME_SIZE, *LENGTH)}
        settings = recorder.settings(shared | self._frame_size | {"seed": self._seed, "overlap": self._overlap})
        shots = [
            {"prompt": shot.prompt}
            | recorder.settings(shot.settings | {"frames": span.frames, "seconds": None, "overlap": shot.overlap})
            for shot, span in zip(self.shots, self.spans, strict=True)
        ]
        shared_sections = {name: section for name, section in of_first_shot.items() if name != MADE_FROM}
        return shared_sections | {"kind": "film", "settings": settings | {"shots": shots}} | recorder.inputs()


@contextmanager
def naming_shot(index: int) -> Iterator[None]:
    """Begin the message of any H3Error with the shot's number. The error keeps its type and its attributes."""
    try:
        yield
    except H3Error as error:
        error.args = (f"Shot {index + 1}: {error}",)
        raise


def _checked_shots(shots: object) -> list[Shot]:
    given = list(shots) if isinstance(shots, Iterable) and not isinstance(shots, str) else []
    if not given or not all(isinstance(shot, (Shot, str)) for shot in given):
        raise H3Error('A film needs a list of shots, like [Shot("They march in", seconds=8), Shot("They leave")].')
    return [Shot(shot) if isinstance(shot, str) else shot for shot in given]


def _refuse_misplaced(settings: dict[str, Any], shots: Sequence[Shot]) -> None:
    """Refuse a setting of the film's that only a shot can have, and the reverse."""
    for name in ONLY_FOR_SHOTS:
        if name in settings and not (name == "denoise" and settings[name] == 1):
            raise H3Error(f"{name} describes one clip, not a film. Give it to a shot: Shot(prompt, {name}=...).")
    for name in ("save_latents", "resume"):
        if name in settings:
            raise H3Error(f"A film has no {name}. It saves each shot's latents in the folder keep, and resumes there.")
    for_the_film = (*FRAME_SIZE, *OUTPUT, *(["soundtrack"] if "soundtrack" in settings else []))
    for index, shot in enumerate(shots):
        if misplaced := [name for name in for_the_film if name in shot.settings]:
            raise H3Error(f"Shot {index + 1}: {misplaced[0]} is the same for the whole film. Give it only to the film.")


def _from_frame(control: Any, frame: int) -> Any:
    """Return a control for a shot that starts at this frame of the film. What is no control is refused later."""
    return replace(control, first_frame=control.first_frame + frame) if isinstance(control, Control) else control
