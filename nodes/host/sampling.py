"""Running our sampling loop over a LATENT: each clip of a batch, with previews, and keeping the finished steps."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.latent_formats
import comfy.sample
import comfy.utils
import latent_preview
import torch

from ...h3_core.architecture import DiTConfig
from ...h3_core.checkpoint import demo
from ...h3_core.engine.params import SamplingParams
from ...h3_core.engine.progress import Progress
from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape, Latents
from ...h3_core.model.conditioning import Conditioning
from ...h3_core.sampling.guidance import Guidance
from ...h3_core.sampling.step_output import StepOutput
from . import convert
from .handle import Handle, acquire_engine
from .kept_work import STEPS_ARE_KEPT, sampling_work
from .preflight import check_graph, check_room_to_decode

log = logging.getLogger("h3_pool")


class StepDisplay:
    """ComfyUI's progress bar and live preview."""

    def __init__(self, dit: DiTConfig) -> None:
        self._bar = comfy.utils.ProgressBar(1)  # each update brings the real total
        self._previewer = latent_preview.get_previewer(torch.device("cpu"), comfy.latent_formats.MiniMaxH3AV())
        if self._previewer and dit == demo.DIT:  # its latents are not H3's. ComfyUI wants colours in -1..1.
            colours = torch.eye(dit.video_channels, 3) * 2 / demo.LATENT_WHITE
            self._previewer = latent_preview.Latent2RGBPreviewer(colours.tolist(), [-1.0] * 3)
        self._preview: object = None

    def preview(self, step: StepOutput) -> None:
        """Make the picture that the next `advance` shows."""
        if self._previewer:
            self._preview = self._previewer.decode_latent_to_preview_image("JPEG", step.preview())

    def advance(self, done: int, total: int) -> None:
        self._bar.update_absolute(done, total, self._preview)
        self._preview = None


def sample_latent(
    h3: Handle,
    request: SamplingParams,
    prompt: Conditioning,
    guidance: Guidance | None,
    latent: dict[str, Any],
    add_noise: bool,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the sampled LATENT, and the report of each clip in it."""
    check_graph()
    model = acquire_engine(h3)
    clips = convert.clips_of(convert.from_latent(latent))
    shape = ClipShape.of(clips[0])
    check_room_to_decode(shape, len(clips))
    sampling = model.sampling(request, references=bool(prompt.references))
    steps = sampling.schedule.steps
    sources = convert.to_sources(latent, sampling.schedule, unfinished=not add_noise)
    noises = convert.clips_of(_noise(latent, request.seed, add_noise))

    work = sampling_work(h3, sampling, request, prompt, guidance, sources, noises)
    progress: dict[int, Progress] = dict(work.recall() or {})  # by the clip's place in the batch
    if progress:
        done = sum(clip.steps_done for clip in progress.values())
        log.warning(
            "%d of %d steps were kept from the last run, and are not sampled again.", done, steps * len(sources)
        )

    display = StepDisplay(model.checkpoint.dit)

    def show_step(clip: int, step: StepOutput) -> None:
        display.preview(step)
        display.advance(clip * steps + step.index + 1, len(sources) * steps)

    prompt = model.resize_keyframes(prompt, shape)
    if guidance is not None:
        guidance = replace(guidance, negative=model.resize_keyframes(guidance.negative, shape))
    for index, (source, noise) in enumerate(zip(sources, noises, strict=True)):
        try:
            latents, report = model.sample(
                prompt, shape, sampling, noise, partial(show_step, index), source, guidance, progress.get(index)
            )
        except Exception as error:  # Cancel is no Exception, and adds nothing to what is kept
            if latest := vars(error).get("progress"):  # the core puts it on any error after the first step
                progress[index] = latest
            work.keep(progress)
            if progress and isinstance(error, H3Error):
                raise H3Error(f"{error} {STEPS_ARE_KEPT}") from error
            raise
        progress[index] = Progress(steps, latents, report)
    work.keep(progress)
    result = convert.from_sampler(convert.batch_of([clip.latents for clip in progress.values()]), sampling.schedule)
    return latent | result, [clip.report for clip in progress.values()]


def _noise(latent: dict[str, Any], seed: int, add_noise: bool) -> Latents:
    """Draw the noise that ComfyUI's own samplers would. For a single clip it is also what the core draws."""
    zeros = convert.to_latent(Latents(*(torch.zeros(stream.shape) for stream in convert.from_latent(latent))))
    if add_noise:
        return Latents(*comfy.sample.prepare_noise(zeros["samples"], seed, latent.get("batch_index")).unbind())
    return convert.from_latent(zeros)
