"""Converting between our values and CONDITIONING and LATENT, in the form that ComfyUI's stock H3 nodes use.

That form differs between ComfyUI versions. What we produce suits all of them, and we accept what any of them produces.
"""

from collections.abc import Sequence
from typing import Any

import comfy.model_sampling
import comfy.nested_tensor
import comfy.utils
import torch

from ...h3_core.architecture import DiTConfig
from ...h3_core.errors import H3Error
from ...h3_core.geometry import PIXELS_PER_LATENT, ClipShape, Latents
from ...h3_core.model.conditioning import Conditioning, KeyframeLatent, Modality, ReferenceLatent
from ...h3_core.sampling.inpaint import Source
from ...h3_core.sampling.noise import latent_shapes
from ...h3_core.sampling.schedule import Schedule
from ...h3_core.sampling.upscale import centre_crop
from .media import Audio

# Whether ComfyUI's samplers scale audio latents onto the video's schedule, as ours do. 0.33 does, and 0.30 does not.
HOST_CARRIES_AUDIO = hasattr(comfy.model_sampling, "ModelSamplingAV")
NOT_H3 = "This is not an H3 latent, which holds video and audio together. Connect the one from Text Encode Qwen3-VL."

# Keys of our own in a LATENT. ComfyUI's samplers pass them on.
SOUNDTRACK = "h3_pool_soundtrack"  # a kept sound: its AUDIO, and the audio latents that were made from it
ANY_SIZE = "h3_pool_any_size"  # the latent holds only a sound, and no size was asked for its empty picture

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
        options["minimax_keyframes"] = [_keyframe_entry(keyframe) for keyframe in conditioning.keyframes]
        options["minimax_frame_count"] = shape.frames  # ComfyUI 0.30 finds the last frame by it
    if conditioning.references:
        options["minimax_refs"] = [_reference_entry(reference) for reference in conditioning.references]
    return [[conditioning.text[None].to(torch.float32, copy=True), options]]


def _keyframe_entry(keyframe: KeyframeLatent) -> dict[str, Any]:
    latents = {"latent": keyframe.video, "audio_latent": keyframe.audio}
    return {"resolved_frame_index": keyframe.frame} | {key: x.clone() for key, x in latents.items() if x is not None}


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
        keyframes=tuple(map(_keyframe_of, option("minimax_keyframes", ()))),
        video_condition_timestep=float(option("minimax_visual_cond_noise_aug", Conditioning.video_condition_timestep)),
        audio_condition_timestep=float(option("minimax_audio_cond_noise_aug", Conditioning.audio_condition_timestep)),
        references=tuple(
            ReferenceLatent(entry.get("latent"), entry.get("audio_latent")) for entry in option("minimax_refs", ())
        ),
    )


def _keyframe_of(entry: dict[str, Any]) -> KeyframeLatent:
    if entry.get("latent_y") or entry.get("latent_x"):
        raise H3Error(
            "A guide is placed inside the frame (latent_x, latent_y), which H3 Pool does not support. Use a guide that "
            "fills the frame, or outpaint with a mask."
        )
    frame = float(entry["resolved_frame_index"])  # a context window moves it to any time, also before the clip
    return KeyframeLatent(int(frame) if frame.is_integer() else frame, entry.get("latent"), entry.get("audio_latent"))


def to_latent(latents: Latents) -> dict[str, Any]:
    return {"samples": comfy.nested_tensor.NestedTensor(latents)}


def empty_latent(dit: DiTConfig, shape: ClipShape, batch_size: int = 1) -> dict[str, Any]:
    return to_latent(Latents(*(torch.zeros(batch_size, *size[1:]) for size in latent_shapes(dit, shape))))


def with_still_for_empty_image(latent: dict[str, Any], dit: DiTConfig) -> dict[str, Any]:
    """Turn the output of Empty Latent Image into a still of that size, as newer ComfyUI does. Any other is returned."""
    samples = latent["samples"]
    if samples.is_nested or samples.ndim != 4 or samples.any():
        return latent
    scale = latent.get("downscale_ratio_spacial", PIXELS_PER_LATENT) / PIXELS_PER_LATENT
    height, width = (max(1, round(side * scale)) * PIXELS_PER_LATENT for side in samples.shape[2:])
    others = {key: value for key, value in latent.items() if key != "downscale_ratio_spacial"}
    return others | empty_latent(dit, ClipShape(width, height, frames=1), len(samples))


def from_latent(latent: dict[str, Any]) -> Latents:
    """Read a LATENT's two streams. They may hold a batch of clips."""
    samples = latent["samples"]
    if not samples.is_nested or len(samples.unbind()) != 2:
        raise H3Error(NOT_H3)
    return Latents(*samples.unbind())


def clips_of(batch: Latents) -> list[Latents]:
    """Split a batch into its clips."""
    if len(batch.video) != len(batch.audio) or not len(batch.video):
        raise H3Error(
            f"The latent has a batch of {len(batch.video)} videos and {len(batch.audio)} sounds. Each clip needs one "
            "of each."
        )
    return [Latents(video, audio) for video, audio in zip(batch.video.split(1), batch.audio.split(1), strict=True)]


def batch_of(clips: Sequence[Latents]) -> Latents:
    return Latents(torch.cat([clip.video for clip in clips]), torch.cat([clip.audio for clip in clips]))


def from_source(source: Source) -> dict[str, Any]:
    """Build the LATENT that an edit starts from, with its masks."""
    latent = to_latent(Latents(*map(torch.clone, source.latents)))
    if source.masks is not None:
        latent["noise_mask"] = comfy.nested_tensor.NestedTensor([mask.clone() for mask in source.masks])
    return latent


def with_new_size(latent: dict[str, Any], resized: Latents) -> dict[str, Any]:
    """Put resized latents in a LATENT. Its mask is cropped as they were, and a sampler then scales it."""
    result = latent | to_latent(resized)
    result.pop(ANY_SIZE, None)
    if (mask := latent.get("noise_mask")) is not None:
        height, width = resized.video.shape[3:]
        video_mask, audio_mask = _masks_like(mask, from_latent(latent))
        video_mask = centre_crop(video_mask, (height, width))
        result["noise_mask"] = comfy.nested_tensor.NestedTensor([video_mask, audio_mask])
    return result


def with_soundtrack(latent: dict[str, Any], audio: Audio) -> dict[str, Any]:
    """Attach the sound that a LATENT's audio was encoded from, for Decode to output in place of its own."""
    return latent | {SOUNDTRACK: (audio, from_latent(latent).audio.clone())}


def soundtrack_of(latent: dict[str, Any], clip: Latents) -> Audio | None:
    """Return the sound attached to a LATENT, unless this clip of it has since been given other audio latents."""
    if SOUNDTRACK not in latent:
        return None
    audio, encoded = latent[SOUNDTRACK]
    # A sampler's arithmetic leaves kept latents equal only up to rounding.
    is_unchanged = clip.audio.shape == encoded.shape and torch.allclose(clip.audio.cpu().float(), encoded, atol=1e-3)
    return audio if is_unchanged else None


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


def to_sources(latent: dict[str, Any], schedule: Schedule, unfinished: bool) -> list[Source]:
    """Read each clip that a run starts from, with its mask. They are `unfinished` if a sampler stopped early."""
    video, audio = (x.detach().to("cpu", torch.float32) for x in from_latent(latent))
    sigma = schedule.sigmas[0]
    if unfinished and sigma < 1:
        # Our sampler multiplies audio by `1 − audio sigma`, which is not what every ComfyUI version divided it by.
        _, audio_scale = _unfinished_scales(schedule, sigma)
        audio = audio * (audio_scale / (1 - schedule.audio_sigma(sigma)))
    batch = Latents(video, audio)
    if (mask := latent.get("noise_mask")) is None:
        return [Source(clip) for clip in clips_of(batch)]
    return [Source(*pair) for pair in zip(clips_of(batch), clips_of(_masks_like(mask, batch)), strict=True)]


def _masks_like(mask: Any, latents: Latents) -> Latents:
    """Bring a LATENT's mask to the shapes of its two streams, as ComfyUI's samplers do."""
    masks = mask.unbind() if mask.is_nested else [mask]  # a plain mask applies to the video only
    audio_mask = masks[1] if len(masks) > 1 else torch.ones_like(latents.audio)
    return Latents(_mask_like(masks[0], latents.video), _mask_like(audio_mask, latents.audio))


def _mask_like(mask: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
    fitted: torch.Tensor = (
        mask if mask.shape == latents.shape else comfy.utils.reshape_mask(mask.float(), latents.shape)
    )
    return fitted.to("cpu", torch.float32)
