"""Reading a recipe back from a file, and comparing it with the one that the same settings give today."""

import json
from pathlib import Path
from typing import Any

from ..errors import H3Error
from ..inputs.clips import LATENTS_SUFFIX
from ..latents import Latents
from ..media.tags import RECIPE_KEY, read_tag
from .recipe import MODEL_PATHS
from .recipe_format import DECODED_WITH, IN_MEMORY, RECIPE_FORMAT, SECTIONS, is_whole


def read_recipe(file: Path) -> dict[str, Any]:
    """Return the recipe in a video, WAV or PNG file, in saved latents, or in the JSON of a report or of a recipe."""
    if not file.is_file():
        raise H3Error(f"There is no file {file}. Give a clip that H3 Pool saved.")
    recipe = _find_recipe(file)
    if not isinstance(recipe, dict) or RECIPE_KEY not in recipe:
        raise H3Error(
            f"{file} holds no H3 Pool recipe. Give the original: editors and websites strip it from a copy. If ComfyUI "
            "saved the file, drag it into ComfyUI instead."
        )
    if recipe[RECIPE_KEY] != RECIPE_FORMAT:
        raise H3Error(
            f"{file} has a recipe of format {recipe[RECIPE_KEY]!r:.20}, and this release reads format {RECIPE_FORMAT}. "
            "Update H3 Pool."
        )
    if not is_whole(recipe):
        raise H3Error(f"The recipe in {file} is incomplete. It needs a kind and all of: {', '.join(SECTIONS)}.")
    return recipe


def _find_recipe(file: Path) -> object:
    suffix = file.suffix.lower()
    if suffix == LATENTS_SUFFIX:
        return Latents.load(file).recipe
    if suffix != ".json":
        return read_tag(file)
    try:
        # A command prints a line after its report, so only the first value is read.
        value, _ = json.JSONDecoder().raw_decode(file.read_text(encoding="utf-8-sig").lstrip())
    except (OSError, ValueError) as error:
        raise H3Error(f"Cannot read the JSON in {file}: {error}. Give a whole report, saved as UTF-8.") from None
    return value.get("recipe", value) if isinstance(value, dict) else None


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """List what has changed between a saved recipe and the one that its settings give now."""

    def changed(section: str) -> list[str]:
        return [name for name, value in new[section].items() if old[section].get(name, value) != value]

    found = [f"the weights of {part} are others" for part in changed("weights")]
    found += [f"{path} has changed" for path in changed("files")]
    if _data_in(old["settings"]) - _data_in(new["settings"]):
        found.append("an earlier clip came out otherwise. It had been edited, or these devices round differently")
    found += [f"h3-pool decode gave it another {name}, {file}" for name, file in old.get(DECODED_WITH, {}).items()]
    for section in ("sampling", "model"):
        for name in changed(section):
            if section == "sampling" or name not in MODEL_PATHS:
                found.append(f"{name} was {old[section][name]}, and is now {new[section][name]}")
    if old.get("version") != new["version"]:
        found.append(f"it was made by H3 Pool {old.get('version')}, and this is {new['version']}")
    return found


def _data_in(value: object) -> set[str]:
    """Return the digests of the inputs in memory among a recipe's settings."""
    if isinstance(value, dict):
        return {str(value[IN_MEMORY])} if IN_MEMORY in value else _data_in(list(value.values()))
    return set().union(*map(_data_in, value)) if isinstance(value, list) else set()
