"""The caller's side of the two VAEs: cutting a clip into chunks for the workers, and joining what they return."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..architecture import VideoVAEConfig
from ..geometry import ClipShape
from ..model import vae_tiling
from ..model.video_vae import sample_posterior
from ..pool.worker_group import PendingCall, WorkerGroup
from ..weights.component import Address, Component
from .dit_run import finite


def _in_turns(group: WorkerGroup, job: str, turns: Sequence[dict[str, Any]]) -> Iterator[Tensor]:
    """Each turn's one result. The next is always already asked for, so workers do not idle while we use this one."""
    asked: deque[PendingCall] = deque()
    for turn in range(len(turns) + 1):
        if turn < len(turns):
            asked.append(group.ask_all(job, turn=turn, collective=True, **turns[turn]))
        if turn:
            yield finite(next(result for result in group.wait(asked.popleft()) if result is not None), "video VAE")


def encode_video(group: WorkerGroup, vae: Component, frames: Tensor) -> Tensor:
    """uint8 [T, H, W, 3], one frame or 17k+5 -> normalised latents."""
    assert isinstance(vae.config, VideoVAEConfig)
    turns = [{"model": vae.address, "pixels": chunk} for chunk in vae_tiling.pixel_chunks(frames.permute(3, 0, 1, 2))]
    return sample_posterior(vae.config, vae_tiling.join_moments(list(_in_turns(group, "encode_video", turns))))


def decode_video(
    group: WorkerGroup,
    vae: Address,
    dtype: torch.dtype,
    latents: Tensor,
    shape: ClipShape,
    on_frames: Callable[[Tensor, int], None],
) -> Tensor:
    """Normalised latents -> [T, H, W, 3] in 0..1. `on_frames` gets each new run of them, and how many are done."""
    turns = [{"model": vae, "dtype": dtype, "latents": window} for window in vae_tiling.latent_windows(latents[0])]
    video, done = torch.empty(shape.frames, shape.height, shape.width, 3, dtype=torch.float32), 0
    for frames in vae_tiling.join_frames(_in_turns(group, "decode_video", turns)):
        frames = frames[: shape.frames - done]  # the shortest clip is padded to a whole window
        frames, done = video[done : done + len(frames)].copy_(frames).clamp_(0, 1), done + len(frames)
        on_frames(frames, done)
    return video


def encode_audio(group: WorkerGroup, vae: Address, waveform: Tensor) -> Tensor:
    return finite(group.wait(group.ask("encode_audio", {0: {"model": vae, "waveform": waveform}}))[0], "audio VAE")


def decode_audio(group: WorkerGroup, vae: Address, latents: Tensor) -> Tensor:
    return finite(group.wait(group.ask("decode_audio", {0: {"model": vae, "latents": latents}}))[0], "audio VAE")
