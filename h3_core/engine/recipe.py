"""A recipe: all that decided a clip, as JSON. Its settings have the form that `settings.py` reads.

docs/output.md describes the format.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..architecture import Part
from ..checkpoint import demo
from ..errors import as_path, is_number
from ..geometry import ClipShape, Latents
from ..media.tags import RECIPE_KEY, Recipe
from .execution import ExecutionConfig
from .params import ResolvedParams
from .recipe_format import RECIPE_FORMAT, SECTIONS, is_whole
from .recorder import Recorder, recorded_path

VERSION = "0.1.0"  # of H3 Pool; a test holds it to pyproject.toml's

MODEL_PATHS = ("model", "text_encoder", "video_vae", "audio_vae", "tokenizer", "embeddings")
SIZE_SETTINGS = ("width", "height", "frames", "aspect_ratio", "short_edge", "seconds")


def clip_recipe(
    model: Mapping[str, Any],
    execution: ExecutionConfig,
    sampling: ResolvedParams,
    shape: ClipShape,
    prompt: str,
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    """Describe a checked job. `model` and `settings` are the arguments of `H3.load` and `H3.generate`."""
    size = {"width": shape.width, "height": shape.height}
    if shape.frames > 1:
        size["frames"] = shape.frames
    others = {name: value for name, value in settings.items() if name not in (*SIZE_SETTINGS, "seed", "still")}
    recorder = Recorder()
    schedule = sampling.schedule
    return {
        RECIPE_KEY: RECIPE_FORMAT,
        "version": VERSION,
        "kind": "clip" if shape.frames > 1 else "image",
        "settings": {"prompt": prompt, "seed": sampling.seed, **size, **recorder.settings(others)},
        "model": _model_arguments(model, sampling) | {"attention": execution.attention, "dtype": execution.dtype},
        "sampling": {
            "variant": sampling.checkpoint.variant,
            "sampler": sampling.sampler,
            "steps": schedule.steps,
            "video_shift": schedule.video_shift,
            "audio_shift": schedule.audio_shift,
        },
        "weights": {part.value: network.digest[:16] for part, network in sampling.checkpoint.components.items()},
        **recorder.inputs(),
    }


def join_recipe(clips: Iterable[object], overlap: int) -> Recipe:
    """Describe the joining of some videos. No model takes part, so the prompts are in the videos' own recipes."""
    recorder = Recorder(reads_frames=True)
    return _recipe("join", {"clips": [recorder.media("A clip", clip) for clip in clips], "overlap": overlap}, recorder)


def resize_recipe(latents: Latents, shape: ClipShape) -> Recipe | None:
    """Describe the resizing of latents, with the model that made them. Without a recipe of theirs there is none."""
    if not is_whole(latents.recipe):
        return None
    recorder = Recorder()
    settings = recorder.settings({"source": latents, "width": shape.width, "height": shape.height})
    return _recipe("resize", settings, recorder) | {"model": latents.recipe["model"]}


def excerpt_recipe(soundtrack: object, first: int, end: int) -> Recipe:
    """Describe the stretch of a film's soundtrack that lies under the frames from `first` up to `end`."""
    recorder = Recorder()
    return _recipe("excerpt", recorder.settings({"soundtrack": soundtrack, "first": first, "end": end}), recorder)


def _recipe(kind: str, settings: dict[str, Any], recorder: Recorder) -> Recipe:
    """Return the recipe of a step that samples nothing."""
    heading = {RECIPE_KEY: RECIPE_FORMAT, "version": VERSION, "kind": kind}
    return heading | {section: {} for section in SECTIONS} | {"settings": settings} | recorder.inputs()


def identity(recipe: Mapping[str, Any]) -> str:
    """Return a digest that two recipes share if they make the same clip, wherever their files lie."""

    def by_contents(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: by_contents(item) for name, item in value.items()}
        if isinstance(value, list):
            return [by_contents(item) for item in value]
        if is_number(value):
            return int(value) if value == value // 1 else value  # 1 and 1.0 are the same setting
        return recipe["files"].get(value, value) if isinstance(value, str) else value

    model = {name: value for name, value in recipe["model"].items() if name not in MODEL_PATHS}
    decisive = [recipe["kind"], by_contents(recipe["settings"]), model, recipe["sampling"], recipe["weights"]]
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def _model_arguments(model: Mapping[str, Any], sampling: ResolvedParams) -> dict[str, Any]:
    """Return the arguments that load this model again. Without the user's own, each network is named by its path."""
    if not model:
        checkpoint = sampling.checkpoint
        model = {part.value: network.path for part, network in checkpoint.components.items()}
        model["model"] = model.pop(Part.DIT.value)
        model |= {"tokenizer": checkpoint.tokenizer, "variant": checkpoint.variant}
    arguments: dict[str, Any] = {}
    for name, value in model.items():
        if name not in MODEL_PATHS or (name, value) == ("model", demo.NAME):
            arguments[name] = value
        elif isinstance(value, (list, tuple)):
            arguments[name] = [recorded_path(as_path(name, folder)) for folder in value]
        elif value is not None:
            arguments[name] = recorded_path(as_path(name, value))
    return {name: value for name, value in arguments.items() if value not in (None, "auto", [])}
