"""The caller's side of the two VAEs: cutting a clip into chunks for the workers, and joining what they return."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..architecture import VideoVAEConfig
from ..geometry import ClipShape
from ..model import vae_tiling
from ..model.video_vae.normalisation import sample_posterior
from ..pool.worker_group import WorkerGroup
from ..rpc import requests
from ..weights.component import Address, Component
from .dit_run import finite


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


def encode_video(group: WorkerGroup, vae: Component, dtype: torch.dtype, frames: Tensor) -> Tensor:
    """Encode uint8 [T, H, W, 3] to normalised latents. T is 1 or 17k+5."""
    assert isinstance(vae.config, VideoVAEConfig)
    chunks = vae_tiling.pixel_chunks(frames.permute(3, 0, 1, 2))
    turns = [requests.EncodeVideo(vae.address, dtype, chunk, turn) for turn, chunk in enumerate(chunks)]
    return sample_posterior(vae.config, vae_tiling.join_moments(list(_in_turns(group, turns))))


def decode_video(
    group: WorkerGroup,
    vae: Address,
    dtype: torch.dtype,
    int8_attention: bool,
    latents: Tensor,
    shape: ClipShape,
    on_frames: Callable[[Tensor, int], None],
) -> Tensor:
    """Decode normalised latents to [T, H, W, 3] in 0..1.

    `on_frames` is called with each batch of finished frames, and the number that are finished so far.
    """
    windows = vae_tiling.latent_windows(latents[0])
    turns = [requests.DecodeVideo(vae, dtype, int8_attention, window, turn) for turn, window in enumerate(windows)]
    video = torch.empty(shape.frames, shape.height, shape.width, 3, dtype=torch.float32)
    done = 0
    for frames in vae_tiling.join_frames(_in_turns(group, turns)):
        frames = frames[: shape.frames - done]  # the shortest clip is padded to a whole window
        finished = video[done : done + len(frames)].copy_(frames).clamp_(0, 1)
        done += len(finished)
        on_frames(finished, done)
    return video


def encode_audio(group: WorkerGroup, vae: Address, waveform: Tensor) -> Tensor:
    return finite(group.call_first(requests.EncodeAudio(vae, waveform)), "audio VAE")


def decode_audio(group: WorkerGroup, vae: Address, latents: Tensor) -> Tensor:
    return finite(group.call_first(requests.DecodeAudio(vae, latents)), "audio VAE")
