"""A film's shots, and where each lies in the film."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import H3Error, is_integer
from ..inputs.conditions import Condition
from ..inputs.continuation import OVERLAPS

DEFAULT_OVERLAP = 22
CUT = 0  # the overlap of a shot that does not continue the one before


class Shot:
    """One shot of a film: a prompt, and any of `generate`'s settings in which it differs from the film's.

    Its length includes its `overlap`, the frames that it repeats from the shot before. An overlap of 0 is a cut.
    """

    def __init__(
        self,
        prompt: str,
        *,
        seconds: float | None = None,
        frames: int | None = None,
        seed: int | None = None,
        conditions: Iterable[Condition] | None = None,
        overlap: int | None = None,
        **settings: Any,
    ) -> None:
        self.prompt = prompt
        self.overlap = None if overlap is None else checked_overlap(overlap)
        given = {"seconds": seconds, "frames": frames, "seed": seed, "conditions": conditions, **settings}
        self.settings = reusable(given)

    def __repr__(self) -> str:
        given = self.settings | ({} if self.overlap is None else {"overlap": self.overlap})
        return f"Shot({', '.join([repr(self.prompt), *(f'{name}={value!r}' for name, value in given.items())])})"


@dataclass(frozen=True)
class Span:
    """A shot's place in the film, in frames."""

    start: int  # the film's frame on which the shot's first frame falls, which is one of the overlap
    frames: int
    overlap: int

    @property
    def first_shown(self) -> int:
        """The first of the film's frames that comes from this shot."""
        return self.start + self.overlap

    @property
    def end(self) -> int:
        return self.start + self.frames


def checked_overlap(overlap: object) -> int:
    if not is_integer(overlap) or overlap not in (CUT, *OVERLAPS):
        raise H3Error(f"overlap is {overlap!r:.60}. Choose 5, 22 or 39 frames, or 0 for a cut.")
    return int(overlap)


def reusable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are set, with a list in place of each iterator, which could be read only once."""
    return {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in settings.items()
        if value is not None
    }
