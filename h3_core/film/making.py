"""Making a film: sampling the shots that are not kept yet, and then joining them all."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..engine.deliver import LaterDecoder
from ..engine.engine import Engine
from ..engine.job import Job
from ..engine.progress import keeping_work
from ..errors import H3Error, PathLike, as_path
from ..media.output import Output, SaveError, writable_folder
from ..sampling.step_output import StepOutput
from .film import Film
from .plan import FilmPlan, naming_shot
from .takes import Take, TakeFolder

log = logging.getLogger("h3_pool")


OnProgress = Callable[[int, int], object]  # gets done and total: first of all the shots' steps, then of the frames


def make_film(
    engine: Engine,
    plan: FilmPlan,
    output: Output | None,
    keep: PathLike | None = None,
    on_step: Callable[[StepOutput], object] = lambda step: None,
    on_progress: OnProgress = lambda done, total: None,
) -> Film:
    """Make a film. All its shots are sampled before any is decoded, so that each VAE has to load only once."""
    folder = TakeFolder(_keep_folder(keep, output))
    if output is None:
        engine.check_memory(plan.shape)
    for notice in plan.notices:
        log.warning("%s", notice)

    def report_step(index: int, step: StepOutput) -> None:
        on_step(step)
        on_progress(sum(plan.steps[:index]) + step.index + 1, sum(plan.steps))

    restarts = engine.pool.restarts
    takes: list[Take] = []
    with _keeping_shots(takes):
        for index in range(len(plan.shots)):
            job = plan.job(index, takes[-1].latents if takes else None)
            log.info("Shot %d of %d: %.60s", index + 1, len(plan.shots), job.prompt)
            takes.append(folder.find(index, job) or _sample(engine, index, job, folder, partial(report_step, index)))
            on_progress(sum(plan.steps[: index + 1]), sum(plan.steps))
        film = Film(plan.shape, plan.spans, takes, plan.soundtrack, LaterDecoder(engine), _report(plan, takes))
        started = time.perf_counter()
        with engine.pool.stage("decode", plan.shape.frames):
            _deliver(film, output, on_progress)
    film.report["seconds"]["decode"] = time.perf_counter() - started
    film.report["restarts"] = engine.pool.restarts - restarts
    return film


def _keep_folder(keep: PathLike | None, output: Output | None) -> Path | None:
    """Return the folder for the finished shots: `keep`, else film.shots beside film.mp4, else None."""
    if keep is not None:
        return writable_folder(as_path("keep", keep))
    return writable_folder(output.path.with_suffix(".shots")) if output else None


def _sample(engine: Engine, index: int, job: Job, folder: TakeFolder, on_step: Callable[[StepOutput], None]) -> Take:
    file = folder.resume_file(index, job)
    try:
        with naming_shot(index):
            latents, report = engine.run(job, on_step, file)
    except BaseException as error:
        vars(error)["resume_file"] = file  # so that the caller can tell whether the error's progress is on a disk
        raise
    return folder.add(index, job, latents, report)


def _deliver(film: Film, output: Output | None, on_progress: OnProgress) -> None:
    if output is None:
        film.decode_sound()
        film.decode_frames(on_progress)
        return
    try:
        film.write(output, on_progress)
    except SaveError as error:
        error.clip = film
        raise


@contextmanager
def _keeping_shots(takes: Sequence[Take]) -> Iterator[None]:
    """Give any exception the finished shots as `shots`, and the last one's `latents` if it has none of its own."""
    try:
        with keeping_work(lambda: None):
            yield
    except BaseException as error:
        vars(error)["shots"] = list(takes)
        if takes and vars(error).get("latents") is None:
            with suppress(H3Error):  # the loss of that file may be the very error
                vars(error)["latents"] = takes[-1].latents
        raise


def _report(plan: FilmPlan, takes: Sequence[Take]) -> dict[str, Any]:
    seconds: defaultdict[str, float] = defaultdict(float)
    sampled = [take.report for take in takes if not take.reused]
    for report in sampled:
        for stage, time_taken in report["seconds"].items():
            seconds[stage] += time_taken
    warnings = [*plan.notices, *(warning for take in takes for warning in take.report["warnings"])]
    shots = [
        {**vars(span), "reused": take.reused, "file": None if take.in_memory else str(take.path), **take.report}
        for span, take in zip(plan.spans, takes, strict=True)
    ]
    return {
        "frames": plan.shape.frames,
        "shots": shots,
        "forwards": sum(report["forwards"] for report in sampled),
        "seconds": dict(seconds),
        "warnings": list(dict.fromkeys(warnings)),
        "recipe": plan.recipe,
    }
