"""A recipe: all that decided a clip, as JSON. Its settings have the form that `settings.py` reads.

docs/output.md describes the format.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from PIL import Image
from torch import Tensor

from ..architecture import Part
from ..attention.sparse.config import SparseConfig
from ..cache.config import CacheConfig
from ..checkpoint import demo
from ..clip import Clip
from ..errors import H3Error, as_path, is_integer, is_number
from ..geometry import ClipShape, Latents
from ..inputs.clips import LATENTS_SUFFIX
from ..inputs.conditions import Keyframe
from ..inputs.continuation import Continuation
from ..inputs.references import Reference
from ..media.formats import FORMATS, PNG
from ..media.tags import RECIPE_KEY, SAVED_AS, Recipe, read_tag
from .execution import ExecutionConfig
from .fingerprints import data_fingerprint, file_fingerprint
from .params import ResolvedParams

VERSION = "0.1.0"  # of H3 Pool; a test holds it to pyproject.toml's
RECIPE_FORMAT = 1
IN_MEMORY = "in_memory"  # the key that stands for an input that was given as data, not as a file
MADE_FROM = "made_from"  # the key of the recipes of the inputs that H3 Pool made, by those inputs' digests
KINDS = ("clip", "image", "film", "join")
SECTIONS = ("settings", "model", "sampling", "weights", "files")

MODEL_PATHS = ("model", "text_encoder", "video_vae", "audio_vae", "tokenizer", "embeddings")
MEDIA_SETTINGS = ("conditions", "loras", "controls", "source", "mask", "soundtrack", "noise")  # they may name files
SIZE_SETTINGS = ("width", "height", "frames", "aspect_ratio", "short_edge", "seconds")
# The text in those settings that is not a path.
WORDS = {"soundtrack": "source", "file": demo.NAME}
WORD_FIELDS = ("qkv_layout",)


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
    recorder = Recorder()
    settings = {"clips": [recorder.media("A clip", clip) for clip in clips], "overlap": overlap}
    heading = {RECIPE_KEY: RECIPE_FORMAT, "version": VERSION, "kind": "join"}
    return heading | {section: {} for section in SECTIONS} | {"settings": settings} | recorder.inputs()


def is_whole(recipe: object) -> TypeGuard[Recipe]:
    """Return whether a value is a recipe of this format, with all its sections."""
    if not isinstance(recipe, dict) or recipe.get(RECIPE_KEY) != RECIPE_FORMAT or recipe.get("kind") not in KINDS:
        return False
    sections = [*(recipe.get(section) for section in SECTIONS), recipe.get(MADE_FROM, {}), recipe.get(SAVED_AS, {})]
    return all(isinstance(section, dict) for section in sections)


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


def recorded_path(path: Path) -> str:
    """Write an absolute path with ~ for the home folder, so that a shared clip does not tell the user's name."""
    home = os.path.expanduser("~")
    return f"~/{path.relative_to(home).as_posix()}" if path.is_relative_to(home) else str(path)


class Recorder:
    """Turns the arguments of `H3.generate` into JSON, and gathers what identifies the inputs that they name."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self._made_from: dict[str, Recipe] = {}

    def inputs(self) -> dict[str, Any]:
        """Return a recipe's sections about the inputs so far: the files' digests, and the earlier clips' recipes."""
        return {"files": self._files} | ({MADE_FROM: self._made_from} if self._made_from else {})

    def settings(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Record the arguments that are set."""
        recorded = {
            name: self.media(name, value) if name in MEDIA_SETTINGS else _plain(value)
            for name, value in arguments.items()
        }
        return {name: value for name, value in recorded.items() if value not in (None, [])}

    def media(self, name: str, value: Any) -> Any:
        """Record a value whose text is a path, and whose tensors are pictures, sounds or latents."""
        if isinstance(value, (str, os.PathLike)):
            return value if name in WORD_FIELDS or value == WORDS.get(name) else self._file(name, value)
        if isinstance(value, (Tensor, np.ndarray, Image.Image, Clip, Latents)):
            return self._data(value)
        if isinstance(value, Keyframe):
            return {"keyframe": self.media("A keyframe", value.image), "frame": _plain(value.frame)}
        if isinstance(value, Continuation):
            return {"continuation": self.media("A continuation", value.clip), "frames": _plain(value.frames)}
        if isinstance(value, Reference):
            return self._reference(value)
        if is_dataclass(value):
            recorded = {field.name: self.media(field.name, vars(value)[field.name]) for field in fields(value)}
            return {field: item for field, item in recorded.items() if item is not None}
        if isinstance(value, Iterable):
            items = [self.media(name, item) for item in value]
            is_data = any(isinstance(item, dict) and IN_MEMORY in item for item in items)
            return {IN_MEMORY: data_fingerprint(json.dumps(items))} if is_data else items
        return _plain(value)

    def _reference(self, reference: Reference) -> dict[str, Any]:
        recorded = {
            f"reference_{reference.kind}": self.media("A reference", reference.source),
            "short_edge": reference.short_edge,
            "fps" if reference.kind == "video" else "sample_rate": _plain(reference.rate),
            "audio": None if reference.soundtrack is True else self.media("audio", reference.soundtrack),
        }
        return {name: value for name, value in recorded.items() if value is not None}

    def _file(self, name: str, value: str | os.PathLike[str]) -> str:
        path = as_path(name, value)
        recorded = recorded_path(path)
        self._files[recorded] = file_fingerprint(path)
        self._add_origin(self._files[recorded], _recipe_of_file(path))
        return recorded

    def _data(self, value: object) -> dict[str, str]:
        digest = data_fingerprint(value)
        latents = value.latents if isinstance(value, Clip) else value
        if isinstance(latents, Latents):
            self._add_origin(digest, latents.recipe)
        return {IN_MEMORY: digest}

    def _add_origin(self, digest: str, recipe: object) -> None:
        """Note an input's recipe. All the recipes stand side by side, each after those of its own inputs."""
        if is_whole(recipe):
            own = {name: section for name, section in recipe.items() if name != MADE_FROM}
            for key, origin in (recipe.get(MADE_FROM, {}) | {digest: own}).items():
                self._made_from.setdefault(key, origin)


def _recipe_of_file(path: Path) -> object:
    """Return the recipe that makes an input file, if it has one."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in (*FORMATS, LATENTS_SUFFIX):
        return None
    if suffix == LATENTS_SUFFIX:
        try:
            return Latents.load(path).recipe
        except H3Error:  # it is a LoRA or a ControlNet
            return None
    recipe = read_tag(path)
    is_one_frame_of_many = recipe is not None and FORMATS[suffix] is PNG and recipe.get("kind") != "image"
    return None if is_one_frame_of_many else recipe


def _plain(value: Any) -> Any:
    """Record a number, a word, a list of them, or the settings of the cache or of sparse attention."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (CacheConfig, SparseConfig)):
        return {name: _plain(setting) for name, setting in vars(value).items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(item) for item in value]
    if is_number(value):
        return int(value) if is_integer(value) else float(value)
    return value if isinstance(value, (str, bool, type(None))) else {IN_MEMORY: data_fingerprint(value)}
