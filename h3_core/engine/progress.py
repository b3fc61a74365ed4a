"""How far a run has got, in enough detail to go on from there: on an error, and in a file that outlives the process."""

from __future__ import annotations

import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..cache.decision import Decision
from ..errors import H3Error
from ..latents import Latents, LatentsFile
from .recipe import identity

log = logging.getLogger("h3_pool")

NOTE = "progress"  # the key, in the metadata of a file of latents, of the JSON that makes it a resume file
VERSION = 1


class Forward(NamedTuple):
    """The input of a forward whose result the cache remembers. Running it again restores the cache."""

    step: int
    batch_item: int  # 0 for the prompt, and 1 for the negative prompt
    latents: Latents


@dataclass(frozen=True)
class Progress:
    """A run after one of its steps."""

    steps_done: int
    latents: Latents
    report: dict[str, Any]  # of the run so far, with the job's recipe if there is one
    setup: str = ""  # the devices and their settings. On the same ones, the run keeps its layout.
    denoised: Latents | None = None  # the last estimate of the clean clip, which a multistep sampler needs
    decisions: tuple[Decision, ...] = ()  # the cache's, for each step so far
    forwards: tuple[Forward, ...] = field(default=(), repr=False)

    @property
    def finished(self) -> bool:
        """Whether only decoding is left."""
        return self.denoised is None

    @property
    def job(self) -> str | None:
        """The identity of the job, or None for a run that has no recipe."""
        return identity(self.report["recipe"]) if "recipe" in self.report else None

    def save(self, path: Path) -> Path:
        """Write a resume file. It is also a file of latents, which `Latents.load` reads."""
        tensors: dict[str, Tensor] = {}
        named = {f"forward.{index}": forward.latents for index, forward in enumerate(self.forwards)}
        for prefix, latents in (named | {"denoised": self.denoised}).items():
            if latents is not None:
                tensors |= {f"{prefix}.video": latents.video, f"{prefix}.audio": latents.audio}
        facts = {
            "version": VERSION,
            "setup": self.setup,
            "steps_done": self.steps_done,
            "finished": self.finished,
            "report": self.report,
            "decisions": [asdict(decision) for decision in self.decisions],
            "forwards": [[forward.step, forward.batch_item] for forward in self.forwards],
        }
        file = LatentsFile(self.latents.with_recipe(self.report.get("recipe")), {NOTE: json.dumps(facts)}, tensors)
        return file.write(path, _partial_name(path))

    @staticmethod
    def of_file(file: LatentsFile, path: Path) -> Progress:
        """Read what `save` wrote."""

        def latents(prefix: str) -> Latents:
            return Latents(file.extras[f"{prefix}.video"], file.extras[f"{prefix}.audio"])

        try:
            facts = json.loads(file.notes[NOTE])
            if facts["version"] != VERSION:
                raise H3Error(
                    f"{path} is a resume file of format {facts['version']!s:.20}, and this release reads format "
                    f"{VERSION}. Finish the run with the release that began it, or delete the file to start again."
                )
            forwards = enumerate(facts["forwards"])
            return Progress(
                facts["steps_done"],
                file.latents,
                facts["report"],
                facts["setup"],
                None if facts["finished"] else latents("denoised"),
                tuple(Decision(**decision) for decision in facts["decisions"]),
                tuple(Forward(step, item, latents(f"forward.{index}")) for index, (step, item) in forwards),
            )
        except (KeyError, TypeError, ValueError):
            raise H3Error(f"{path} holds latents, but no run to resume. Choose another resume file.") from None


def _partial_name(path: Path) -> Path:
    """Name the file that is still being written. The name is fixed, so the next run reuses what a killed one left."""
    return path.with_name(f".{path.name}.partial")


@dataclass
class ResumeFile:
    """The file in which a job keeps its latest step, and from which it goes on."""

    path: Path
    replace_other_job: bool = True  # otherwise, a file that holds another job's run is an error
    _steps_kept: int = 0  # by this run, or by the one that it continues
    _failing: bool = False  # the last attempt to write it failed

    def holds(self, progress: Progress) -> bool:
        """Return whether the file has this job's progress up to the same step."""
        return self._steps_kept == progress.steps_done and os.path.isfile(self.path)

    def read(self, job: str) -> Progress | None:
        """Return this job's progress, or None if it has made none."""
        if not self.path.exists():
            return None
        try:
            file = LatentsFile.read(self.path)
        except H3Error as error:
            raise H3Error(f"Cannot resume. {error} Or delete it, to start again.") from None
        progress = Progress.of_file(file, self.path)
        if progress.job == job:
            self._steps_kept = progress.steps_done
            return progress
        problem = f"{self.path} holds a run with another prompt, other settings or other files"
        if not self.replace_other_job:
            raise H3Error(f"{problem}. Give the same ones as then, or choose another resume file.")
        if progress.finished:  # its decoding failed, and the user may have changed a setting only to mend that
            aside = self.path.with_stem(f"{self.path.stem}-{secrets.token_hex(3)}")
            progress.save(aside)
            log.warning("%s, so this one starts from the beginning. That one's latents are now in %s.", problem, aside)
            self.remove()
        else:  # it stays until then, so a run that was started by mistake can be stopped without loss
            log.warning("%s, so this one starts from the beginning and replaces it after its first step.", problem)
        return None

    def write(self, progress: Progress) -> None:
        """Keep a step. If the disk refuses it, the run goes on, since it has the step in memory."""
        try:
            progress.save(self.path)
        except H3Error as error:
            if not self._failing:
                log.warning("Sampling goes on, but cannot resume from this step if the process dies. %s", error)
            self._failing = True
        else:
            self._failing = False
            self._steps_kept = progress.steps_done

    def remove(self) -> None:
        try:
            for path in (self.path, _partial_name(self.path)):
                path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("%s is no longer needed, but cannot be removed: %s.", self.path, error.strerror)


@contextmanager
def keeping_work(latest: Callable[[], Progress | None]) -> Iterator[None]:
    """Give any exception the `latest` progress, as its `latents` and `progress`.

    That includes Ctrl-C, and whatever a callback raises to cancel. A lack of memory becomes an H3Error.
    """
    try:
        with _out_of_memory_explained():
            yield
    except BaseException as error:
        if (progress := latest()) is not None:
            vars(error).update(latents=progress.latents, progress=progress)
        raise


@contextmanager
def _out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):  # as torch reports it
            raise
        raise H3Error("This process ran out of RAM. Free some memory, or make the clip smaller or shorter.") from error
