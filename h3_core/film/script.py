"""A film's script: its shots as text, one prompt or one JSON object of settings for each."""

from pathlib import Path
from typing import Any

from ..engine.prompt_list import Entry, convert_all, parse_prompt_list, read_prompt_list, take_prompt
from ..engine.settings import JSON_SETTINGS, SettingsReader, check_keys
from .shots import Shot

SHOT_KEYS = ("prompt", "overlap", *JSON_SETTINGS)


def read_shots(path: Path) -> list[Shot]:
    """Read a script file. Relative paths in it start from its folder."""
    return _shots(read_prompt_list(path), str(path), path.parent)


def parse_shots(text: str, folder: Path | None = None) -> list[Shot]:
    """Read a script's text. Relative paths in it start from `folder`, and without one it may name no file."""
    return _shots(parse_prompt_list(text), "The list of shots", folder)


def shot_from_json(data: object, folder: Path | None) -> Shot:
    settings: dict[str, Any] = check_keys("A shot", data, SHOT_KEYS)
    return Shot(take_prompt(settings), **SettingsReader(folder).read(settings))


def _shots(entries: list[Entry], source: str, folder: Path | None) -> list[Shot]:
    return convert_all(entries, source, lambda line, data: shot_from_json(data, folder))
