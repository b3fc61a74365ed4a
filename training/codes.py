"""What the demo's latents mean.

They are fixed by formula. So the encoders learn to give them, the decoders to undo them, and the transformer to
generate them, each without waiting for the others. Only the first few channels are used, since a transformer of width
128 has no room to carry 96 values of noise through each video token. The decoders ignore the other channels.
"""

import torch
from einops import rearrange
from torch import Tensor

from h3_core.checkpoint.demo import COLOURS
from h3_core.geometry import SAMPLE_RATE

from .scene import Ball

VIDEO_CHANNELS = 6  # a cell's mean red, green and blue, and the slopes of the ball's coverage in time, down and across
AUDIO_CHANNELS = 2  # the tone's amplitude in each half of an audio latent
VIDEO_GAIN = 3.0  # these make the scene emerge from the noise early in H3's shifted schedules
AUDIO_GAIN = 8.0

CELL = 16  # pixels for each latent
HOP = 800  # samples for each audio latent
SAMPLED_PIXEL = 4  # the codes need no finer drawing than this


def frames_of(latent_frames: int) -> Tensor:
    """Return the four frames of each latent frame, [latent_frames, 4]. The first of every five has one, four times."""
    chunk, place = torch.arange(latent_frames) // 5, torch.arange(latent_frames) % 5
    within_chunk = (4 * place[:, None] + torch.arange(4) - 3).clamp(min=0)
    return 17 * chunk[:, None] + within_chunk


def video_code(ball: Ball, width: int, height: int, latent_frames: int) -> Tensor:
    """Return the used channels of the video latents, [6, latent_frames, height / 16, width / 16]."""
    coverage = ball.coverage(width, height, frames_of(latent_frames).flatten(), SAMPLED_PIXEL)
    cells = rearrange(coverage, "(t f) (h p) (w q) -> t h w (f p q)", f=4, p=4, q=4)
    ramp = torch.tensor([-1.5, -0.5, 0.5, 1.5])
    slopes = torch.cartesian_prod(ramp, ramp, ramp)
    weights = torch.cat((torch.tensor(COLOURS[ball.colour]).expand(64, 3), slopes), dim=1)
    return VIDEO_GAIN * (cells @ weights / 64).permute(3, 0, 1, 2)


def audio_code(ball: Ball, length: int) -> Tensor:
    """Return the used channels of the audio latents, [2 sides, 2, length]."""
    seconds = (torch.arange(length * 16) + 0.5) * HOP / 16 / SAMPLE_RATE
    return AUDIO_GAIN * rearrange(ball.envelope(seconds), "side (t half n) -> side half t n", half=2, n=8).mean(-1)
