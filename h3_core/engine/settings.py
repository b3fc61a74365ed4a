"""The arguments of `H3.generate` as JSON, which is how recipes, batches and films' scripts give them.

`recipe.py` writes this form, and docs/films.md describes it. Values are only converted here; a job's check judges them.
"""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..attention.sparse.config import SparseConfig
from ..cache.config import CacheConfig
from ..checkpoint import demo
from ..checkpoint.loras import Lora
from ..errors import H3Error, as_path
from ..inputs.conditions import Condition, Keyframe
from ..inputs.continuation import Continuation
from ..inputs.control import Control
from ..inputs.references import Reference
from ..inputs.soundtrack import OF_SOURCE
from .job import OUTPUT, SETTINGS
from .recipe_format import IN_MEMORY

JSON_SETTINGS = tuple(name for name in SETTINGS if name not in OUTPUT)
LISTS = ("conditions", "loras", "controls")  # a job's own are added to the shared ones
# Two ways to say one thing. A job that uses one of them drops the shared settings of the other.
ALTERNATIVES = (
    (("width", "height"), ("aspect_ratio", "short_edge")),
    (("frames",), ("seconds",)),
    (("steps",), ("sigmas",)),
)
# The key that names a condition's file, with the other keys that it may have.
CONDITION_KEYS = {
    "keyframe": ("frame",),
    "reference_image": ("short_edge",),
    "reference_video": ("short_edge", "fps", "audio"),
    "reference_audio": ("sample_rate",),
    "continuation": ("frames",),
}


def merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of one job among several: its own, and the shared ones that it does not replace."""
    own = {name: value for name, value in own.items() if value is not None}
    replaced = set(own)
    for first, second in ALTERNATIVES:
        for used, unused in ((first, second), (second, first)):
            if own.keys() & set(used):
                replaced.update(unused)
    result = {name: value for name, value in shared.items() if value is not None and name not in replaced} | own
    for name in LISTS:
        if name in own:
            result[name] = as_list(shared.get(name)) + as_list(own[name])
    return result


def as_list(items: Any) -> list[Any]:
    """Return a setting that takes several things as a list. It may also have been given one alone, or None."""
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, (str, dict)) else [items]


def check_keys(what: str, data: object, known: Collection[str]) -> dict[str, Any]:
    """Return a JSON object without its nulls, or raise if it is no object or has a key that is not `known`."""
    if not isinstance(data, dict):
        raise H3Error(f"{what} is {data!r:.60}. Give an object in braces, with any of: {', '.join(known)}.")
    for key in data:
        if key not in known:
            similar = difflib.get_close_matches(key.lower(), list(known), n=1)
            remedy = f"Did you mean {similar[0]}?" if similar else f"It takes: {', '.join(known)}."
            raise H3Error(f"{what} has no setting called {key!r:.60}. {remedy}")
    return {key: value for key, value in data.items() if value is not None}


class SettingsReader:
    """Turns JSON into the arguments of `H3.generate`.

    Relative paths start from `folder`. Without one every path is refused, for text from someone who may not read files.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def read(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the settings that are objects or paths in Python. The others pass as they are."""
        arguments = dict(data)
        readers = {"conditions": self._condition, "loras": self._lora, "controls": self._control}
        for name, value in data.items():
            if value is None:
                del arguments[name]
            elif name in readers:
                _refuse_data(name, value)
                arguments[name] = [readers[name](item) for item in as_list(value)]
            elif name in ("source", "mask", "noise") or (name == "soundtrack" and value != OF_SOURCE):
                arguments[name] = self.media(name, value)
            elif name == "sparse":
                arguments[name] = _sparse(value)
            elif name == "cache":
                arguments[name] = _cache(value)
        return arguments

    def path(self, name: str, value: Any) -> Path:
        _refuse_data(name, value)
        if self._folder is None:
            raise H3Error(f"{name} names a file, which this text may not do. Connect that input to the node instead.")
        as_path(name, value)  # which refuses what is no path
        return as_path(name, self._folder / os.path.expanduser(value))

    def media(self, name: str, value: Any) -> Any:
        """Convert a path, a list of paths, or a reference that gives a file its rate or sound. A number passes."""
        _refuse_data(name, value)
        if isinstance(value, list):
            return [self.path(name, item) for item in value]
        if isinstance(value, dict):
            return self._condition(value)
        return self.path(name, value) if isinstance(value, str) else value

    def _condition(self, data: Any) -> Condition:
        kinds = [kind for kind in CONDITION_KEYS if isinstance(data, dict) and data.get(kind) is not None]
        if len(kinds) != 1:
            raise H3Error(
                f"A condition is {data!r:.80}. Give an object with one of {', '.join(CONDITION_KEYS)}, like "
                '{"keyframe": "first.png", "frame": 0}.'
            )
        [kind] = kinds
        options = check_keys(f"A {kind}", data, (kind, *CONDITION_KEYS[kind]))
        media = self.media(kind, options.pop(kind))
        if "audio" in options:
            options["audio"] = self.media("audio", options["audio"])
        makers: dict[str, Any] = {
            "keyframe": Keyframe,
            "reference_image": Reference.image,
            "reference_video": Reference.video,
            "reference_audio": Reference.audio,
            "continuation": Continuation,
        }
        return makers[kind](media, **options)

    def _lora(self, data: Any) -> Lora:
        options = _options(Lora, "A LoRA", {"path": data} if isinstance(data, str) else data)
        return Lora(self.path("A LoRA's path", options.pop("path", None)), **options)

    def _control(self, data: Any) -> Control:
        options = _options(Control, "A control", data)
        if options.get("file") != demo.NAME:
            options["file"] = self.path("A control's file", options.get("file"))
        for name in options.keys() & {"video", "mask", "source"}:
            options[name] = self.media(f"A control's {name}", options[name])
        return Control(**options)


def _refuse_data(name: str, value: object) -> None:
    if isinstance(value, dict) and IN_MEMORY in value:
        raise H3Error(
            f"The {name} was data in memory, of which a recipe keeps only a digest. Give it again from Python, with "
            "the recipe's other settings."
        )


def _options(kind: Any, what: str, data: object) -> dict[str, Any]:
    return check_keys(what, data, [field.name for field in fields(kind)])


def _sparse(data: Any) -> SparseConfig:
    """Read the name of a method, or the settings."""
    return SparseConfig(data) if isinstance(data, str) else SparseConfig(**_options(SparseConfig, "sparse", data))


def _cache(data: Any) -> CacheConfig:
    """Read the name of a preset, a `preset` with changes, or all of a cache's settings."""
    if isinstance(data, str):
        return CacheConfig.preset(data)
    options = check_keys("cache", data, ["preset", *(field.name for field in fields(CacheConfig))])
    if "preset" in options:
        return CacheConfig.preset(options.pop("preset")).changed(**options)
    return CacheConfig(**data)  # with its nulls, since a max_consecutive of null means no cap
