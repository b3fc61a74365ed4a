"""Turning a job's arguments into JSON, with the digests of its inputs and the recipes of those that we made."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..attention.sparse.config import SparseConfig
from ..cache.config import CacheConfig
from ..checkpoint import demo
from ..clip import Clip
from ..errors import H3Error, as_path, is_integer, is_number
from ..geometry import Latents
from ..inputs.clips import LATENTS_SUFFIX
from ..inputs.conditions import Keyframe
from ..inputs.continuation import Continuation
from ..inputs.references import Reference
from ..media.formats import FORMATS, PNG
from ..media.tags import Recipe, read_tag
from .fingerprints import data_fingerprint, file_fingerprint
from .recipe_format import IN_MEMORY, IS_CLIP, MADE_FROM, is_whole

MEDIA_SETTINGS = ("conditions", "loras", "controls", "source", "mask", "soundtrack", "noise")  # they may name files
# The text in those settings that is not a path.
WORDS = {"soundtrack": "source", "file": demo.NAME}
WORD_FIELDS = ("qkv_layout",)


@dataclass(frozen=True)
class StandIn:
    """A file that was made again in the place of another. A recipe records it under that one's name."""

    path: Path
    recorded: str

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def recorded_path(path: Path) -> str:
    """Write an absolute path with ~ for the home folder, so that a shared clip does not tell the user's name."""
    home = os.path.expanduser("~")
    return f"~/{path.relative_to(home).as_posix()}" if path.is_relative_to(home) else str(path)


class Recorder:
    """Turns the arguments of `H3.generate` into JSON, and gathers what identifies the inputs that they name."""

    def __init__(self, reads_frames: bool = False) -> None:
        """`reads_frames` says that the job uses a `Clip`'s frames, which may have been edited, and not its latents."""
        self._reads_frames = reads_frames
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
        recorded = value.recorded if isinstance(value, StandIn) else recorded_path(path)
        self._files[recorded], origin = identify_file(path)
        self._add_origin(self._files[recorded], origin)
        return recorded

    def _data(self, value: object) -> dict[str, Any]:
        if isinstance(value, Clip):
            digest = data_fingerprint([value, value.video] if self._reads_frames else value)
            self._add_origin(digest, value.report.get("recipe"))
            return {IN_MEMORY: digest, IS_CLIP: True}
        digest = data_fingerprint(value)
        self._add_origin(digest, value.recipe if isinstance(value, Latents) else None)
        return {IN_MEMORY: digest}

    def _add_origin(self, digest: str, recipe: object) -> None:
        """Note an input's recipe. It and those of its own inputs stand side by side, so a long chain does not nest."""
        if is_whole(recipe):
            own = {name: section for name, section in recipe.items() if name != MADE_FROM}
            self._made_from |= recipe.get(MADE_FROM, {}) | {digest: own}


def identify_file(path: Path) -> tuple[str, object]:
    """Return an input file's digest, and the recipe that makes it if it has one."""
    suffix = path.suffix.lower()
    if suffix == LATENTS_SUFFIX:
        with suppress(H3Error):  # it may be a LoRA or a ControlNet
            latents = Latents.load(path)
            return data_fingerprint(latents), latents.recipe  # the order of a file's metadata is random
    recipe = read_tag(path) if suffix in FORMATS and path.is_file() else None
    is_one_frame_of_many = recipe is not None and FORMATS[suffix] is PNG and recipe.get("kind") != "image"
    return file_fingerprint(path), None if is_one_frame_of_many else recipe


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
