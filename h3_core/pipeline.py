"""`H3`, the public class: it encodes a prompt, samples latents and decodes them to a clip."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from .architecture import Part
from .attention.config import AttentionConfig
from .attention.sparse.config import SparseConfig
from .cache.config import CacheConfig
from .checkpoint import demo
from .checkpoint.checkpoint import Checkpoint, PathLike, as_path, open_checkpoint
from .checkpoint.loras import Lora
from .clip import Clip
from .engine.encode import Encoder
from .engine.execution import ExecutionConfig
from .engine.params import ResolvedParams, SamplingParams, resolve_params
from .engine.session import Session
from .engine.stages import Stages
from .engine.workload import ModelSummary, RunSummary
from .errors import H3Error
from .geometry import ClipShape, Latents
from .inputs.conditions import Condition, prepare_inputs
from .media.mp4 import Mp4Writer, SaveError, output_path
from .model.conditioning import Conditioning
from .model.packing import latents_to_tokens
from .model.text_encoder.tokenizer import check_prompt
from .planner.search import ParallelConfig
from .pool.pool import Pool
from .runtime.devices import vendor_of
from .runtime.memory import Budget, budgets
from .sampling import samplers
from .sampling.inpaint import Source, inpainting, masked
from .sampling.noise import initial_noise, latent_shapes
from .sampling.step_output import StepOutput

log = logging.getLogger("h3_pool")


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's files are, and what their headers cannot tell."""

    model: PathLike
    parts: dict[Part, PathLike | None]
    tokenizer: PathLike | None = None
    variant: str = "auto"
    qkv_layout: str = "auto"
    head_layout: str = "auto"
    spare_tokenizer: Path | None = None  # for a text encoder that has none beside it


class H3(Stages):
    """A model on a pool. `load` and `generate` are the whole job, and the nodes call the stages between them."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, execution: ExecutionConfig, progress: bool = True) -> None:
        execution.check(pool.devices, checkpoint.dit)
        if checkpoint.recipe.sparse:
            execution.check_sparse(len(pool.devices), checkpoint.dit, checkpoint.recipe.source)
        super().__init__(checkpoint, pool, execution)
        self._progress = progress
        # It gets stages of its own: a cycle through `self` would delay the end of a dropped H3's workers.
        self.encode = Encoder(Stages(checkpoint, pool, execution))

    @classmethod
    def load(
        cls,
        model: PathLike,
        *,
        text_encoder: PathLike | None = None,
        video_vae: PathLike | None = None,
        audio_vae: PathLike | None = None,
        tokenizer: PathLike | None = None,
        variant: str = "auto",
        devices: str | Sequence[str] = "auto",
        ulysses: int | None = None,
        ring: int | None = None,
        tensor: int | None = None,
        attention: str = "auto",
        dtype: str = "auto",
        transport: str = "auto",
        shares: str | Sequence[float] | None = None,
        memory: Budget = None,
        qkv_layout: str = "auto",
        head_layout: str = "auto",
        listen: str | None = None,
        secret: str | None = None,
        progress: bool = True,
        exchange: str = "auto",
        head_chunks: int | None = None,
    ) -> H3:
        """Check the files and settings. No process starts and no weight is read until the first use."""
        execution = ExecutionConfig(
            ParallelConfig.checked(tensor, ulysses, ring, shares, exchange, head_chunks),
            attention,
            dtype,
            budgets(memory),
        )
        pool = Pool(devices, transport, listen, secret)
        given = {Part.TEXT_ENCODER: text_encoder, Part.VIDEO_VAE: video_vae, Part.AUDIO_VAE: audio_vae}
        try:
            files = ModelFiles(model, given, tokenizer, variant, qkv_layout, head_layout)
            return cls.on_pool(pool, files, execution, progress)
        except BaseException:
            pool.close()
            raise

    @classmethod
    def on_pool(cls, pool: Pool, files: ModelFiles, execution: ExecutionConfig, progress: bool = True) -> H3:
        """Open a model on a pool that may already be running, and may have served other models."""
        model = files.model
        if model == demo.NAME:  # it is written to the pool's own folder, and goes with it
            log.warning(demo.NOTICE)
            model = demo.build(pool.scratch)
        checkpoint = open_checkpoint(
            model,
            files.parts,
            files.tokenizer,
            files.variant,
            files.qkv_layout,
            files.spare_tokenizer,
            files.head_layout,
        )
        return cls(checkpoint, pool, execution, progress)

    def close(self) -> None:
        """End the workers and free their memory."""
        self.pool.close()

    def unload(self) -> None:
        """Free the devices' memory but keep the workers. The next run loads the weights again."""
        self.pool.unload()

    def __enter__(self) -> H3:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompt: str,
        *,
        width: int | None = None,
        height: int | None = None,
        frames: int | None = None,
        aspect_ratio: str | float | None = None,
        short_edge: int | None = None,
        seconds: float | None = None,
        steps: int | None = None,
        seed: int = 0,
        conditions: Iterable[Condition] | None = None,
        sampler: str | None = None,
        video_shift: float | None = None,
        audio_shift: float | None = None,
        sigmas: Iterable[float] | None = None,
        vsa_sparsity: float | None = None,
        vsa_ref_keep_rate: float | None = None,
        vsa_tile_size: int | None = None,
        sparse: SparseConfig | None = None,
        loras: Iterable[Lora] | None = None,
        cache: CacheConfig | None = None,
        noise: tuple[Tensor, Tensor] | None = None,
        on_step: Callable[[int, Latents], object] | None = None,
        output: PathLike | None = None,
    ) -> Clip:
        """Make one clip. Every argument is checked before a worker starts.

        With `output` it is also saved, which is faster than `Clip.save`: frames are encoded while later ones decode.
        """
        check_prompt(prompt)
        target = None if output is None else output_path(as_path("output", output))
        size: dict[str, Any] = {"width": width, "height": height, "frames": frames, "seconds": seconds}
        inputs = prepare_inputs(conditions, **size, aspect_ratio=aspect_ratio, short_edge=short_edge)
        request = SamplingParams(
            seed=seed,
            steps=steps,
            sampler=sampler,
            video_shift=video_shift,
            audio_shift=audio_shift,
            sigmas=sigmas,
            vsa_sparsity=vsa_sparsity,
            vsa_ref_keep_rate=vsa_ref_keep_rate,
            vsa_tile_size=vsa_tile_size,
            sparse=sparse,
            loras=loras,
            cache=cache,
        )
        shape = inputs.shape
        sampling = self.sampling(request, bool(inputs.references))
        start = initial_noise(self.checkpoint.dit, shape, sampling.seed, noise)
        for part in Part:
            self.checkpoint.need(part)

        def report_step(step: StepOutput) -> None:
            if on_step is not None:
                on_step(step.index, step.latents())

        timings: dict[str, float] = {}
        with _timed(timings, "start"):
            self.prepare(shape)
        with _timed(timings, "encode"):
            conditioning = self.encode(prompt, inputs.keyframes, inputs.references)
        latents, report = self.sample(conditioning, shape, sampling, start, report_step)
        return self.finish(latents, report | {"seconds": timings | report["seconds"]}, target)

    def finish(self, latents: Latents, report: dict[str, Any], target: Path | None = None) -> Clip:
        """Decode, and write the file as the frames arrive."""
        timings = dict(report.get("seconds", {}))
        with _timed(timings, "decode"):
            video, audio, writer = self._decode(latents, lambda done, total: None, target)
        clip = Clip(video, audio, latents, report | {"seconds": timings})
        try:
            if writer is not None:
                writer.finish()
        except SaveError as error:
            error.clip = clip
            raise
        return clip

    def prepare(self, shape: ClipShape) -> None:
        """Start the pool, and refuse a kernel that does not work or a model that cannot fit before any weight loads."""
        model = ModelSummary.of(self.checkpoint)
        run = RunSummary([shape.audio_tokens, shape.grid], AttentionConfig(self.execution.dense_backend))
        with self.pool.stage("start"):
            self.pool.run_with_restarts(lambda workers: self.execution.plan(workers, model, run))

    def sampling(self, request: SamplingParams, references: bool = False) -> ResolvedParams:
        """Check a run's settings and fill in its defaults.

        A run with `references` takes the folder's other transformer, if it has one.
        """
        other = self.checkpoint.for_references
        checkpoint = other() if references and other else self.checkpoint
        devices = self.pool.devices
        return resolve_params(request, checkpoint, self.execution, len(devices), vendor_of(devices[0]))

    def session(self, sampling: ResolvedParams) -> Session:
        """Return a run of the DiT for a sampler that is not ours, which then asks for each prediction."""
        return Session(self.pool, self.execution, sampling)

    def sample(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        sampling: ResolvedParams,
        noise: Latents | None = None,
        on_step: Callable[[StepOutput], None] = lambda step: None,
        source: Source | None = None,
    ) -> tuple[Latents, dict[str, Any]]:
        """Run the sampling loop. Returns the latents at the schedule's last sigma, and the run's report."""
        schedule, dit = sampling.schedule, sampling.checkpoint.dit
        tokens = latents_to_tokens(initial_noise(dit, shape, sampling.seed, noise))
        if source is not None:
            self._check_channels(source.latents, shape)
            conditioning = masked(conditioning, *(source.masks or (None, None)))
        with (
            self.session(sampling) as session,
            tqdm(total=schedule.steps, desc="H3", unit="step", disable=not self._progress) as bar,
        ):
            predict: samplers.Predict = partial(session.predict_tokens, conditioning, shape)
            if source is not None and source.masks is not None:
                predict = inpainting(predict, conditioning, source, tokens)
            clean = latents_to_tokens(source.latents) if source else None
            for step in samplers.sample(predict, tokens, schedule, sampling.sampler, clean):
                bar.update()
                on_step(StepOutput(step, shape))
            return StepOutput(step, shape).latents(), session.report()

    def _check_channels(self, latents: Latents, shape: ClipShape) -> None:
        if (latents.video.shape, latents.audio.shape) != latent_shapes(self.checkpoint.dit, shape):
            raise H3Error("These latents have other channels than this model's. Use the model that made them.")

    def decode(
        self, latents: Latents, on_frames: Callable[[int, int], None] = lambda done, total: None
    ) -> tuple[Tensor, Tensor]:
        """Decode both streams, to frames [T, H, W, 3] and sound [2, N]. `on_frames` gets the progress in frames."""
        return self._decode(latents, on_frames, None)[:2]

    def _decode(
        self, latents: Latents, on_frames: Callable[[int, int], None], target: Path | None
    ) -> tuple[Tensor, Tensor, Mp4Writer | None]:
        shape = ClipShape.of(latents)
        self._check_channels(latents, shape)
        for part in (Part.VIDEO_VAE, Part.AUDIO_VAE):
            self.checkpoint.need(part)
        with self.pool.stage("decode", shape.frames):
            audio = self.decode_audio(latents.audio)
            writer = Mp4Writer(target, audio, (shape.frames, shape.height, shape.width)) if target else None

            def take_frames(frames: Tensor, done: int) -> None:
                if writer is not None:
                    writer.add(frames)
                on_frames(done, shape.frames)

            with writer or nullcontext():
                return self.decode_video(latents.video, take_frames), audio, writer


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] = time.perf_counter() - start
