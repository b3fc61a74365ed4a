"""Typed look-ups in the JSON files that come with weights."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import H3Error
from .safetensors_file import read_json

T = TypeVar("T")


def count(value: Any) -> int:
    if isinstance(value, bool) or value != int(value) or not 0 <= value < 2**31:
        raise ValueError
    return int(value)


def size(value: Any) -> int:
    if not count(value):
        raise ValueError
    return int(value)


def number(value: Any) -> float:
    if isinstance(value, (bool, str)) or not math.isfinite(value):
        raise ValueError
    return float(value)


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError
    return float(value)


def list_of(item: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    def convert(value: Any) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError
        return tuple(item(entry) for entry in value)

    return convert


class Settings:
    """Several JSON objects, searched in order. A key with dots reaches into nested objects."""

    def __init__(self, sources: Iterable[tuple[object, dict[str, Any]]] = ()) -> None:
        self.sources = list(sources)

    @staticmethod
    def read(*paths: Path) -> "Settings":
        return Settings((path, read_json(path)) for path in paths if path.is_file())

    def _find(self, keys: Iterable[str]) -> tuple[object, str, Any] | None:
        for source, values in self.sources:
            for key in keys:
                value: Any = values
                for step in key.split("."):
                    value = value.get(step) if isinstance(value, dict) else None
                if value is not None:
                    return source, key, value
        return None

    def get(self, convert: Callable[[Any], T], default: T, *keys: str) -> T:
        """The first of `keys` that is set: layouts spell one setting differently."""
        if (found := self._find(keys)) is None:
            return default
        source, key, value = found
        try:
            return convert(value)
        except (ValueError, TypeError, OverflowError):
            raise H3Error(f"{source} has an unusable {key}: {value!r:.80}. Restore the published file.") from None

    def require(self, expected: object, *keys: str) -> None:
        """Refuse a setting that asks for something other than H3's architecture."""
        if (found := self._find(keys)) is not None and found[2] != expected:
            source, key, value = found
            raise H3Error(f"{source} sets {key} to {value!r:.80}, but H3 has {expected!r}. Use MiniMax-H3's own files.")
