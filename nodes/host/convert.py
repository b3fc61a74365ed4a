"""Converting between our values and CONDITIONING and LATENT, in the form that ComfyUI's stock H3 nodes use.

That form differs between ComfyUI versions. What we produce suits all of them, and we accept what any of them produces.
"""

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

# Whether ComfyUI's samplers scale audio latents onto the video's schedule, as ours do. 0.33 does, and 0.30 does not.
HOST_CARRIES_AUDIO = hasattr(comfy.model_sampling, "ModelSamplingAV")
NOT_H3 = "This is not an H3 latent, which holds video and audio together. Connect the one from Text Encode Qwen3-VL."

# Conditioning options that ComfyUI's samplers apply and ours does not, with what messages call them.
_UNSUPPORTED = {
    "control": "a ControlNet",
    "mask": "a mask",
    "area": "an area",
    "hooks": "hooks",
    "start_percent": "a timestep range",
    "end_percent": "a timestep range",
}


def to_conditioning(conditioning: Conditioning, shape: ClipShape) -> list[Any]:
    """Build a CONDITIONING. Its tensors are copies, because other packs' nodes may write to what they are given."""
    options: dict[str, Any] = {"pooled_output": None, "minimax_token_tags": conditioning.tags.clone()}
    if conditioning.keyframes:
        options["minimax_keyframes"] = [
            {"resolved_frame_index": keyframe.frame, "latent": keyframe.video.clone()}
            for keyframe in conditioning.keyframes
            if keyframe.video is not None
        ]
        options["minimax_frame_count"] = shape.frames  # ComfyUI 0.30 finds the last frame by it
    if conditioning.references:
        options["minimax_refs"] = [_reference_entry(reference) for reference in conditioning.references]
    return [[conditioning.text[None].to(torch.float32, copy=True), options]]


def _reference_entry(reference: ReferenceLatent) -> dict[str, Any]:
    video, audio = reference.video, reference.audio
    entry: dict[str, Any] = {"kind": "audio", "ref_audio_t": 0, "audio_latent": None}
    if audio is not None:
        entry |= {"ref_audio_t": audio.shape[3], "audio_latent": audio.clone()}
    if video is not None:
        if reference.is_video:
            entry["kind"] = "video" if audio is None else "video_audio"
        else:
            entry["kind"] = "image"
        frames, height, width = video.shape[2:]
        entry |= {"latent": video.clone(), "latent_t": frames, "latent_h": height, "latent_w": width}
    return entry


def from_conditioning(entries: list[Any]) -> Conditioning:
    """Read a CONDITIONING, and refuse one that asks for something that our sampler would ignore."""
    if len(entries) != 1 or entries[0][0].ndim != 3 or len(entries[0][0]) != 1:
        raise H3Error(
            "Parallel Sampler takes one prompt, and this conditioning holds several or none. Connect a single text "
            "encoder."
        )
    states, options = entries[0]
    for key, description in _UNSUPPORTED.items():
        if options.get(key) is not None:
            raise H3Error(
                f"The conditioning has {description}, which Parallel Sampler does not apply. Remove that, or use "
                "ComfyUI's own sampler through Use H3 as MODEL."
            )

    def option(key: str, default: Any) -> Any:
        return default if options.get(key) is None else options[key]

    return Conditioning(
        text=states[0],
        tags=option("minimax_token_tags", torch.full(states.shape[1:2], Modality.TEXT)).flatten(),
        keyframes=tuple(
            KeyframeLatent(int(keyframe["resolved_frame_index"]), keyframe.get("latent"), keyframe.get("audio_latent"))
            for keyframe in option("minimax_keyframes", ())
        ),
        video_condition_timestep=float(option("minimax_visual_cond_noise_aug", Conditioning.video_condition_timestep)),
        audio_condition_timestep=float(option("minimax_audio_cond_noise_aug", Conditioning.audio_condition_timestep)),
        references=tuple(
            ReferenceLatent(entry.get("latent"), entry.get("audio_latent")) for entry in option("minimax_refs", ())
        ),
    )


def to_latent(latents: Latents) -> dict[str, Any]:
    return {"samples": comfy.nested_tensor.NestedTensor(latents)}


def from_latent(latent: dict[str, Any]) -> Latents:
    samples = latent["samples"]
    if not samples.is_nested or len(samples.unbind()) != 2:
        raise H3Error(NOT_H3)
    return Latents(*samples.unbind())


def _unfinished_scales(schedule: Schedule, sigma: float) -> tuple[float, float]:
    """Return what ComfyUI divides the video and audio latents by when a sampler stops at `sigma`.

    The next sampler treats them as clean and multiplies them by `1 − sigma`, which restores them.
    """
    audio_sigma = schedule.audio_sigma(sigma) if HOST_CARRIES_AUDIO else sigma
    return 1 - sigma, 1 - audio_sigma


def from_sampler(latents: Latents, schedule: Schedule) -> dict[str, Any]:
    """Turn our sampler's result into a LATENT that any sampler can continue from."""
    video_scale, audio_scale = _unfinished_scales(schedule, schedule.sigmas[-1])
    return to_latent(Latents(latents.video / video_scale, latents.audio / audio_scale))


def to_source(latent: dict[str, Any], schedule: Schedule, unfinished: bool) -> Source:
    """Read the LATENT that a run starts from, with its mask. It is `unfinished` if a sampler stopped early on it."""
    video, audio = (x.detach().to("cpu", torch.float32) for x in from_latent(latent))
    sigma = schedule.sigmas[0]
    if unfinished and sigma < 1:
        # Our sampler multiplies audio by `1 − audio sigma`, which is not what every ComfyUI version divided it by.
        _, audio_scale = _unfinished_scales(schedule, sigma)
        audio = audio * (audio_scale / (1 - schedule.audio_sigma(sigma)))
    mask = latent.get("noise_mask")
    if mask is None:
        return Source(Latents(video, audio))
    masks = mask.unbind() if mask.is_nested else [mask]  # a plain mask applies to the video only
    audio_mask = masks[1] if len(masks) > 1 else torch.ones_like(audio)
    return Source(Latents(video, audio), Latents(_mask_like(masks[0], video), _mask_like(audio_mask, audio)))


def _mask_like(mask: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
    return comfy.utils.reshape_mask(mask.float(), latents.shape).cpu()
