"""Typed look-ups in the JSON files that come with weights.

The functions here are converters for `Settings.get`. Each raises ValueError for a value of the wrong kind, and `get`
turns that into an H3Error that names the file and the key.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import H3Error, is_number
from .safetensors_file import read_json

T = TypeVar("T")


def count(value: Any) -> int:
    """Accept a whole number from 0 up, even one written like 3.0."""
    if not is_number(value) or value != int(value) or not 0 <= value < 2**31:
        raise ValueError
    return int(value)


def size(value: Any) -> int:
    """Accept a whole number from 1 up."""
    if count(value) == 0:
        raise ValueError
    return int(value)


def number(value: Any) -> float:
    """Accept a finite number."""
    if not is_number(value) or not math.isfinite(value):
        raise ValueError
    return float(value)


def positive(value: Any) -> float:
    """Accept a finite number above 0."""
    if number(value) <= 0:
        raise ValueError
    return float(value)


def list_of(item: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """Make a converter that accepts a list and converts each entry with `item`."""

    def convert(value: Any) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError
        return tuple(item(entry) for entry in value)

    return convert


class _Entry(NamedTuple):
    source: object
    key: str
    value: Any


class Settings:
    """Several JSON objects, searched in order. A key with dots reaches into nested objects."""

    def __init__(self, sources: Iterable[tuple[object, dict[str, Any]]] = ()) -> None:
        self.sources = list(sources)  # pairs of a name for messages and a JSON object

    @staticmethod
    def read(*paths: Path) -> "Settings":
        """Read those of the JSON files that exist."""
        return Settings((path, read_json(path)) for path in paths if path.is_file())

    def _find(self, keys: Iterable[str]) -> _Entry | None:
        for source, values in self.sources:
            for key in keys:
                value: Any = values
                for step in key.split("."):
                    value = value.get(step) if isinstance(value, dict) else None
                if value is not None:
                    return _Entry(source, key, value)
        return None

    def get(self, convert: Callable[[Any], T], default: T, *keys: str) -> T:
        """Return the converted value of the first of `keys` that is set, else `default`.

        It takes several keys because the published layouts spell one setting differently.
        """
        entry = self._find(keys)
        if entry is None:
            return default
        try:
            return convert(entry.value)
        except (ValueError, TypeError, OverflowError):
            raise H3Error(
                f"{entry.source} has an unusable {entry.key}: {entry.value!r:.80}. Restore the published file."
            ) from None

    def require(self, expected: object, *keys: str) -> None:
        """Raise if the setting is present and differs from `expected`, the only value that H3's architecture has."""
        entry = self._find(keys)
        if entry is not None and entry.value != expected:
            raise H3Error(
                f"{entry.source} sets {entry.key} to {entry.value!r:.80}, but H3 has {expected!r}. "
                "Use MiniMax-H3's own files."
            )
