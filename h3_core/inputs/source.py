"""The clip that an edit starts from, fitted to the new clip's size, rate and length."""

import math

import torch
from torch import Tensor

from ..geometry import AUDIO_HOP, FPS, MAX_FRAMES, ClipShape, Latents
from ..media.video import Poll
from .clips import FittedClip, ForeignClip, OwnClip, at_model_rate

LONGEST_COUNTED = MAX_FRAMES + 2  # frames; enough to tell that a source or its mask outlasts any clip


def fit_source(clip: OwnClip | ForeignClip, shape: ClipShape, poll: Poll, notices: list[str]) -> FittedClip:
    """Fit a clip to `shape`. For each thing that this changes, it adds a notice to `notices`."""
    if clip.size != (shape.width, shape.height):
        width, height = clip.size
        how = "scaled" if width * shape.height == height * shape.width else "scaled and cropped"
        notices.append(f"The source is {width}x{height}, so it is {how} to {shape.width}x{shape.height}.")
    if clip.frames > shape.frames:
        used = "frame is" if shape.frames == 1 else f"{shape.frames} frames ({shape.frames / FPS:.2f} s) are"
        notices.append(f"The source is longer than the clip, so only its first {used} used.")
    elif clip.frames < shape.frames:
        notices.append(
            f"The source has {clip.frames} frame(s) and the clip {shape.frames}, so its last frame is held, in silence."
        )
    if isinstance(clip, OwnClip):
        # The video VAE's encoder sees no later frame, so a clip's first latents are those of its first frames.
        video, audio = clip.latents
        return FittedClip(shape, Latents(video[:, :, : shape.latent_size[0]], audio[..., : shape.audio_frames]))

    if not math.isclose(clip.fps, FPS) and min(clip.frames, shape.frames) > 1:
        change = "dropped" if clip.fps > FPS else "repeated"
        notices.append(f"The source has {clip.fps:.5g} frames a second, so some are {change} to make {FPS}.")
    read = clip.pixels(0, shape.frames, shape, poll)
    notices += read.notices
    sound = clip.sound(0, shape.frames) if shape.frames > 1 else None
    return FittedClip(
        shape,
        pixels=held(read.frames, shape.frames),
        sound=None if sound is None else at_model_rate(sound, shape.audio_frames * AUDIO_HOP),
    )


def held(frames: Tensor, length: int) -> Tensor:
    """Cut [T, ...] to `length` frames, or lengthen it by holding its last frame."""
    if len(frames) >= length:
        return frames[:length]
    return frames[torch.arange(length).clamp(max=len(frames) - 1)]
