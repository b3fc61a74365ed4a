"""H3: encode, sample, decode."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from . import demo
from .architecture import Part
from .checkpoint import Checkpoint, PathLike, open_checkpoint
from .clip import Clip
from .conditions import Keyframe, fit_keyframes, leading_size, load_keyframes
from .errors import H3Error, OutOfMemoryError, one_of, whole_number
from .geometry import ClipShape, Latents, resolve_shape
from .loras import Lora, notices, open_loras, recipe_of
from .memory import Budget, budgets
from .model.packing import Anchor, Conditioning
from .model.prompt import check_prompt
from .parallel.planner import Wishes
from .pool import codec
from .pool.run import Run, finite
from .pool.supervisor import Pool
from .sampling import samplers
from .sampling.cache_config import CacheConfig
from .sampling.cache_report import cache_report
from .sampling.noise import MAX_SEED, initial_noise, latent_shapes, with_noised_anchors
from .sampling.recipe import Recipe, schedule_for
from .sampling.schedule import Schedule
from .strategy import Model, Strategy
from .weights.lora import Adapter

log = logging.getLogger("h3_pool")

REMEMBERED_PROMPTS = 8


@dataclass(frozen=True)
class Sampling:
    """The settings of one run, checked and with every default filled in."""

    schedule: Schedule
    sampler: str
    seed: int
    loras: tuple[Adapter, ...] = ()
    cache: CacheConfig | None = None


class H3:
    """A model on a pool. `load` and `generate` are the whole job; the nodes call the stages between them."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, strategy: Strategy, progress: bool = True) -> None:
        strategy.check(pool.devices, checkpoint.dit)
        self.checkpoint, self.pool, self.strategy = checkpoint, pool, strategy
        self._model, self._progress = Model.of(checkpoint), progress
        self._remembered: dict[tuple[object, ...], Conditioning] = {}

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
        listen: str | None = None,
        secret: str | None = None,
        progress: bool = True,
    ) -> H3:
        """Check the files and settings. No process starts and no weight is read until the first use."""
        strategy = Strategy(Wishes.checked(tensor, ulysses, ring, shares), attention, dtype, budgets(memory))
        pool = Pool(devices, transport, listen, secret)
        given = {Part.TEXT_ENCODER: text_encoder, Part.VIDEO_VAE: video_vae, Part.AUDIO_VAE: audio_vae}
        try:
            return cls(
                open_checkpoint(locate(model, pool), given, tokenizer, variant, qkv_layout), pool, strategy, progress
            )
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
        conditions: Iterable[Keyframe] | None = None,
        sampler: str | None = None,
        video_shift: float | None = None,
        audio_shift: float | None = None,
        sigmas: Iterable[float] | None = None,
        loras: Iterable[Lora] | None = None,
        cache: CacheConfig | None = None,
        noise: tuple[Tensor, Tensor] | None = None,
        on_step: Callable[[int, Latents], object] | None = None,
    ) -> Clip:
        """Make one clip. Every argument is checked before a worker starts."""
        check_prompt(prompt)
        keyframes = load_keyframes(conditions)
        size: dict[str, Any] = {
            "width": width,
            "height": height,
            "aspect_ratio": aspect_ratio,
            "short_edge": short_edge,
        }
        shape = resolve_shape(**size, frames=frames, seconds=seconds, keyframe_size=leading_size(keyframes))
        pictures = fit_keyframes(keyframes, shape)
        sampling = self.sampling(seed, steps, sampler, video_shift, audio_shift, sigmas, loras, cache)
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
            conditioning = self.encode(prompt, pictures)
        latents, report = self.sample(conditioning, shape, sampling, start, tell)
        timings |= report["seconds"]
        with _timed(timings, "decode"):
            video, audio = self.decode(latents)
        return Clip(video, audio, latents, report | {"seconds": timings})

    def prepare(self, shape: ClipShape) -> None:
        """Start the pool, and refuse a kernel that does not work or a model that cannot fit before any weight loads."""
        with self.pool.use() as workers:
            self.strategy.plan(workers, self._model, shape.video_rows + shape.audio_rows)

    def sampling(
        self,
        seed: int = 0,
        steps: int | None = None,
        sampler: str | None = None,
        video_shift: float | None = None,
        audio_shift: float | None = None,
        sigmas: Iterable[float] | None = None,
        loras: Iterable[Lora] | None = None,
        cache: CacheConfig | None = None,
    ) -> Sampling:
        checkpoint, adapters = self.checkpoint, open_loras(loras, self.checkpoint)
        own = Recipe("the checkpoint", None, checkpoint.video_shift, checkpoint.audio_shift)
        schedule = schedule_for(own, [*map(recipe_of, adapters)], steps, sigmas, video_shift, audio_shift)
        sampler = one_of("sampler", samplers.DEFAULT_SAMPLER if sampler is None else sampler, samplers.SAMPLERS)
        if not isinstance(cache, CacheConfig | None):
            raise H3Error(f'cache is {cache!r:.60}. Give a CacheConfig, like CacheConfig.preset("balanced").')
        cache = cache and cache.fitted(schedule.steps, checkpoint.dit.blocks)
        return Sampling(schedule, sampler, whole_number("seed", seed, 0, MAX_SEED), adapters, cache)

    def encode(self, prompt: str, pictures: dict[int, Tensor]) -> Conditioning:
        """`pictures` comes from `fit_keyframes`. Recent results are remembered, so the result must not be modified."""
        digests = [
            (frame, pixels.shape, hashlib.sha256(pixels.numpy().data).digest()) for frame, pixels in pictures.items()
        ]
        key = check_prompt(prompt), *digests
        encoder = self.checkpoint.need(Part.TEXT_ENCODER)
        vae = self.checkpoint.need(Part.VIDEO_VAE) if pictures else None
        conditioning = self._remembered.pop(key, None)
        if conditioning is None:
            with self.pool.use() as workers:
                self.strategy.allot(workers)
                crew, dtype = workers.crew, self.strategy.precision(workers, encoder.dtype)
                files = {"model": encoder.address, "tokenizer": str(self.checkpoint.tokenizer), "dtype": dtype}
                [(text, tags)] = crew.wait(
                    crew.ask("encode_text", {0: {**files, "prompt": prompt, "pictures": [*pictures.values()]}})
                )
                anchors = [
                    Anchor(frame, codec.encode_video(crew, vae, pixels[None]))
                    for frame, pixels in pictures.items()
                    if vae
                ]
            conditioning = Conditioning(finite(text, "text encoder"), tags, tuple(anchors))
        self._remembered = dict([*self._remembered.items(), (key, conditioning)][-REMEMBERED_PROMPTS:])
        return conditioning

    def sample(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        sampling: Sampling,
        noise: Latents | None = None,
        on_step: Callable[[samplers.Step], None] = lambda step: None,
    ) -> tuple[Latents, dict[str, Any]]:
        """The finished latents, and the run's report."""
        checkpoint, schedule, timings = self.checkpoint, sampling.schedule, dict[str, float]()
        conditioning.check(checkpoint.dit, shape)
        if conditioning.anchors and checkpoint.variant == "ref2va":
            log.warning("Keyframes are what FL2VA was trained for, and this transformer is Ref2VA.")
        latents, rows = initial_noise(checkpoint.dit, shape, sampling.seed, noise), conditioning.rows(shape)
        blocks = checkpoint.dit.blocks
        cache = sampling.cache if sampling.cache and sampling.cache.most_saved(schedule.steps, blocks) else None
        with self.pool.use() as workers:
            kernels, chosen = self.strategy.plan(workers, self._model, rows, sampling.loras, cache)
            layout, dtype = chosen.layout, self.strategy.precision(workers, self._model.stored)
            of_loras = [notice for adapter in sampling.loras for notice in notices(adapter, checkpoint.variant)]
            of_cache = sampling.cache.notices(schedule.steps, blocks) if sampling.cache else []
            for warning in (*of_loras, *of_cache, *chosen.warnings):
                log.warning("%s", warning)
            log.info("Sampling %s, %d tokens: %s, %s attention, %s.", shape, rows, layout, kernels.label, dtype)
            log.info("%d steps at shifts %g and %g.", schedule.steps, schedule.video_shift, schedule.audio_shift)
            run = Run(workers.crew, layout, with_noised_anchors(conditioning, sampling.seed), shape, cache)
            try:
                with _timed(timings, "load"):
                    planned = [(sigma, schedule.audio_sigma(sigma)) for sigma in schedule.sigmas[:-1]]
                    model, loras = checkpoint.components[Part.DIT].address, [lora.address for lora in sampling.loras]
                    run.begin(model, loras, dtype, planned, [cost.activations for cost in chosen.ranks])
                if any(run.streamed_blocks):
                    log.info("%d of %d blocks stream from host memory.", max(run.streamed_blocks), blocks)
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
        return latents, {
            "forwards": len(run.decisions),
            **cache_report(sampling.cache, run.decisions, blocks),
            "worker_pids": [member.pid for member in workers.crew.members],
            "seconds": timings,
            "tokens": rows,
            "steps": schedule.steps,
            "video_shift": schedule.video_shift,
            "audio_shift": schedule.audio_shift,
            "loras": [
                {"path": lora.address.path, "strength": lora.address.strength, "left_out": list(lora.left_out)}
                for lora in sampling.loras
            ],
            "streamed_blocks": run.streamed_blocks,
            "layout": {
                "tensor": layout.tensor,
                "ulysses": layout.ulysses,
                "ring": layout.ring,
                "shares": list(layout.shares),
            },
            "attention": kernels.label,
            "transport": workers.transport,
            "dtype": str(dtype).removeprefix("torch."),
        }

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
