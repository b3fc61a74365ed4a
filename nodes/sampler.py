"""The Parallel Sampler node, which runs our sampling loop with the DiT on the pool."""

import logging
from typing import Any

import torch
from comfy_api.latest import io

from ..h3_core.engine.params import SamplingParams
from ..h3_core.errors import H3Error
from ..h3_core.sampling.guidance import MAX_CFG, Guidance
from ..h3_core.sampling.noise import MAX_SEED
from ..h3_core.sampling.samplers import DEFAULT_SAMPLER, SAMPLERS
from ..h3_core.sampling.schedule import AUDIO_SHIFT, MAX_STEPS, STEPS, VIDEO_SHIFT
from .host import convert
from .host.handle import Handle, engine
from .host.sampling import sample_latent
from .host.schema import CATEGORY, aliases, h3_input, tell

log = logging.getLogger("h3_pool")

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


def seed_input(tooltip: str) -> io.Input:
    return io.Int.Input("seed", default=0, min=0, max=MAX_SEED, control_after_generate=True, tooltip=tooltip)


def steps_input() -> io.Input:
    tooltip = f"0 is the LoRA's or the checkpoint's value, usually {STEPS}."
    return io.Int.Input("steps", default=0, min=0, max=MAX_STEPS, optional=True, tooltip=tooltip)


def sampler_input() -> io.Input:
    tooltip = f"auto is the checkpoint's, usually {DEFAULT_SAMPLER}. res_multistep is second order at the same cost."
    return io.Combo.Input("sampler", ["auto", *SAMPLERS], default="auto", optional=True, tooltip=tooltip)


def cfg_input() -> io.Input:
    tooltip = (
        "Above 1, each step is steered away from the negative prompt, and takes twice as long. H3 is made to run at 1."
    )
    return io.Float.Input(
        "cfg", default=1.0, min=0.0, max=MAX_CFG, step=0.1, optional=True, advanced=True, tooltip=tooltip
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
                    "latent",
                    tooltip="Sets the clip's size and length. It may hold a clip to start from, with a mask, or a "
                    "batch.",
                ),
                seed_input(
                    "Chooses the random noise that the clip grows from. The same seed and settings give the same "
                    "clip, on any number of devices, and another seed gives another take. The noise is that of "
                    "ComfyUI's own samplers."
                ),
                steps_input(),
                sampler_input(),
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
                io.Conditioning.Input(
                    "negative",
                    optional=True,
                    tooltip="What to avoid, from a second Text Encode. It acts only when cfg is not 1.",
                ),
                cfg_input(),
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
        negative: list[Any] | None = None,
        cfg: float = 1.0,
    ) -> io.NodeOutput:
        latent = convert.with_still_for_empty_image(latent, engine(h3).checkpoint.dit)
        convert.from_latent(latent)  # refuses another model's latent, even if no step is taken
        if denoise == 0 or (sigmas is not None and len(sigmas) < 2):  # ComfyUI's samplers take no step here either
            return io.NodeOutput(latent)
        if not add_noise and sigmas is None and denoise == 1:
            raise H3Error("With add_noise off, the sampler must know where to go on. Connect sigmas, or lower denoise.")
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
            controls=h3.controls,
        )
        prompt, guidance = convert.from_conditioning(conditioning), _guidance(negative, cfg)
        result, reports = sample_latent(h3, request, prompt, guidance, latent, add_noise)
        if h3.cache_node is None:
            return io.NodeOutput(result)
        summaries = [report["cache"]["summary"] for report in reports]
        tell(h3.cache_node, "\n".join(summaries))
        return io.NodeOutput(result, ui={"text": summaries})  # so that ComfyUI's /history keeps them


def _guidance(negative: list[Any] | None, cfg: float) -> Guidance | None:
    if cfg == 1:
        if negative is not None:
            log.warning("The negative prompt has no effect at a cfg of 1. Raise cfg, which doubles each step's work.")
        return None
    if negative is None:
        raise H3Error(
            f"cfg is {cfg:g}, but there is no negative prompt to steer away from. Connect a second Text Encode to "
            "negative, even with an empty prompt, or set cfg to 1."
        )
    return Guidance(convert.from_conditioning(negative), cfg)
