"""The inputs of a recipe that are gone, or were never files, and the recipes that make them again."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.recipe import IN_MEMORY, MADE_FROM, is_whole
from ...errors import H3Error
from ...inputs.clips import LATENTS_SUFFIX
from ...media.tags import Recipe

LOSSLESS_SUFFIX = ".mkv"


class Source(NamedTuple):
    """An input that is not at hand."""

    digest: str
    path: str | None  # as the recipe has it, or None for data in memory
    suffix: str  # of the file that takes its place

    def __str__(self) -> str:
        return self.path or "an input that was in memory"


def sources_to_make(recipe: Recipe) -> dict[Source, Recipe]:
    """Return the earlier clips that must be made first, each after those that it needs itself."""
    needed = _missing(recipe)
    found: dict[Source, Recipe] = {}
    for digest, origin in reversed(recipe.get(MADE_FROM, {}).items()):
        sources = [source for source in needed if source.digest == digest]
        if sources and is_whole(origin):
            found |= dict.fromkeys(sources, origin)
            needed = [source for source in needed if source not in sources] + _missing(origin)
    if found and needed:  # without `found`, the job's own check names the setting
        raise H3Error(
            f"This needs {needed[0]}, which is gone and has no recipe. Put it back, or give it again from Python."
        )
    return dict(reversed(found.items()))


def with_files(recipe: Recipe, files: Mapping[Source, Path]) -> Recipe:
    """Return a recipe whose settings name these files in place of their sources."""

    def file_for(source: Source, as_recorded: Any) -> Any:
        return str(files[source]) if source in files else as_recorded

    return recipe | {"settings": _replaced(recipe["settings"], recipe, file_for)}


def _missing(recipe: Recipe) -> list[Source]:
    sources: list[Source] = []
    _replaced(recipe["settings"], recipe, lambda source, as_recorded: sources.append(source))
    return sources


def _replaced(value: Any, recipe: Recipe, replace: Callable[[Source, Any], Any]) -> Any:
    """Copy a part of a recipe's settings, with the result of `replace` for each input that is not at hand."""
    if isinstance(value, dict) and IN_MEMORY in value:
        suffix = LOSSLESS_SUFFIX if recipe["kind"] == "join" else LATENTS_SUFFIX  # joining decodes nothing
        return replace(Source(str(value[IN_MEMORY]), None, suffix), value)
    if isinstance(value, dict):
        return {name: _replaced(item, recipe, replace) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, recipe, replace) for item in value]
    if isinstance(value, str) and value in recipe["files"] and not os.path.exists(os.path.expanduser(value)):
        return replace(Source(str(recipe["files"][value]), value, Path(value).suffix.lower()), value)
    return value
