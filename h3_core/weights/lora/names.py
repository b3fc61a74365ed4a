"""Naming files and layers in messages."""

import re
from collections.abc import Collection


def file_name(path: str) -> str:
    """Return the last part of a path, which may come from a machine with the other kind of slash."""
    return re.split(r"[/\\]", path)[-1]


def listed(names: Collection[str], most: int = 5) -> str:
    """Join names for a message. Those beyond the first `most` are only counted."""
    shown = ", ".join(list(names)[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
