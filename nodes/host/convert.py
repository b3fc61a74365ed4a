"""CONDITIONING and LATENT as ComfyUI's own H3 nodes have them. We emit what any host needs, and accept each host's."""

from typing import Any

import comfy.model_sampling
import comfy.nested_tensor
import comfy.utils
import torch

from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape, Latents
from ...h3_core.model.conditioning import Conditioning, KeyframeLatent, Modality, ReferenceLatent
from ...h3_core.sampling.inpaint import Source
from ...h3_core.sampling.schedule import Schedule

HOST_CARRIES_AUDIO = hasattr(comfy.model_sampling, "ModelSamplingAV")  # as ComfyUI 0.33 does, and 0.30 does not
NOT_H3 = "This is not an H3 latent, which holds video and audio together. Connect the one from Text Encode Qwen3-VL."

# Options that change what a sampler does, and that ours does not apply.
_UNSUPPORTED = {
    "control": "a ControlNet",
    "mask": "a mask",
    "area": "an area",
    "hooks": "hooks",
    "start_percent": "a timestep range",
    "end_percent": "a timestep range",
}


def to_conditioning(conditioning: Conditioning, shape: ClipShape) -> list[Any]:
    """Copies, because other packs' nodes may write to what they are given."""
    options: dict[str, Any] = {"pooled_output": None, "minimax_token_tags": conditioning.tags.clone()}
    if conditioning.anchors:
        options["minimax_keyframes"] = [
            {"resolved_frame_index": anchor.frame, "latent": anchor.video.clone()}
            for anchor in conditioning.anchors
            if anchor.video is not None
        ]
        options["minimax_frame_count"] = shape.frames  # ComfyUI 0.30 finds the last frame by it
    if conditioning.references:
        options["minimax_refs"] = [_native_reference(own) for own in conditioning.references]
    return [[conditioning.text[None].to(torch.float32, copy=True), options]]


def _native_reference(reference: ReferenceLatent) -> dict[str, Any]:
    video, audio = reference.video, reference.audio
    block: dict[str, Any] = {"kind": "audio", "ref_audio_t": 0, "audio_latent": None}
    if audio is not None:
        block |= {"ref_audio_t": audio.shape[3], "audio_latent": audio.clone()}
    if video is not None:
        block["kind"] = "image" if not reference.is_video else "video" if audio is None else "video_audio"
        block |= {"latent": video.clone()} | dict(
            zip(("latent_t", "latent_h", "latent_w"), video.shape[2:], strict=True)
        )
    return block


def from_conditioning(entries: list[Any]) -> Conditioning:
    if len(entries) != 1 or entries[0][0].ndim != 3 or len(entries[0][0]) != 1:
        raise H3Error(
            "Parallel Sampler takes one prompt, and this conditioning holds several or none. Connect a single text "
            "encoder."
        )
    states, options = entries[0]
    if found := next((what for key, what in _UNSUPPORTED.items() if options.get(key) is not None), None):
        raise H3Error(
            f"The conditioning has {found}, which Parallel Sampler does not apply. Remove that, or use ComfyUI's own "
            "sampler through Use H3 as MODEL."
        )

    def option(key: str, default: Any) -> Any:
        return default if options.get(key) is None else options[key]

    return Conditioning(
        text=states[0],
        tags=option("minimax_token_tags", torch.full(states.shape[1:2], Modality.TEXT)).flatten(),
        anchors=tuple(
            KeyframeLatent(int(keyframe["resolved_frame_index"]), keyframe.get("latent"), keyframe.get("audio_latent"))
            for keyframe in option("minimax_keyframes", ())
        ),
        video_condition_timestep=float(option("minimax_visual_cond_noise_aug", Conditioning.video_condition_timestep)),
        audio_condition_timestep=float(option("minimax_audio_cond_noise_aug", Conditioning.audio_condition_timestep)),
        references=tuple(
            ReferenceLatent(own.get("latent"), own.get("audio_latent")) for own in option("minimax_refs", ())
        ),
    )


def to_latent(latents: Latents) -> dict[str, Any]:
    return {"samples": comfy.nested_tensor.NestedTensor(latents)}


def from_latent(latent: dict[str, Any]) -> Latents:
    samples = latent["samples"]
    if not samples.is_nested or len(samples.unbind()) != 2:
        raise H3Error(NOT_H3)
    return Latents(*samples.unbind())


def _signal(schedule: Schedule, sigma: float) -> tuple[float, float]:
    """ComfyUI passes an unfinished latent on divided by this, so that the next sampler can take it for a clean one."""
    return 1 - sigma, 1 - (schedule.audio_sigma(sigma) if HOST_CARRIES_AUDIO else sigma)


def from_sampler(latents: Latents, schedule: Schedule) -> dict[str, Any]:
    return to_latent(Latents(*map(torch.div, latents, _signal(schedule, schedule.sigmas[-1]))))


def to_source(latent: dict[str, Any], schedule: Schedule, unfinished: bool) -> Source:
    video, audio = (x.detach().to("cpu", torch.float32) for x in from_latent(latent))
    if unfinished and (sigma := schedule.sigmas[0]) < 1:
        audio = audio * (_signal(schedule, sigma)[1] / (1 - schedule.audio_sigma(sigma)))
    if (mask := latent.get("noise_mask")) is None:
        return Source(Latents(video, audio))
    given = [*(mask.unbind() if mask.is_nested else [mask]), torch.ones_like(audio)]  # a plain mask is the video's
    masks = (
        comfy.utils.reshape_mask(own.float(), x.shape).cpu() for own, x in zip(given, (video, audio), strict=False)
    )
    return Source(Latents(video, audio), Latents(*masks))
