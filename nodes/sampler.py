"""The Parallel Sampler node, which runs our sampling loop with the DiT on the pool."""

from typing import Any

import comfy.latent_formats
import comfy.utils
import latent_preview
import torch
from comfy_api.latest import io

from ..h3_core.engine.params import SamplingParams
from ..h3_core.errors import H3Error
from ..h3_core.geometry import ClipShape, Latents
from ..h3_core.sampling.noise import MAX_SEED
from ..h3_core.sampling.samplers import DEFAULT_SAMPLER, SAMPLERS
from ..h3_core.sampling.schedule import AUDIO_SHIFT, MAX_STEPS, STEPS, VIDEO_SHIFT
from ..h3_core.sampling.step_output import StepOutput
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.preflight import check_graph
from .host.schema import CATEGORY, aliases, h3_input, tell

AS_TRAINED = -1.0  # the default cannot be 0, which is a valid sparsity


def _fraction_input(name: str, tooltip: str) -> io.Input:
    tooltip += " -1 is as the model was trained."
    return io.Float.Input(
        name, default=AS_TRAINED, min=AS_TRAINED, max=0.99, step=0.01, optional=True, advanced=True, tooltip=tooltip
    )


def _shift_input(stream: str, usual: float) -> io.Input:
    tooltip = f"Higher spends more of the {stream}'s steps at high noise. 0 is the LoRA's or the checkpoint's value, "
    tooltip += f"usually {usual:g}."
    return io.Float.Input(
        f"{stream}_shift", default=0.0, min=0.0, max=100.0, step=0.1, optional=True, advanced=True, tooltip=tooltip
    )


class ParallelSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolSampler",
            display_name="Parallel Sampler",
            category=CATEGORY,
            search_aliases=aliases("sampler"),
            description="Makes the clip's video and audio latents, with every step spread over the pool.",
            inputs=[
                h3_input(),
                io.Conditioning.Input(
                    "conditioning", tooltip="From Text Encode Qwen3-VL, or from ComfyUI's own H3 nodes."
                ),
                io.Latent.Input(
                    "latent", tooltip="Sets the clip's size and length. It may hold a clip to start from, with a mask."
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="Chooses the random noise that the clip grows from. The same seed and settings give the "
                    "same clip, on any number of devices, and another seed gives another take. The noise is that of "
                    "ComfyUI's own samplers.",
                ),
                io.Int.Input(
                    "steps",
                    default=0,
                    min=0,
                    max=MAX_STEPS,
                    optional=True,
                    tooltip=f"0 is the LoRA's or the checkpoint's value, usually {STEPS}.",
                ),
                io.Combo.Input(
                    "sampler",
                    ["auto", *SAMPLERS],
                    default="auto",
                    optional=True,
                    tooltip=f"auto is the checkpoint's, usually {DEFAULT_SAMPLER}. res_multistep is second order at "
                    "the same cost.",
                ),
                _shift_input("video", VIDEO_SHIFT),
                _shift_input("audio", AUDIO_SHIFT),
                _fraction_input("vsa_sparsity", "The share of the video's tiles that sparse attention skips."),
                _fraction_input(
                    "vsa_ref_keep_rate", "The share of a reference video's tiles that FastH3 OmniRef keeps."
                ),
                io.Sigmas.Input(
                    "sigmas", optional=True, tooltip="The video's noise levels, in place of steps and denoise."
                ),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="Below 1 keeps some of the clip in latent, as in KSampler.",
                ),
                io.Boolean.Input(
                    "add_noise",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Turn off to continue from a sampler that stopped early, on the rest of its sigmas.",
                ),
            ],
            outputs=[io.Latent.Output("latent", tooltip="For Decode Video+Audio, or for ComfyUI's own VAE decoders.")],
        )

    @classmethod
    def execute(
        cls,
        h3: Handle,
        conditioning: list[Any],
        latent: dict[str, Any],
        seed: int,
        steps: int = 0,
        sampler: str = "auto",
        video_shift: float = 0.0,
        audio_shift: float = 0.0,
        vsa_sparsity: float = AS_TRAINED,
        vsa_ref_keep_rate: float = AS_TRAINED,
        sigmas: torch.Tensor | None = None,
        denoise: float = 1.0,
        add_noise: bool = True,
    ) -> io.NodeOutput:
        initial = convert.from_latent(latent)
        if denoise == 0 or (sigmas is not None and len(sigmas) < 2):  # ComfyUI's samplers take no step here either
            return io.NodeOutput(latent)
        check_graph()
        model = acquire_engine(h3)
        shape = ClipShape.of(initial)
        conditions = convert.from_conditioning(conditioning)
        request = SamplingParams(
            seed=seed,
            steps=steps or None,
            sampler=None if sampler == "auto" else sampler,
            video_shift=video_shift or None,
            audio_shift=audio_shift or None,
            sigmas=None if sigmas is None else sigmas.tolist(),
            denoise=None if denoise == 1 else denoise,
            vsa_sparsity=None if vsa_sparsity == AS_TRAINED else vsa_sparsity,
            vsa_ref_keep_rate=None if vsa_ref_keep_rate == AS_TRAINED else vsa_ref_keep_rate,
            loras=h3.loras,
            cache=h3.cache,
            sparse=h3.sparse,
        )
        sampling = model.sampling(request, references=bool(conditions.references))
        if not add_noise and sigmas is None and denoise == 1:
            raise H3Error("With add_noise off, the sampler must know where to go on. Connect sigmas, or lower denoise.")
        source = convert.to_source(latent, sampling.schedule, unfinished=not add_noise)
        noise = None if add_noise else Latents(*map(torch.zeros_like, initial))
        bar = comfy.utils.ProgressBar(sampling.schedule.steps)
        previewer = latent_preview.get_previewer(torch.device("cpu"), comfy.latent_formats.MiniMaxH3AV())

        def show_progress(step: StepOutput) -> None:
            preview = previewer.decode_latent_to_preview_image("JPEG", step.preview()) if previewer else None
            bar.update_absolute(step.index + 1, step.total, preview)

        latents, report = model.sample(conditions, shape, sampling, noise, show_progress, source)
        result = latent | convert.from_sampler(latents, sampling.schedule)
        if h3.cache_node is None:
            return io.NodeOutput(result)
        summary = report["cache"]["summary"]
        tell(h3.cache_node, summary)
        return io.NodeOutput(result, ui={"text": [summary]})  # so that ComfyUI's /history keeps it
