"""Turning an edit's source, mask and soundtrack into latents, and bringing keyframes to a new size."""

from dataclasses import replace

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..geometry import AUDIO_HOP, ClipShape, Latents, frames_in
from ..inputs.conditions import PreparedInputs
from ..model.conditioning import Conditioning, KeyframeLatent
from ..sampling.inpaint import Source
from ..sampling.noise import latent_shapes
from ..sampling.upscale import interpolated
from .encode import Encoder


def encode_source(encoder: Encoder, dit: DiTConfig, inputs: PreparedInputs) -> Source | None:
    """Return the latents that a run starts from, with their masks, or None if it starts from noise alone."""
    if inputs.source is None and inputs.soundtrack is None:
        return None
    video_shape, audio_shape = latent_shapes(dit, inputs.shape)
    video = torch.zeros(video_shape) if inputs.source is None else encoder.video_of(inputs.source)
    # The copies are the caller's own: the encoder keeps what it returns.
    is_still = inputs.shape.frames == 1
    latents = Latents(video.clone(), torch.zeros(audio_shape) if is_still else _audio_latents(encoder, inputs).clone())
    if inputs.mask is None and not inputs.pins_sound:
        return Source(latents)
    video_mask = torch.ones(()) if inputs.mask is None else inputs.mask
    audio_mask = torch.zeros(audio_shape) if inputs.pins_sound else torch.ones(audio_shape)
    return Source(latents, Latents(video_mask.expand(video_shape).contiguous(), audio_mask))


def _audio_latents(encoder: Encoder, inputs: PreparedInputs) -> Tensor:
    """Encode the soundtrack, or else the source's sound. Silence takes the place of whatever the source lacks."""
    if inputs.soundtrack is not None and not inputs.keeps_source_sound:
        return encoder.media(inputs.soundtrack.sound)
    assert inputs.source is not None
    audio = encoder.audio_of(inputs.source)
    length = inputs.shape.audio_frames
    if audio is not None and audio.shape[3] == length:
        return audio
    silence = encoder.media(torch.zeros(2, length * AUDIO_HOP))
    return silence if audio is None else torch.cat((audio, silence[..., audio.shape[3] :]), dim=3)


def resize_keyframes(conditioning: Conditioning, shape: ClipShape, encoder: Encoder | None) -> Conditioning:
    """Return the conditioning with its keyframes at the clip's size.

    They pass through the video VAE. Without an `encoder`, their latents are interpolated instead.
    """
    size = shape.latent_size[1:]

    def resized(keyframe: KeyframeLatent) -> KeyframeLatent:
        video = keyframe.video
        if video is None or video.ndim != 5 or video.shape[3:] == size:  # the session refuses a malformed one
            return keyframe
        if encoder is None:
            return replace(keyframe, video=interpolated(video, size))
        new_shape = ClipShape(shape.width, shape.height, frames_in(video.shape[2]))
        return replace(keyframe, video=encoder.resized(video, new_shape))

    return replace(conditioning, keyframes=tuple(map(resized, conditioning.keyframes)))
