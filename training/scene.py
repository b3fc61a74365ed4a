"""The demo's only scene: a coloured ball bounces on the spot, and each bounce plays a tone from where it is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from h3_core.checkpoint.demo import COLOURS, RADIUS
from h3_core.geometry import FPS, SAMPLE_RATE

# Like RADIUS, lengths are in sides of a square that has the frame's area, which is how H3's RoPE measures a frame.
FLOOR = 0.36  # below the frame's centre: about the bottom of a 16:9 frame
JUMP = 0.38

# A bounce lasts one turn of one of H3's RoPE frequencies, 0.88 s. So even three blocks can keep time in a long clip.
PERIOD = 2 * math.pi / (10_000 ** (-3 / 16) * 40)

PITCH = 440  # Hz. That is a whole number of cycles in each audio latent, so the decoder need not keep the phase.
LOUDNESS = 0.6
ATTACK, DECAY = 0.015, 0.08  # seconds


@dataclass(frozen=True)
class Ball:
    """One take of the scene."""

    colour: str
    across: float  # from 0, touching the frame's left edge, to 1, touching its right edge
    phase: float  # how much of a period has passed since the last bounce, at time 0

    @staticmethod
    def random(colour: str | None = None) -> "Ball":
        choice, across, phase = torch.rand(3).tolist()
        return Ball(colour or list(COLOURS)[int(choice * len(COLOURS))], across, phase)

    def phase_at(self, seconds: Tensor) -> Tensor:
        return (self.phase + seconds / PERIOD) % 1

    def centre(self, width: int, height: int, frames: Tensor) -> tuple[float, Tensor]:
        """Return the centre's x, and its y in each of `frames`, in pixels."""
        side = math.sqrt(width * height)
        phase = self.phase_at(frames / FPS)
        above_floor = RADIUS + JUMP * 4 * phase * (1 - phase)
        x = RADIUS * side + self.across * (width - 2 * RADIUS * side)
        return x, height / 2 + (FLOOR - above_floor) * side

    def coverage(self, width: int, height: int, frames: Tensor, pixel: int = 1) -> Tensor:
        """Return how much of each square of `pixel` pixels the ball covers, [len(frames), rows, columns]."""
        x, y = self.centre(width, height, frames)
        across = torch.arange(pixel / 2, width, pixel) - x
        down = torch.arange(pixel / 2, height, pixel) - y[:, None]
        distance = (across**2 + down[..., None] ** 2).sqrt()
        return ((RADIUS * math.sqrt(width * height) - distance) / pixel + 0.5).clamp(0, 1)

    def video(self, width: int, height: int, frames: Tensor) -> Tensor:
        """Draw the ball on black, [3, len(frames), height, width] in 0..1."""
        return torch.tensor(COLOURS[self.colour]).view(3, 1, 1, 1) * self.coverage(width, height, frames)

    def envelope(self, seconds: Tensor) -> Tensor:
        """Return the tone's amplitude at those times, [2, ...], panned with constant power."""
        since_bounce = self.phase_at(seconds) * PERIOD
        level = LOUDNESS * (since_bounce / ATTACK).clamp(max=1) * torch.exp(-(since_bounce - ATTACK).relu() / DECAY)
        angle = self.across * math.pi / 2
        return torch.stack((math.cos(angle) * level, math.sin(angle) * level))

    def sound(self, samples: int, tone_phase: float = 0.0) -> Tensor:
        """Return the stereo waveform, [2, samples]."""
        seconds = torch.arange(samples) / SAMPLE_RATE
        return self.envelope(seconds) * torch.sin(2 * math.pi * (PITCH * seconds + tone_phase))
