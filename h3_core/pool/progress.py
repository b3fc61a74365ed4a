"""What a pool is doing and how far it has got, recorded for other threads to read."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

STAGES = ("start", "encode", "load", "sample", "decode")


@dataclass(frozen=True)
class Progress:
    """How far one stage has got, counted in its units of work, such as steps or frames."""

    stage: str
    total: int
    since: float  # when `done` last grew, or else when the stage began
    done: int = 0
    seconds: float = 0.0  # that the finished units took

    @property
    def pace(self) -> float | None:
        """Seconds for one unit, or None until one is done."""
        return self.seconds / self.done if self.done else None

    @property
    def left(self) -> float | None:
        """An estimate of the seconds until the stage ends."""
        if self.pace is None:
            return None
        spent_on_current = min(time.monotonic() - self.since, self.pace)
        return max(0.0, (self.total - self.done) * self.pace - spent_on_current)


class Activity:
    """The record of a pool's latest job.

    A job is one pass through the stages, unless `job_id` names it. A ComfyUI prompt may encode and decode many times.
    A field is always replaced and never modified, so a reader needs no lock.
    """

    def __init__(self) -> None:
        self.progress: Progress | None = None  # None between stages
        self.plan: dict[str, str] = {}  # the layout and attention kernel that were chosen
        self.seconds: dict[str, float] = {}  # by stage
        self.last_run: dict[str, Any] | None = None  # the report of the job's sampling run
        self.problem: str | None = None  # why workers were last lost during the job
        self.job_id: Callable[[], str | None] = lambda: None
        self._last_job_id: str | None = None
        self._last_stage = STAGES[-1]

    @contextmanager
    def stage(self, name: str, total: int = 0) -> Iterator[None]:
        """Track and time one stage. While a stage runs inside another, the outer one's clock stands still."""
        outer = self.progress
        started = time.monotonic()
        if outer is None and self._begins_new_job(name):
            self.seconds = {}
            self.problem = None
            self.last_run = None
        recorded_before = sum(self.seconds.values())
        self.progress = Progress(name, total, started)
        try:
            yield
        finally:
            elapsed = time.monotonic() - started
            in_inner_stages = sum(self.seconds.values()) - recorded_before
            self.seconds = self.seconds | {name: self.seconds.get(name, 0.0) + (elapsed - in_inner_stages)}
            self.progress = None if outer is None else replace(outer, since=outer.since + elapsed)
            self._last_stage = name

    def _begins_new_job(self, stage: str) -> bool:
        earlier_id, self._last_job_id = self._last_job_id, self.job_id()
        if self._last_job_id is None:
            return STAGES.index(stage) <= STAGES.index(self._last_stage)
        return self._last_job_id != earlier_id

    def advance(self, done: int, total: int | None = None) -> None:
        """Record that `done` units of the current stage are finished. Progress never moves backwards."""
        old = self.progress
        if old is not None and done > old.done:
            now = time.monotonic()
            seconds = old.seconds + now - old.since
            self.progress = replace(old, total=total or old.total, since=now, done=done, seconds=seconds)
