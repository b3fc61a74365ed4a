"""The size and length of a clip, and the latent grid they imply."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .errors import H3Error, positive_number, whole_number

log = logging.getLogger("h3_pool")

FPS = 24
SAMPLE_RATE = 32_000
AUDIO_HOP = 800  # samples per audio latent
PIXELS_PER_LATENT = 16
PATCH = 2  # latents per row of the transformer, along each side
SIDE_STEP = PIXELS_PER_LATENT * PATCH

# The video VAE turns every 17 frames into 5 latent frames, and the last 5 frames into 2.
CHUNK_FRAMES, CHUNK_LATENTS = 17, 5
TAIL_FRAMES, TAIL_LATENTS = 5, 2

SHORT_EDGE = 768
SECONDS = 5.0
WIDEST = 4.0  # H3 was trained on 1:4 to 4:1
AREA_PER_SQUARE = 1344 / 768  # the official area cap, in squares of the short edge

MAX_SIDE = 8192
MAX_FRAMES = 3609
MAX_TOKENS = 2_000_000


class Latents(NamedTuple):
    video: Tensor  # [1, 24, T, H/16, W/16]
    audio: Tensor  # [1, 32, 2, A]


@dataclass(frozen=True)
class ClipShape:
    width: int
    height: int
    frames: int

    @property
    def latent_size(self) -> tuple[int, int, int]:
        frames = (self.frames - TAIL_FRAMES) // CHUNK_FRAMES * CHUNK_LATENTS + TAIL_LATENTS
        return frames, self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def grid(self) -> tuple[int, int, int]:
        """Of the video's rows."""
        return self.latent_size[0], self.height // SIDE_STEP, self.width // SIDE_STEP

    @property
    def audio_frames(self) -> int:
        return round(self.frames / FPS * SAMPLE_RATE / AUDIO_HOP)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def audio_tokens(self) -> int:
        return 2 * self.audio_frames

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {self.frames} frames ({self.frames / FPS:.2f} s)"

    @staticmethod
    def of(latents: Latents) -> ClipShape:
        """The clip that these latents describe."""
        video, audio = tuple(latents.video.shape), tuple(latents.audio.shape)
        if len(video) == 5 and len(audio) == 4 and video[0] == 1 and min(video) > 0:
            frames = video[2] // CHUNK_LATENTS * CHUNK_FRAMES + TAIL_FRAMES
            shape = ClipShape(video[4] * PIXELS_PER_LATENT, video[3] * PIXELS_PER_LATENT, frames)
            on_grid = shape.latent_size == video[2:] and video[3] % PATCH == video[4] % PATCH == 0
            if on_grid and (audio[0], *audio[2:]) == (1, 2, shape.audio_frames):
                return _within_limits(shape)
        raise H3Error(
            f"Latents shaped {list(video)} and {list(audio)} are not one H3 clip. Video must be [1, C, 5k+2, h, w] "
            f"with even h and w (sides that are multiples of {SIDE_STEP} pixels), and audio [1, C, 2, A] of the same "
            "duration. Take them from Text Encode or from the sampler."
        )


def resolve_shape(
    *,
    width: int | None = None,
    height: int | None = None,
    frames: int | None = None,
    aspect_ratio: str | float | None = None,
    short_edge: int | None = None,
    seconds: float | None = None,
    keyframe_size: tuple[int, int] | None = None,
) -> ClipShape:
    """Turn a request into a shape on the model's grid. `keyframe_size` is what `aspect_ratio="auto"` follows."""
    if width is None and height is None:
        size = canvas(_ratio(aspect_ratio, keyframe_size), short_edge)
    elif width is None or height is None:
        raise H3Error("Only one of width and height is set. Set both, or neither and use aspect_ratio and short_edge.")
    elif aspect_ratio not in (None, "auto") or short_edge is not None:
        raise H3Error(
            "The size is given twice. Use width and height, or aspect_ratio and short_edge, and unset the rest."
        )
    else:
        size = _snapped(
            whole_number("width", width, SIDE_STEP, MAX_SIDE), whole_number("height", height, SIDE_STEP, MAX_SIDE)
        )
    return _within_limits(ClipShape(*size, _length(frames, seconds)))


def _within_limits(shape: ClipShape) -> ClipShape:
    if max(shape.width, shape.height) > MAX_SIDE or shape.frames > MAX_FRAMES or shape.video_tokens > MAX_TOKENS:
        raise H3Error(
            f"A clip of {shape} is too large: the limits are {MAX_SIDE} pixels a side, {MAX_FRAMES} frames and "
            f"{MAX_TOKENS:,} tokens, and it has {shape.video_tokens:,} tokens. Make it smaller or shorter."
        )
    return shape


def _ratio(aspect_ratio: str | float | None, keyframe_size: tuple[int, int] | None) -> float:
    if aspect_ratio is None or aspect_ratio == "auto":
        across, down = keyframe_size or (16, 9)
        ratio, source = across / down, f"The keyframe is {across}x{down}"
    else:
        source = f"aspect_ratio is {aspect_ratio!r}"
        first, _, second = str(aspect_ratio).partition(":")
        try:
            ratio = float(first) / float(second or 1)
        except (ValueError, ZeroDivisionError):
            raise H3Error(f"{source}. Write it like 16:9, or use auto.") from None
    if not 1 / WIDEST <= ratio <= WIDEST:
        raise H3Error(f"{source}, but H3 makes clips from 1:4 to 4:1. Choose an aspect_ratio in that range.")
    return ratio


def canvas(ratio: float, short_edge: int | None) -> tuple[int, int]:
    edge = SHORT_EDGE if short_edge is None else whole_number("short_edge", short_edge, SIDE_STEP, MAX_SIDE)
    width, height = (edge * ratio, float(edge)) if ratio >= 1 else (float(edge), edge / ratio)
    # The cap grows with a short edge above the official one, which it would otherwise undo.
    shrink = min(1.0, math.sqrt(max(edge, SHORT_EDGE) ** 2 * AREA_PER_SQUARE / (width * height)))
    return nearest_side(width * shrink), nearest_side(height * shrink)


def nearest_side(pixels: float) -> int:
    return max(1, round(pixels / SIDE_STEP)) * SIDE_STEP


def _snapped(width: int, height: int) -> tuple[int, int]:
    size = nearest_side(width), nearest_side(height)
    if size != (width, height):
        log.warning("H3's sides are multiples of %d: %dx%d becomes %dx%d.", SIDE_STEP, width, height, *size)
    if max(size) > WIDEST * min(size):
        log.warning("%dx%d is outside the 1:4 to 4:1 shapes that H3 was trained on.", *size)
    return size


def _length(frames: int | None, seconds: float | None) -> int:
    if frames is not None and seconds is not None:
        raise H3Error("The length is given twice. Use frames or seconds, and unset the other.")
    if frames is not None:
        asked = whole_number("frames", frames, 1, MAX_FRAMES)
    else:
        duration = SECONDS if seconds is None else positive_number("seconds", seconds)
        if duration > MAX_FRAMES / FPS:
            raise H3Error(f"seconds is {seconds!r}. The limit is {MAX_FRAMES // FPS}; make the clip shorter.")
        asked = round(duration * FPS)
    length = asked + (TAIL_FRAMES - asked) % CHUNK_FRAMES
    if frames is not None and length != asked:
        log.warning("H3's lengths are 17k+5 frames: %d becomes %d.", asked, length)
    return length
