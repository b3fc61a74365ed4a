"""H3: encode, sample, decode."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from . import demo
from .architecture import Part
from .attention.vsa_tiles import Tiling
from .checkpoint import Checkpoint, PathLike, open_checkpoint
from .clip import Clip
from .conditions import Condition, set_scene
from .encoding import Encoder
from .errors import H3Error, OutOfMemoryError
from .geometry import ClipShape, Latents
from .loras import Lora
from .memory import Budget, budgets
from .model.packing import Conditioning
from .model.prompt import check_prompt
from .parallel.planner import Wishes
from .pool import codec
from .pool.run import Run, Work
from .pool.supervisor import Pool, Workers
from .report import run_report
from .request import Request, Sampling, settle
from .sampling import samplers
from .sampling.cache_config import CacheConfig
from .sampling.noise import initial_noise, latent_shapes, with_noised_anchors
from .strategy import Job, Model, Strategy

log = logging.getLogger("h3_pool")


class H3:
    """A model on a pool. `load` and `generate` are the whole job; the nodes call the stages between them."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, strategy: Strategy, progress: bool = True) -> None:
        strategy.check(pool.devices, checkpoint.dit)
        if checkpoint.recipe.sparse:
            strategy.check_sparse(len(pool.devices), checkpoint.dit, checkpoint.recipe.source)
        self.checkpoint, self.pool, self.strategy, self._progress = checkpoint, pool, strategy, progress
        self.encode = Encoder(checkpoint, pool, strategy)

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
    ) -> H3:
        """Check the files and settings. No process starts and no weight is read until the first use."""
        strategy = Strategy(Wishes.checked(tensor, ulysses, ring, shares), attention, dtype, budgets(memory))
        pool = Pool(devices, transport, listen, secret)
        given = {Part.TEXT_ENCODER: text_encoder, Part.VIDEO_VAE: video_vae, Part.AUDIO_VAE: audio_vae}
        try:
            found = open_checkpoint(locate(model, pool), given, tokenizer, variant, qkv_layout, head_layout=head_layout)
            return cls(found, pool, strategy, progress)
        except BaseException:
            pool.close()
            raise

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
        loras: Iterable[Lora] | None = None,
        cache: CacheConfig | None = None,
        noise: tuple[Tensor, Tensor] | None = None,
        on_step: Callable[[int, Latents], object] | None = None,
    ) -> Clip:
        """Make one clip. Every argument is checked before a worker starts."""
        check_prompt(prompt)
        size = {"width": width, "height": height, "aspect_ratio": aspect_ratio, "short_edge": short_edge}
        scene = set_scene(conditions, **size, frames=frames, seconds=seconds)
        sparse = vsa_sparsity, vsa_ref_keep_rate, vsa_tile_size
        request = Request(seed, steps, sampler, video_shift, audio_shift, sigmas, *sparse, loras, cache)
        shape, sampling = scene.shape, self.sampling(request, bool(scene.references))
        start = initial_noise(self.checkpoint.dit, shape, sampling.seed, noise)
        for part in Part:
            self.checkpoint.need(part)

        def tell(step: samplers.Step) -> None:
            if on_step is not None:
                on_step(step.index, Latents(step.latents.video.clone(), step.latents.audio.clone()))

        timings: dict[str, float] = {}
        with _timed(timings, "start"):
            self.prepare(shape)
        with _timed(timings, "encode"):
            conditioning = self.encode(prompt, scene.keyframes, scene.references)
        latents, report = self.sample(conditioning, shape, sampling, start, tell)
        timings |= report["seconds"]
        with _timed(timings, "decode"):
            video, audio = self.decode(latents)
        return Clip(video, audio, latents, report | {"seconds": timings})

    def prepare(self, shape: ClipShape) -> None:
        """Start the pool, and refuse a kernel that does not work or a model that cannot fit before any weight loads."""
        with self.pool.use() as workers:
            self.strategy.plan(workers, Model.of(self.checkpoint), Job(shape.video_rows + shape.audio_rows))

    def sampling(self, request: Request, references: bool = False) -> Sampling:
        """A run with `references` takes the folder's other transformer, if it has one."""
        other = self.checkpoint.for_references
        return settle(
            request, other() if references and other else self.checkpoint, self.strategy, len(self.pool.devices)
        )

    def sample(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        sampling: Sampling,
        noise: Latents | None = None,
        on_step: Callable[[samplers.Step], None] = lambda step: None,
    ) -> tuple[Latents, dict[str, Any]]:
        """The finished latents, and the run's report."""
        schedule, timings = sampling.schedule, dict[str, float]()
        conditioning.check(sampling.checkpoint.dit, shape)
        latents = initial_noise(sampling.checkpoint.dit, shape, sampling.seed, noise)
        with self.pool.use() as workers:
            work, attention = self._plan(workers, conditioning, shape, sampling)
            run = Run(workers.crew, work)
            try:
                with _timed(timings, "load"):
                    run.begin()
                if any(run.streamed_blocks):
                    log.info("%d blocks stream from host memory.", max(run.streamed_blocks))
                with (
                    _timed(timings, "sample"),
                    tqdm(total=schedule.steps, desc="H3", unit="step", disable=not self._progress) as bar,
                ):
                    for step in samplers.sample(run.predict, latents, schedule, sampling.sampler):
                        latents = step.latents
                        bar.update()
                        on_step(step)
            finally:
                run.end()
        return latents, run_report(sampling, work, run, workers, attention) | {"seconds": timings}

    def _plan(
        self, workers: Workers, conditioning: Conditioning, shape: ClipShape, sampling: Sampling
    ) -> tuple[Work, str]:
        """With the name of the attention kernels."""
        model, schedule, heads = Model.of(sampling.checkpoint), sampling.schedule, sampling.recipe.heads
        tiling = Tiling(conditioning.segments(shape), sampling.sparsity) if sampling.sparsity else None
        job = Job(conditioning.rows(shape), sampling.loras, sampling.working_cache, tiling)
        (kernels, chosen), dtype = (
            self.strategy.plan(workers, model, job),
            self.strategy.precision(workers, model.stored),
        )
        for warning in (*sampling.warnings(conditioning), *chosen.warnings):
            log.warning("%s", warning)
        log.info("Sampling %s, %d tokens: %s, %s attention, %s.", shape, job.rows, chosen.layout, kernels.label, dtype)
        log.info("%d steps at shifts %g and %g.", schedule.steps, schedule.video_shift, schedule.audio_shift)
        work = Work(
            model=sampling.checkpoint.components[Part.DIT].address,
            loras=[lora.address for lora in sampling.loras],
            dtype=dtype,
            layout=chosen.layout,
            activations=[cost.activations for cost in chosen.ranks],
            conditioning=with_noised_anchors(conditioning, sampling.seed),
            shape=shape,
            sigmas=[(sigma, schedule.audio_sigma(sigma)) for sigma in schedule.sigmas[:-1]],
            mix=(heads.mix(schedule.video_shift), heads.mix(schedule.audio_shift)) if heads else None,
            cache=job.cache,
            sparsity=sampling.sparsity,
        )
        return work, kernels.label

    def decode(
        self, latents: Latents, on_frames: Callable[[int, int], None] = lambda done, total: None
    ) -> tuple[Tensor, Tensor]:
        """Frames [T, H, W, 3] and sound [2, N]."""
        shape = ClipShape.of(latents)
        if (latents.video.shape, latents.audio.shape) != latent_shapes(self.checkpoint.dit, shape):
            raise H3Error(
                "These latents have other channels than this model's. Decode them with the model that made them."
            )
        video_vae, audio_vae = (self.checkpoint.need(part).address for part in (Part.VIDEO_VAE, Part.AUDIO_VAE))
        video, audio = (x.detach().to("cpu", torch.float32) for x in latents)

        def attempt() -> tuple[Tensor, Tensor]:
            with self.pool.use() as workers:
                self.strategy.allot(workers)
                dtype = self.strategy.decoder_precision(workers)
                frames = codec.decode_video(workers.crew, video_vae, dtype, video, shape, on_frames)
                return frames, codec.decode_audio(workers.crew, audio_vae, audio)

        try:
            return attempt()
        except OutOfMemoryError:  # workers make room by themselves, except inside an exchange
            log.warning("Decoding ran out of memory. Trying again on new workers, which hold no transformer.")
        return attempt()


def locate(model: PathLike, pool: Pool) -> PathLike:
    """The demo is built in the pool's own folder, and goes with it."""
    if model != demo.NAME:
        return model
    log.warning(demo.NOTICE)
    return demo.build(pool.scratch)


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] = time.perf_counter() - start
