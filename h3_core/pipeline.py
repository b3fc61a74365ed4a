"""`H3`, the public class: it loads a model onto a pool, and makes clips and stills with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .architecture import Part
from .attention.sparse.config import SparseConfig
from .cache.config import CacheConfig
from .checkpoint import demo
from .checkpoint.checkpoint import open_checkpoint
from .checkpoint.loras import Lora
from .clip import Clip
from .engine.engine import Engine, Resume, resume_file
from .engine.execution import ExecutionConfig
from .engine.job import SETTINGS, Job
from .errors import H3Error, PathLike, as_path
from .film.film import Film
from .film.making import OnProgress, make_film
from .film.plan import FilmPlan
from .film.shots import DEFAULT_OVERLAP, Shot
from .geometry import Latents
from .inputs.clips import AnyClip
from .inputs.conditions import Condition
from .inputs.control import Control
from .inputs.masks import AnyMask
from .inputs.soundtrack import AnySound
from .media.output import Output, check_output
from .media.video import Poll
from .planner.search import ParallelConfig
from .pool.pool import Pool
from .runtime.memory import Budget, budgets
from .sampling.step_output import StepOutput

log = logging.getLogger("h3_pool")

OnStep = Callable[[int, Latents], object]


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
    embeddings: tuple[Path, ...] = ()  # the folders in which a prompt's `embedding:NAME` is looked up

    @property
    def arguments(self) -> dict[str, Any]:
        """These files as the arguments of `H3.load`."""
        return {
            "model": self.model,
            **{part.value: path for part, path in self.parts.items()},
            "tokenizer": self.tokenizer,
            "variant": self.variant,
            "qkv_layout": self.qkv_layout,
            "head_layout": self.head_layout,
            "embeddings": list(self.embeddings) or None,
        }


class H3(Engine):
    """A model on a pool. `load` and `generate` are the whole job, and `Engine` has the steps between them."""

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
        embeddings: PathLike | Iterable[PathLike] | None = None,
    ) -> H3:
        """Check the files and settings. No process starts and no weight is read until the first use."""
        execution = ExecutionConfig(
            ParallelConfig.checked(tensor, ulysses, ring, shares, exchange, head_chunks),
            attention,
            dtype,
            budgets(memory),
        )
        folders = _embedding_folders(embeddings)
        pool = Pool(devices, transport, listen, secret)
        given = {Part.TEXT_ENCODER: text_encoder, Part.VIDEO_VAE: video_vae, Part.AUDIO_VAE: audio_vae}
        try:
            files = ModelFiles(model, given, tokenizer, variant, qkv_layout, head_layout, embeddings=folders)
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
        return cls(checkpoint, pool, execution, progress, files.embeddings, files.arguments)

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
        on_step: OnStep | None = None,
        output: PathLike | None = None,
        controls: Iterable[Control] | None = None,
        source: AnyClip | None = None,
        denoise: float | None = None,
        mask: AnyMask | None = None,
        soundtrack: AnySound | None = None,
        negative_prompt: str | None = None,
        cfg: float = 1.0,
        quality: str | None = None,
        bit_depth: int | None = None,
        save_latents: PathLike | None = None,
        resume: Resume | None = None,
    ) -> Clip:
        """Make one clip. Every argument is checked before a worker starts.

        With `output` it is also saved, which is faster than `Clip.save` and takes less memory: frames go to the file
        as they are decoded. An error after the first step has the latest `latents`, and a `progress` to give `resume`.
        """
        settings = {name: value for name, value in locals().items() if name in SETTINGS}
        return self._make(self.check(prompt, **settings), on_step, resume)

    def image(
        self, prompt: str, *, on_step: OnStep | None = None, resume: Resume | None = None, **settings: Any
    ) -> Clip:
        """Make a still: a clip of one frame, without sound. It takes those of `generate`'s arguments that apply."""
        return self._make(self.check(prompt, still=True, **settings), on_step, resume)

    def film(
        self,
        shots: Iterable[Shot | str],
        *,
        overlap: int = DEFAULT_OVERLAP,
        output: PathLike | Output | None = None,
        quality: str | None = None,
        bit_depth: int | None = None,
        keep: PathLike | None = None,
        on_step: OnStep | None = None,
        on_progress: OnProgress = lambda done, total: None,
        on_preview: Callable[[StepOutput], object] = lambda step: None,
        poll: Poll = lambda: None,
        **settings: Any,
    ) -> Film:
        """Make a film of any length, in which each shot continues the last `overlap` frames of the one before.

        `settings` are those of `generate`, for all shots. Finished shots stay in the folder `keep`, by default beside
        the `output`, and are not made again. Every shot is checked before a worker starts.
        """

        def report_step(step: StepOutput) -> None:
            if on_step is not None:
                on_step(step.index, step.latents())
            on_preview(step)

        target = check_output(output, quality, bit_depth)
        plan = FilmPlan(self, shots, overlap, settings, target, poll)
        return make_film(self, plan, target, keep, report_step, on_progress)

    def _make(self, job: Job, on_step: OnStep | None, resume: Resume | None) -> Clip:
        def report_step(step: StepOutput) -> None:
            if on_step is not None:
                on_step(step.index, step.latents())

        file = resume_file(resume)
        latents, report = self.run(job, report_step, file or resume)
        clip = self.finish(latents, report, job.output, job.inputs.soundtrack)
        if file is not None:
            file.remove()
        return clip


def _embedding_folders(embeddings: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    if embeddings is None:
        return ()
    given = embeddings if isinstance(embeddings, Iterable) and not isinstance(embeddings, str) else [embeddings]
    folders = tuple(as_path("embeddings", folder) for folder in given)
    for folder in folders:
        if not folder.is_dir():
            raise H3Error(f"embeddings is {folder}, which is no folder. Give the folder that holds the embeddings.")
    return folders
