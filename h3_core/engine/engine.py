"""The steps of a job on a pool: checking it, encoding, sampling and decoding. The nodes call them one by one."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..architecture import Part
from ..attention.config import AttentionConfig
from ..checkpoint import demo
from ..checkpoint.checkpoint import Checkpoint
from ..clip import Clip
from ..errors import H3Error, PathLike
from ..geometry import ClipShape, Latents
from ..inputs.conditions import PreparedInputs
from ..inputs.soundtrack import Soundtrack
from ..media.output import Output
from ..media.video import Poll
from ..model.conditioning import Conditioning
from ..planner.search import ParallelConfig
from ..pool.pool import Pool
from ..runtime.devices import vendor_of
from ..sampling.guidance import Guidance
from ..sampling.inpaint import Source
from ..sampling.noise import initial_noise, latent_shapes
from ..sampling.step_output import StepOutput
from ..sampling.upscale import resized_shape
from . import edit, preflight
from .deliver import deliver
from .encode import Encoder
from .execution import ExecutionConfig
from .job import Job, check_channels, check_job, resume_path
from .params import ResolvedParams, SamplingParams, resolve_params
from .progress import Progress, ResumeFile, keeping_work
from .recipe import resize_recipe
from .sampling_loop import SamplingLoop
from .session import Session
from .stages import Stages
from .workload import ModelSummary, RunSummary

log = logging.getLogger("h3_pool")

Report = dict[str, Any]
Resume = PathLike | ResumeFile | Progress


class Engine(Stages):
    """A whole model on a pool. `check`, `run` and `finish` make up one job, and the other methods are their parts."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pool: Pool,
        execution: ExecutionConfig,
        progress: bool = True,
        embeddings: Sequence[Path] = (),
        model_arguments: dict[str, Any] | None = None,
    ) -> None:
        execution.check(pool.devices, checkpoint.dit)
        if checkpoint.recipe.sparse:
            execution.check_sparse(len(pool.devices), checkpoint.dit, checkpoint.recipe.source)
        super().__init__(checkpoint, pool, execution, embeddings)
        self._progress = progress
        self.model_arguments = model_arguments or {}  # the arguments of `H3.load` that name files, for recipes
        # It gets stages of its own: a cycle through `self` would delay the end of a dropped H3's workers.
        self.encode = Encoder(Stages(checkpoint, pool, execution, embeddings))

    def check(self, prompt: str, *, still: bool = False, poll: Poll = lambda: None, **settings: Any) -> Job:
        """Check `generate`'s arguments, or with `still` those of `image`, and return the job. No worker starts.

        `poll` is called often while media are read, and may raise to cancel.
        """
        self._check_open()
        with keeping_work(lambda: None):
            return check_job(self, self.sampling, self.model_arguments, prompt, settings, still, poll)

    def run(
        self, job: Job, on_step: Callable[[StepOutput], object] | None = None, resume: Resume | None = None
    ) -> tuple[Latents, Report]:
        """Encode and sample a job, and return its latents and its report.

        `resume` is an error's `progress`, or a file that keeps each step. The file is left for the caller to remove.
        """
        file = resume_file(resume)
        if file is not None and file.path == job.save_latents:
            raise H3Error(f"resume and save_latents are both {file.path}, and a resume file is removed. Rename one.")
        earlier = file.read(job.identity) if file else resume
        assert earlier is None or isinstance(earlier, Progress)
        if earlier is not None and earlier.job != job.identity:
            raise H3Error("resume is the progress of another job. Give the same prompt, settings and files as then.")
        restarts = self.pool.restarts
        timings = {"start": 0.0, "encode": 0.0}
        if earlier is not None and earlier.finished:
            log.info("Sampling is already finished, so only decoding is left.")
            latents, report = _finished(earlier)
        else:
            with keeping_work(lambda: earlier):
                conditioning, source, guidance = self._encode_job(job, timings)
            latents, report = self.sample(
                conditioning, job.shape, job.sampling, job.noise, on_step, source, guidance, earlier, file, job.recipe
            )
        report |= {"seconds": timings | report["seconds"], "restarts": self.pool.restarts - restarts}
        report["recipe"] = job.recipe
        soundtrack = job.inputs.soundtrack
        latents = latents.with_recipe(job.recipe).with_soundtrack(soundtrack.original if soundtrack else None)
        if job.save_latents is not None:
            with keeping_work(lambda: _all_steps_done(latents, report)):
                latents.save(job.save_latents)
        return latents, report

    def _encode_job(self, job: Job, timings: dict[str, float]) -> tuple[Conditioning, Source | None, Guidance | None]:
        self._check_open()
        job.check_resources()  # again, since a batch may have checked the job hours ago
        inputs, guidance = job.inputs, None
        conditions = inputs.keyframes, inputs.references, inputs.continuation
        with _timed(timings, "start"):
            self.prepare(job.shape)
        with _timed(timings, "encode"):
            conditioning = self.encode(job.prompt, *conditions)
            if job.negative_prompt is not None:
                guidance = Guidance(self.encode(job.negative_prompt, *conditions), job.cfg)
            return conditioning, self.encode_source(inputs), guidance

    def finish(
        self,
        latents: Latents,
        report: Report,
        output: Output | None = None,
        soundtrack: Soundtrack | None = None,
        lazy: bool = False,
    ) -> Clip:
        """Decode latents to a clip. With `output`, frames go to the file as they arrive, and are not kept.

        With `lazy`, they are decoded only when they are asked for.
        """
        restarts = self.pool.restarts
        with keeping_work(lambda: _all_steps_done(latents, report)):
            check_channels(latents, self.checkpoint.dit)
            audio, original = (soundtrack.sound, soundtrack.original) if soundtrack else (None, None)
            clip = deliver(self, latents, report, output, audio=audio, soundtrack=original, lazy=lazy)
        clip.report["restarts"] = report.get("restarts", 0) + self.pool.restarts - restarts
        return clip

    def check_files(self, parts: Iterable[Part] = Part, sampling: ResolvedParams | None = None) -> None:
        """Raise unless the model has these parts, and their files are still the ones that it was loaded from."""
        self._check_open()
        preflight.check_files(sampling.checkpoint if sampling else self.checkpoint, parts)

    def _check_open(self) -> None:
        """Raise if the pool was closed. The demo's files are in its folder, and are written again if they are gone."""
        if self.pool.closed:
            raise H3Error("This H3 has been closed. Load it again.")
        if self.model_arguments.get("model") == demo.NAME:
            demo.build(self.pool.scratch)

    def check_memory(self, shape: ClipShape) -> None:
        """Raise unless this process has room for all the decoded frames of a clip of this shape."""
        preflight.check_memory(shape)

    def prepare(self, shape: ClipShape) -> None:
        """Start the pool, and refuse a kernel that does not work or a model that cannot fit before any weight loads."""
        model = ModelSummary.of(self.checkpoint)
        run = RunSummary([shape.audio_tokens, shape.grid], AttentionConfig(self.execution.dense_backend))
        with self.pool.stage("start"):
            self.pool.run_with_restarts(lambda workers: self.execution.plan(workers, model, run))

    def encode_source(self, inputs: PreparedInputs) -> Source | None:
        """Return the latents and masks that an edit starts from, or None if the inputs have no source or soundtrack."""
        with self.pool.stage("encode"):
            return edit.encode_source(self.encode, self.checkpoint.dit, inputs)

    def resize(self, latents: Latents, width: int, height: int) -> Latents:
        """Return a clip's latents at another size: they are decoded, scaled, cropped and encoded. The sound stays."""
        shape = resized_shape(latents, width, height)
        if shape == ClipShape.of(latents):
            return latents
        video = self.encode.resized(latents.video, shape).clone()
        return (
            Latents(video, latents.audio).with_soundtrack(latents.soundtrack).with_recipe(resize_recipe(latents, shape))
        )

    def resize_keyframes(self, conditioning: Conditioning, shape: ClipShape) -> Conditioning:
        """Return the conditioning with its keyframes at the size of `shape`, through the video VAE if there is one."""
        has_vae = Part.VIDEO_VAE in self.checkpoint.components
        return edit.resize_keyframes(conditioning, shape, self.encode if has_vae else None)

    def sampling(self, request: SamplingParams, references: bool = False) -> ResolvedParams:
        """Check a run's settings and fill in its defaults.

        A run with `references` takes the folder's other transformer, if it has one.
        """
        other = self.checkpoint.for_references
        checkpoint = other() if references and other else self.checkpoint
        devices = self.pool.devices
        return resolve_params(request, checkpoint, self.execution, len(devices), vendor_of(devices[0]))

    def session(self, sampling: ResolvedParams, execution: ExecutionConfig | None = None) -> Session:
        """Return a run of the DiT, which a sampler then asks for each prediction."""
        return Session(self.pool, execution or self.execution, sampling, self.encode.video_mean)

    def sample(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        sampling: ResolvedParams,
        noise: Latents | None = None,
        on_step: Callable[[StepOutput], object] | None = None,
        source: Source | None = None,
        guidance: Guidance | None = None,
        resume: Progress | None = None,
        file: ResumeFile | None = None,
        recipe: dict[str, Any] | None = None,
    ) -> tuple[Latents, Report]:
        """Run the sampling loop. Returns the latents at the schedule's last sigma, and the run's report.

        It goes on from `resume`, if that is given. Its own progress, marked with the job's `recipe`, goes to `file`
        after each step, and with any exception.
        """
        dit, steps = sampling.checkpoint.dit, sampling.schedule.steps
        start = initial_noise(dit, shape, sampling.seed, noise)
        if source is not None:
            check_channels(source.latents, dit)
        if resume is not None:
            _check_resumable(resume, shape, sampling)
            if resume.finished:
                return _finished(resume)
            log.info("Resuming after step %d of %d.", resume.steps_done, steps)
        done = resume.steps_done if resume else 0
        setup = repr((self.pool.devices, self.execution))
        session = self.session(sampling, self._with_layout_of(resume) if resume and resume.setup == setup else None)
        loop = SamplingLoop(session, conditioning, shape, source, guidance)

        def latest() -> Progress | None:
            if (progress := loop.progress()) is None:
                return resume
            return replace(progress, report=progress.report | ({"recipe": recipe} if recipe else {}), setup=setup)

        with (
            keeping_work(latest),
            session,
            tqdm(total=steps, initial=done, desc="H3", unit="step", disable=not self._progress) as bar,
        ):
            for step in loop.steps(start, resume):
                if file is not None and (progress := latest()):
                    file.write(progress)
                bar.update()
                if on_step is not None:
                    on_step(step)
            return step.latents(), session.report() | {"resumed_steps": done}

    def _with_layout_of(self, progress: Progress) -> ExecutionConfig:
        """Fix the layout to that of an earlier run. The planner might now choose one that rounds differently."""
        layout = dict(progress.report["layout"])
        layout |= {"head_chunks": layout.pop("waves"), "shares": tuple(layout["shares"])}
        return replace(self.execution, parallel=ParallelConfig(**layout))

    def decode(
        self, latents: Latents, on_frames: Callable[[int, int], None] = lambda done, total: None
    ) -> tuple[Tensor, Tensor]:
        """Decode both streams, to frames [T, H, W, 3] and sound [2, N]. `on_frames` gets the progress in frames."""
        shape = ClipShape.of(latents)
        with keeping_work(lambda: _all_steps_done(latents, {})):
            check_channels(latents, self.checkpoint.dit)
            self.check_files((Part.VIDEO_VAE, Part.AUDIO_VAE))
            self.check_memory(shape)
            with self.pool.stage("decode", shape.frames):
                audio = self.decode_audio(latents.audio)
                return self.decode_video(latents.video, lambda frames, done: on_frames(done, shape.frames)), audio


def resume_file(resume: Resume | None) -> ResumeFile | None:
    """Return the file that the argument `resume` names, if it names one."""
    if resume is None or isinstance(resume, Progress):
        return None
    return resume if isinstance(resume, ResumeFile) else ResumeFile(resume_path(resume))


def _check_resumable(progress: Progress, shape: ClipShape, sampling: ResolvedParams) -> None:
    same_shape = tuple(x.shape for x in progress.latents) == latent_shapes(sampling.checkpoint.dit, shape)
    if not same_shape or progress.report.get("sigmas") != list(sampling.schedule.sigmas):
        raise H3Error("The run to resume had another size, length or schedule. Give the same settings as then.")


def _finished(progress: Progress) -> tuple[Latents, Report]:
    """Return the result of a run that an earlier attempt finished."""
    no_work = {"forwards": 0, "forward_seconds": [], "seconds": {"load": 0.0, "sample": 0.0}}
    return progress.latents, progress.report | no_work | {"resumed_steps": progress.steps_done}


def _all_steps_done(latents: Latents, report: Report) -> Progress:
    return Progress(report.get("steps", 0), latents, report)


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] = time.perf_counter() - start
