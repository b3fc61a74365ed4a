"""What a pool is being used for, for anyone who watches from another thread."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

STAGES = ("start", "encode", "load", "sample", "decode")


@dataclass(frozen=True)
class Progress:
    stage: str
    total: int
    since: float  # when `done` last grew
    done: int = 0
    timed: int = 0  # how many of those `seconds` covers
    seconds: float = 0.0

    @property
    def pace(self) -> float | None:
        return self.seconds / self.timed if self.timed else None

    @property
    def left(self) -> float | None:
        if self.pace is None:
            return None
        return max(0.0, (self.total - self.done) * self.pace - min(time.monotonic() - self.since, self.pace))


class Activity:
    """Each field is replaced whole, so a reader needs no lock."""

    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.plan: dict[str, str] = {}
        self.seconds: dict[str, float] = {}  # by stage, of the latest job
        self.last_run: dict[str, Any] | None = None  # its report
        self.problem: str | None = None  # the latest loss of workers, until the next job
        self._finished = STAGES[-1]

    @contextmanager
    def stage(self, name: str, total: int = 0) -> Iterator[None]:
        """A stage inside another stops that one's clock."""
        outer, started = self.progress, time.monotonic()
        if outer is None and STAGES.index(name) <= STAGES.index(self._finished):
            self.seconds, self.problem, self.last_run = {}, None, None
        counted, self.progress = sum(self.seconds.values()), Progress(name, total, started)
        try:
            yield
        finally:
            passed = time.monotonic() - started
            own = passed - (sum(self.seconds.values()) - counted)
            self.seconds = self.seconds | {name: self.seconds.get(name, 0.0) + own}
            self.progress, self._finished = outer and replace(outer, since=outer.since + passed), name

    def advance(self, done: int, total: int | None = None) -> None:
        if (old := self.progress) is not None and done > old.done:
            now = time.monotonic()
            timed, seconds = old.timed + done - old.done, old.seconds + now - old.since
            self.progress = Progress(old.stage, total or old.total, now, done, timed, seconds)
