"""The errors meant for users, and the argument checks that raise them."""

import math
from collections.abc import Collection
from numbers import Integral, Real

LARGEST = 1e30  # far above any setting, and low enough that sums and products of settings stay finite


class H3Error(Exception):
    """A problem the user can fix. The message names the cause and the remedy."""


class UnavailableError(H3Error):
    """What was asked for does not exist on this machine, as opposed to existing and failing."""


class WorkersLostError(H3Error):
    """A worker died, froze or failed, and the pool has stopped. New workers may well succeed."""


class OutOfMemoryError(WorkersLostError):
    """A worker ran out of memory, and the pool has stopped."""


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise H3Error(f"{name} is {value!r:.80}. Give a whole number from {low} to {high}.")
    return int(value)


def _as_float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < _as_float(value) < LARGEST:
        raise H3Error(f"{name} is {value!r:.80}. Give a number above 0 and below {LARGEST:g}.")
    return float(value)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(_as_float(value)) < LARGEST:
        raise H3Error(f"{name} is {value!r:.80}. Give a number of ordinary size.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise H3Error(f"{name} is {value!r:.80}. Choose one of: {', '.join(choices)}.")
    return value
