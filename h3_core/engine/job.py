"""A job: one clip's arguments, checked as far as that is possible without starting a worker or loading a weight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..architecture import DiTConfig, Part
from ..errors import H3Error, as_path, is_number
from ..geometry import ClipShape, Latents
from ..inputs.clips import LATENTS_SUFFIX
from ..inputs.conditions import PreparedInputs, prepare_inputs
from ..media.output import Output, check_output, writable_folder
from ..media.video import Poll
from ..sampling.guidance import checked_cfg
from ..sampling.noise import initial_noise
from .fingerprints import PIPE, data_fingerprint
from .params import ResolvedParams, SamplingParams
from .preflight import check_files, check_memory, require_file
from .recipe import clip_recipe, identity
from .stages import Stages

# The names of `generate`'s settings, by the step that reads them.
SIZE = ("width", "height", "aspect_ratio", "short_edge", "frames", "seconds")
EDIT = ("source", "mask", "soundtrack")
SAMPLING = tuple(field.name for field in fields(SamplingParams) if field.name not in ("external_sampler", "warnings"))
OUTPUT = ("output", "quality", "bit_depth", "save_latents")
SETTINGS = (*SIZE, "conditions", *EDIT, *SAMPLING, "negative_prompt", "cfg", "noise", *OUTPUT)
NOT_FOR_STILLS = ("frames", "seconds", "soundtrack")


@dataclass(frozen=True)
class Job:
    """Everything that one clip is made from. `H3.check` makes a job, and `H3.run` samples it."""

    prompt: str
    settings: dict[str, Any]  # as the user gave them, without those of the output
    inputs: PreparedInputs
    sampling: ResolvedParams
    negative_prompt: str | None  # None unless guidance is on
    cfg: float
    noise: Latents | None  # in place of the seed's
    output: Output | None
    save_latents: Path | None
    recipe: dict[str, Any]

    @property
    def shape(self) -> ClipShape:
        return self.inputs.shape

    @property
    def identity(self) -> str:
        """A digest of everything that decides the clip."""
        return identity(self.recipe)

    def check_resources(self) -> None:
        """Raise unless the job's files are still there and its frames will fit in memory."""
        has_sound = self.shape.frames > 1 or any(reference.sound is not None for reference in self.inputs.references)
        check_files(self.sampling.checkpoint, [part for part in Part if has_sound or part is not Part.AUDIO_VAE])
        for path in self.sampling.files:
            require_file("file", path)
        check_memory(self.shape, streamed=self.output is not None)


def check_job(
    stages: Stages,
    resolve: Callable[[SamplingParams, bool], ResolvedParams],
    model: dict[str, Any],
    prompt: str,
    given: dict[str, Any],
    still: bool,
    poll: Poll,
) -> Job:
    """Check `generate`'s arguments, read its media, and return the job.

    `resolve` fills in the sampling settings, for a run with or without references. `model` is what the recipe says of
    the model's files.
    """
    settings = _given_settings(given, still)

    def those(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: settings[name] for name in names if name in settings}

    output = check_output(*(settings.pop(name, None) for name in ("output", "quality", "bit_depth")))
    if still and output is not None and output.video is None:
        raise H3Error(f"{output.path.name} would hold only sound, and a still has none. Save it as .png.")
    save_latents = None
    if "save_latents" in settings:
        save_latents = _latents_path("save_latents", settings.pop("save_latents"))
        writable_folder(save_latents.parent)
    inputs = prepare_inputs(settings.get("conditions"), poll, still=still, **those((*EDIT, "controls", *SIZE)))
    notices = [*inputs.notices, *_edit_notices(inputs, settings)]
    negative_prompt, cfg = _guidance(settings, notices)
    sampling = resolve(SamplingParams(**those(SAMPLING)), bool(inputs.references)).with_warnings(*notices)

    dit = sampling.checkpoint.dit
    for clip in (inputs.source, inputs.continuation):
        if clip is not None and clip.latents is not None:
            check_channels(clip.latents, dit)
    noise = initial_noise(dit, inputs.shape, sampling.seed, settings["noise"]) if "noise" in settings else None
    pieces = *stages.read_prompt(prompt), *stages.read_prompt(settings.get("negative_prompt", ""))
    recipe = clip_recipe(model, stages.execution, sampling, inputs.shape, prompt, settings)
    if vectors := [piece for piece in pieces if isinstance(piece, Tensor)]:
        recipe["weights"]["embeddings"] = data_fingerprint(vectors)
    # What came through a pipe is known only as part of the prepared inputs.
    recipe["files"] |= {path: data_fingerprint(inputs) for path, digest in recipe["files"].items() if digest == PIPE}
    job = Job(prompt, settings, inputs, sampling, negative_prompt, cfg, noise, output, save_latents, recipe)
    job.check_resources()
    return job


def _given_settings(given: dict[str, Any], still: bool) -> dict[str, Any]:
    """Return the settings that are not at their defaults, so that a job is the same however it was asked for."""
    if unknown := [name for name in given if name not in SETTINGS]:
        raise H3Error(f"There is no setting called {unknown[0]!r:.60}. The settings are: {', '.join(SETTINGS)}.")
    settings = {}
    for name, value in given.items():
        is_neutral = name in ("cfg", "denoise") and is_number(value) and value == 1
        if value is not None and not is_neutral:
            settings[name] = list(value) if isinstance(value, Iterator) else value  # the recipe reads it once more
    if still and (refused := [name for name in NOT_FOR_STILLS if name in settings]):
        raise H3Error(f"A still has no {refused[0]}. Leave that out, or make a clip with generate.")
    return settings


def _edit_notices(inputs: PreparedInputs, settings: dict[str, Any]) -> list[str]:
    """Refuse `denoise` without a source, and warn where a source or a mask cannot do what it seems to."""
    source, mask = inputs.source, inputs.mask
    if source is None:
        if "denoise" in settings:
            raise H3Error(f"denoise is {settings['denoise']!r:.40}, but there is no source to keep some of. Give one.")
        return []
    starts_from_source = "denoise" in settings or "sigmas" in settings
    notices = []
    if not starts_from_source and mask is None and not inputs.keeps_source_sound:
        notices.append("At a denoise of 1 nothing of the source is kept. Lower denoise, or give a mask.")
    if mask is not None and not torch.any(mask) and (inputs.pins_sound or inputs.shape.frames == 1):
        notices.append("The mask keeps the whole picture, and no sound is made, so nothing will change.")
    is_silent = source.latents is None and source.sound is None and inputs.shape.frames > 1
    if is_silent and starts_from_source and not inputs.pins_sound:
        notices.append("The source has no sound, so the clip's sound starts from silence.")
    return notices


def _guidance(settings: dict[str, Any], notices: list[str]) -> tuple[str | None, float]:
    """Return the negative prompt, or None if guidance is off, and the guidance scale."""
    negative_prompt = settings.get("negative_prompt", "")
    if not isinstance(negative_prompt, str):
        raise H3Error(f"negative_prompt is {negative_prompt!r:.60}. Give one string.")
    cfg = checked_cfg(settings.get("cfg", 1.0))
    if cfg != 1:
        return negative_prompt, cfg
    if negative_prompt:
        notices.append("The negative prompt has no effect at a cfg of 1. Raise cfg, which doubles each step's work.")
    return None, cfg


def _latents_path(name: str, value: object) -> Path:
    path = as_path(name, value)
    if path.suffix.lower() != LATENTS_SUFFIX or path.is_dir():
        raise H3Error(f"{name} is {path}. Give the name of a file that ends in {LATENTS_SUFFIX}.")
    return path


def resume_path(value: object) -> Path:
    """Check the path of a resume file. One that exists can be continued from even if its disk is now full."""
    path = _latents_path("resume", value)
    if not path.exists():
        writable_folder(path.parent)
    return path


def check_channels(latents: Latents, dit: DiTConfig) -> None:
    if (latents.video.shape[1], latents.audio.shape[1]) != (dit.video_channels, dit.audio_channels):
        raise H3Error("These latents have other channels than this model's. Use the model that made them.")
