"""The inputs of a recipe that are not at hand, and the recipes that make them again."""

import os
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.recipe_format import IN_MEMORY, IS_CLIP, MADE_FROM, is_whole
from ...engine.recorder import identify_file
from ...errors import H3Error
from ...media.tags import Recipe


class Source(NamedTuple):
    """An input of a recipe: a file, or data that was in memory."""

    digest: str
    path: str | None  # as the recipe has it
    is_clip: bool = False

    def __str__(self) -> str:
        return self.path or "an input that was in memory"


class Sources:
    """What a recipe needs before it can be followed. `folder` is that of the file which holds it."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._origins = {digest: origin for digest, origin in recipe.get(MADE_FROM, {}).items() if is_whole(origin)}
        self._folder = folder
        self.at_hand: dict[Source, object] = {}  # what takes the place of each source that was found or made
        self.to_make = self._plan(recipe)  # each after those that it needs itself

    def filled_in(self, recipe: Recipe) -> dict[str, Any]:
        """Return a recipe's settings with what is at hand in the place of its sources."""
        settings: dict[str, Any] = _replaced(recipe["settings"], recipe["files"], self.at_hand.get)
        return settings

    def _plan(self, recipe: Recipe) -> dict[Source, Recipe]:
        needs: dict[Source, list[Source]] = {}
        waiting = self._missing(recipe)
        while waiting:
            source = waiting.pop()
            if source not in needs:
                needs[source] = self._missing(self._origins[source.digest]) if source.digest in self._origins else []
                waiting += needs[source]
        lost = [source for source in needs if source.digest not in self._origins]
        if len(lost) == len(needs):
            return {}  # the job's own check names the setting
        if lost:
            raise H3Error(
                f"This needs {lost[0]}, which is gone and has no recipe. Put it back, or give it again from Python."
            )
        try:
            return {source: self._origins[source.digest] for source in TopologicalSorter(needs).static_order()}
        except CycleError:
            raise H3Error("The recipe says that a clip was made from itself. Give the original file.") from None

    def _missing(self, recipe: Recipe) -> list[Source]:
        sources: list[Source] = []
        _replaced(recipe["settings"], recipe["files"], lambda source, as_recorded: sources.append(source))
        return [source for source in sources if not self._find(source)]

    def _find(self, source: Source) -> bool:
        """Look for a file in its place, and then beside the recipe, since a project's folder may have moved."""
        if source.path is None:
            return False
        path = Path(os.path.expanduser(source.path))
        for candidate in (path, self._folder / path.name):
            if os.path.isfile(candidate) and identify_file(candidate)[0] == source.digest:
                self.at_hand[source] = source.path if candidate == path else str(candidate)
                return True
        return os.path.exists(path) and source.digest not in self._origins  # it has changed, and gets a warning


def _replaced(value: Any, files: Mapping[str, object], replace: Callable[[Source, Any], object]) -> Any:
    """Copy a part of a recipe's settings. `replace` gets each input, also as it is recorded, and gives its value."""
    if isinstance(value, dict) and IN_MEMORY in value:
        return replace(Source(str(value[IN_MEMORY]), None, IS_CLIP in value), value)
    if isinstance(value, dict):
        return {name: _replaced(item, files, replace) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, files, replace) for item in value]
    return replace(Source(str(files[value]), value), value) if isinstance(value, str) and value in files else value
