"""The errors meant for users, and the argument checks that raise them."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeGuard

PathLike = str | os.PathLike[str]

# The bound on a numeric setting. It is far above any real one, and low enough that sums and products stay finite.
MAX_MAGNITUDE = 1e30


class H3Error(Exception):
    """A problem the user can fix. The message names the cause and the remedy."""

    # If it came after a run's first step, these are the latest `Latents`, so that the work is not lost.
    latents: Any = None
    progress: Any = None  # what `H3.generate` takes as `resume`, to go on from those latents


class UnavailableError(H3Error):
    """What was asked for does not exist on this machine, as opposed to existing and failing."""


class WorkersLostError(H3Error):
    """A worker died, froze or failed, and the pool has stopped. New workers may well succeed."""


class WorkerDiedError(WorkersLostError):
    """A worker's process ended or froze, as opposed to reporting an error."""


class WorkerBugError(H3Error):
    """A worker hit an error in H3 Pool's own code, and the pool has stopped. New workers would only repeat it."""


class OutOfMemoryError(WorkersLostError):
    """A worker ran out of memory, and the pool has stopped."""


def is_integer(value: object) -> TypeGuard[int]:
    """Return whether `value` is an integer of Python's or NumPy's. True and False do not count."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a real number, which may be infinite or NaN. True and False do not count."""
    return isinstance(value, Real) and not isinstance(value, bool)


def _as_float(value: float) -> float:
    """Convert to a float. An integer that is too large for one becomes infinity."""
    try:
        return float(value)
    except OverflowError:
        return math.inf


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """Return the argument called `name` as an int, or raise unless it is one from `low` to `high` inclusive."""
    if not is_integer(value) or not low <= int(value) <= high:
        raise H3Error(f"{name} is {value!r:.80}. Give a whole number from {low} to {high}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    """Return the argument called `name` as a float, or raise unless it is above 0 and of ordinary size."""
    if not is_number(value) or not 0 < _as_float(value) < MAX_MAGNITUDE:
        raise H3Error(f"{name} is {value!r:.80}. Give a number above 0 and below {MAX_MAGNITUDE:g}.")
    return float(value)


def finite_number(name: str, value: object) -> float:
    """Return the argument called `name` as a float, or raise unless it is a number of ordinary size."""
    if not is_number(value) or not abs(_as_float(value)) < MAX_MAGNITUDE:
        raise H3Error(f"{name} is {value!r:.80}. Give a number of ordinary size.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return the argument called `name`, or raise unless it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise H3Error(f"{name} is {value!r:.80}. Choose one of: {', '.join(choices)}.")
    return value


def as_path(name: str, value: object) -> Path:
    """Return the argument called `name` as an absolute path, or raise if it is no path that this system can open."""
    if not isinstance(value, (str, os.PathLike)) or not str(value) or "\0" in str(value):
        raise H3Error(f"{name} is {value!r:.200}. Give the path of a file or folder.")
    # Symbolic links are not resolved: Hugging Face's cache links each file to a blob whose name says nothing.
    path = Path(os.path.abspath(os.path.expanduser(value)))
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass  # whoever needs the file knows the remedy
    except OSError as error:  # the name is too long, or its folder may not be entered
        raise H3Error(f"{name} is {path!s:.200}, which cannot be used: {error.strerror}. Give another path.") from None
    return path
