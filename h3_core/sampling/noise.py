"""All of a run's randomness. It is drawn on the CPU in ComfyUI's order, so a seed means the same everywhere."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning, KeyframeLatent, ReferenceLatent
from ..model.packing import audio_to_tokens, tokens_to_audio, tokens_to_video, video_to_tokens

MAX_SEED = 2**64 - 1

ConditionLatent = TypeVar("ConditionLatent", KeyframeLatent, ReferenceLatent)


def latent_shapes(dit: DiTConfig, shape: ClipShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of a clip's video latents and audio latents."""
    return (1, dit.video_channels, *shape.latent_size), (1, dit.audio_channels, 2, shape.audio_frames)


def initial_noise(dit: DiTConfig, shape: ClipShape, seed: int, given: object = None) -> Latents:
    """Draw the starting noise from one generator, video and then audio. Noise that is `given` is used instead."""
    sizes = latent_shapes(dit, shape)
    if given is None:
        generator = torch.Generator().manual_seed(seed)
        return Latents(*(torch.randn(size, generator=generator, dtype=torch.float32, device="cpu") for size in sizes))
    match given:
        case (Tensor() as video, Tensor() as audio) if (video.shape, audio.shape) == sizes:
            return Latents(video.detach().to("cpu", torch.float32), audio.detach().to("cpu", torch.float32))
    raise H3Error(f"For {shape}, noise must be a pair of tensors shaped {list(sizes[0])} and {list(sizes[1])}.")


def with_noised_conditions(conditioning: Conditioning, seed: int) -> Conditioning:
    """Noise the keyframes and references to their timestep.

    As in ComfyUI, the generator restarts for each of them, and the noise is drawn in the order of the packed tokens.
    """
    audio_seed = (seed + 1) & MAX_SEED

    def add_noise(condition: ConditionLatent) -> ConditionLatent:
        video, audio = condition.video, condition.audio
        if video is not None:
            tokens = _noised(video_to_tokens(video), conditioning.video_condition_timestep, seed)
            video = tokens_to_video(tokens, *video.shape[3:])
        if audio is not None:
            tokens = _noised(audio_to_tokens(audio), conditioning.audio_condition_timestep, audio_seed)
            audio = tokens_to_audio(tokens)
        return replace(condition, video=video, audio=audio)

    return replace(
        conditioning,
        keyframes=tuple(add_noise(keyframe) for keyframe in conditioning.keyframes),
        references=tuple(add_noise(reference) for reference in conditioning.references),
    )


def _noised(tokens: Tensor, timestep: float, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(tokens.shape, generator=generator, dtype=torch.float32, device="cpu")
    return timestep * tokens.to("cpu", torch.float32) + (1 - timestep) * noise
