"""Finished shots, kept as latents under a name that says what made them, so that none is ever sampled twice."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.deliver import VAES
from ..engine.job import Job
from ..engine.progress import ResumeFile
from ..engine.recipe import identity
from ..errors import H3Error
from ..geometry import SAMPLE_RATE
from ..latents import Latents, LatentsFile

log = logging.getLogger("h3_pool")

REPORT_NOTE = "report"


@dataclass(frozen=True)
class Take:
    """A finished shot. It stays in its file until it is needed, and is in memory only if it has none."""

    path: Path | None  # its place in the film's folder, if there is such a folder
    in_memory: LatentsFile | None  # set if it is not at that path
    report: dict[str, Any]
    reused: bool  # an earlier run made it

    @property
    def latents(self) -> Latents:
        return self.load().latents

    def load(self) -> LatentsFile:
        if self.in_memory is not None:
            return self.in_memory
        assert self.path is not None
        return LatentsFile.read(self.path)

    def copy_to(self, folder: Path) -> None:
        """Write it into another folder, under the name by which a film will find it there."""
        assert self.path is not None
        self.load().write(folder / self.path.name)


class TakeFolder:
    """The folder in which a film keeps its shots. With None for a folder, they are kept in memory.

    A shot's name holds its job's identity, which covers the latents that it continues. So a change to one shot gives
    new names to it and to those that follow from it, and to no other. The VAEs are left out of it, so that a film
    which failed to decode can be given another VAE without being sampled again.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def find(self, index: int, job: Job) -> Take | None:
        """Return the shot that an earlier run made of this job, if there is one."""
        path = self._path(index, job)
        if path is None or not path.exists():
            return None
        try:
            file = LatentsFile.read(path)
            report, weights = json.loads(file.notes[REPORT_NOTE]), (file.latents.recipe or {})["weights"]
        except (H3Error, KeyError, ValueError) as error:
            log.warning("Shot %d is made again, because %s cannot be read: %s", index + 1, path, error)
            return None
        log.info("It is already made, in %s.", path)
        if weights != job.recipe["weights"]:
            warning = "Some kept shots were made with another VAE, which encoded any pictures and sounds that they had."
            log.warning("%s To make shot %d again, delete %s.", warning, index + 1, path)
            report["warnings"].append(warning)
        self._remove_resume_file(index, job)  # a kill may have come just after the shot was kept
        return Take(path, None, report, reused=True)

    def resume_file(self, index: int, job: Job) -> ResumeFile | None:
        """Return the file that keeps each step of a shot while it is sampled."""
        path = self._path(index, job)
        return ResumeFile(path.with_suffix(".resume.safetensors")) if path else None

    def add(self, index: int, job: Job, latents: Latents, report: dict[str, Any]) -> Take:
        """Keep a shot. If the disk refuses it, the film goes on with the shot in memory."""
        report = {name: value for name, value in report.items() if name != "recipe"}
        notes = {REPORT_NOTE: json.dumps(report)}
        if job.inputs.soundtrack:  # at the rate of the shots around it
            latents = latents.with_soundtrack((job.inputs.soundtrack.sound, SAMPLE_RATE))
        file = LatentsFile(latents, notes, {})
        if path := self._path(index, job):
            try:
                file.write(path, path.with_name(f".{path.name}.partial"))  # a rerun replaces what a kill left of it
            except H3Error as error:
                log.warning("The film goes on, but shot %d is lost if the process dies. %s", index + 1, error)
            else:
                self._remove_resume_file(index, job)
                return Take(path, None, report, reused=False)
        return Take(path, file, report, reused=False)

    def _remove_resume_file(self, index: int, job: Job) -> None:
        if file := self.resume_file(index, job):
            file.remove()

    def _path(self, index: int, job: Job) -> Path | None:
        if self._folder is None:
            return None
        weights = job.recipe["weights"] | {vae.value: None for vae in VAES}
        return self._folder / f"shot_{index + 1:03}_{identity(job.recipe | {'weights': weights})[:16]}.safetensors"
