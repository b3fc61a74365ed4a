"""The caller's side of the two VAEs: cutting a clip into chunks for the workers, and joining what they return."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..architecture import AudioVAEConfig, VideoVAEConfig
from ..geometry import AUDIO_HOP, frames_in
from ..model import vae_tiling
from ..model.audio_vae import decoder_reach
from ..model.video_vae.normalisation import posterior_mean, sample_posterior
from ..pool.worker_group import WorkerGroup
from ..rpc import requests
from ..weights.component import Address, Component
from .dit_run import finite

AUDIO_PIECE = 640  # audio latents: 16 seconds, so that the longest clip that H3 was trained on is one piece


def _in_turns(group: WorkerGroup, turns: Sequence[requests.Request[Tensor | None]]) -> Iterator[Tensor]:
    """Send the requests in order, and yield each one's result, which only one of the ranks returns.

    The next request is always submitted first, so that the workers do not idle while a result is being used.
    """
    pending = group.submit(turns[0])
    for following in (*turns[1:], None):
        current = pending
        if following is not None:
            pending = group.submit(following)
        yield finite(next(reply for reply in group.wait(current) if reply is not None), "video VAE")


def encode_video(group: WorkerGroup, vae: Component, dtype: torch.dtype, frames: Tensor, mean: bool = False) -> Tensor:
    """Encode [T, H, W, 3] to normalised latents: a sample of the posterior, or its `mean`."""
    assert isinstance(vae.config, VideoVAEConfig)
    chunks = vae_tiling.pixel_chunks(frames.permute(3, 0, 1, 2))
    turns = [requests.EncodeVideo(vae.address, dtype, chunk, turn) for turn, chunk in enumerate(chunks)]
    moments = vae_tiling.join_moments(list(_in_turns(group, turns)))
    return posterior_mean(vae.config, moments) if mean else sample_posterior(vae.config, moments)


def decode_video(
    group: WorkerGroup, vae: Address, dtype: torch.dtype, int8_attention: bool, latents: Tensor
) -> Iterator[Tensor]:
    """Decode normalised latents, and yield the finished frames in batches, [T, H, W, 3] and not yet clamped."""
    if latents.shape[2] == 1:
        yield from _in_turns(group, [requests.DecodeVideo(vae, dtype, int8_attention, latents[0], 0)])
        return
    windows = vae_tiling.latent_windows(latents[0])
    turns = [requests.DecodeVideo(vae, dtype, int8_attention, window, turn) for turn, window in enumerate(windows)]
    left = frames_in(latents.shape[2])  # any further frames come from the last window's padding
    for frames in vae_tiling.join_frames(_in_turns(group, turns)):
        if left > 0:
            yield frames[:left]
        left -= len(frames)


def encode_audio(group: WorkerGroup, vae: Address, waveform: Tensor) -> Tensor:
    return finite(group.call_first(requests.EncodeAudio(vae, waveform)), "audio VAE")


def decode_audio(group: WorkerGroup, vae: Component, latents: Tensor) -> Tensor:
    """Decode normalised latents to a waveform. Long audio goes in pieces, so that a device's memory is bounded.

    Each piece is decoded with all the neighbours that can affect it, so the pieces join without a seam.
    """
    assert isinstance(vae.config, AudioVAEConfig)
    margin = decoder_reach(vae.config)
    pieces = []
    for start in range(0, latents.shape[3], AUDIO_PIECE):
        first = max(0, start - margin)
        request = requests.DecodeAudio(vae.address, latents[..., first : start + AUDIO_PIECE + margin])
        waveform = finite(group.call_first(request), "audio VAE")
        pieces.append(waveform[:, (start - first) * AUDIO_HOP :][:, : AUDIO_PIECE * AUDIO_HOP])
    return torch.cat(pieces, dim=1)
