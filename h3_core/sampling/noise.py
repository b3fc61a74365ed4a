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

Clean = TypeVar("Clean", KeyframeLatent, ReferenceLatent)


def latent_shapes(dit: DiTConfig, shape: ClipShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (1, dit.video_channels, *shape.latent_size), (1, dit.audio_channels, 2, shape.audio_frames)


def initial_noise(dit: DiTConfig, shape: ClipShape, seed: int, given: object = None) -> Latents:
    """The caller's own noise if there is one, else one generator's: video, then audio."""
    sizes = latent_shapes(dit, shape)
    if given is None:
        generator = torch.Generator().manual_seed(seed)
        return Latents(*(torch.randn(size, generator=generator, dtype=torch.float32, device="cpu") for size in sizes))
    match given:
        case (Tensor() as video, Tensor() as audio) if (video.shape, audio.shape) == sizes:
            return Latents(video.detach().to("cpu", torch.float32), audio.detach().to("cpu", torch.float32))
    raise H3Error(f"For {shape}, noise must be a pair of tensors shaped {list(sizes[0])} and {list(sizes[1])}.")


def with_noised_anchors(conditioning: Conditioning, seed: int) -> Conditioning:
    """Bring anchors and references to their time. As in ComfyUI, each restarts the generator, as packed tokens."""

    def noised(tokens: Tensor, time: float, seed: int) -> Tensor:
        noise = torch.randn(
            tokens.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
        )
        return time * tokens.to("cpu", torch.float32) + (1 - time) * noise

    def both(latents: Clean) -> Clean:
        video, audio = latents.video, latents.audio
        if video is not None:
            video = tokens_to_video(
                noised(video_to_tokens(video), conditioning.video_anchor_time, seed), *video.shape[3:]
            )
        if audio is not None:
            audio = tokens_to_audio(
                noised(audio_to_tokens(audio), conditioning.audio_anchor_time, (seed + 1) & MAX_SEED)
            )
        return replace(latents, video=video, audio=audio)

    anchors, references = [both(own) for own in conditioning.anchors], [both(own) for own in conditioning.references]
    return replace(conditioning, anchors=tuple(anchors), references=tuple(references))
