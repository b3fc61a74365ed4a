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
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 16
PATCH = 2  # one video token covers PATCH x PATCH latents
SIDE_STEP = PIXELS_PER_LATENT * PATCH  # a clip's width and height are multiples of this many pixels

# The video VAE turns every 17 frames into 5 latent frames, and the last 5 frames into 2.
CHUNK_FRAMES, CHUNK_LATENTS = 17, 5
TAIL_FRAMES, TAIL_LATENTS = 5, 2

SHORT_EDGE = 768  # the official size, and the default
DEFAULT_SECONDS = 5.0
MAX_ASPECT_RATIO = 4.0  # H3 was trained on 1:4 to 4:1
MAX_AREA_FACTOR = 1344 / 768  # the official pipeline caps a frame's area at this many times the short edge squared

MAX_SIDE = 8192
MAX_FRAMES = 3609
MAX_TOKENS = 2_000_000


class Latents(NamedTuple):
    """A clip in the two VAEs' latent spaces. T counts latent video frames, and A latent audio frames."""

    video: Tensor  # [1, 24, T, H/16, W/16]
    audio: Tensor  # [1, 32, 2, A]


@dataclass(frozen=True)
class ClipShape:
    """A clip's size in pixels and frames, from which its numbers of latents and tokens follow."""

    width: int
    height: int
    frames: int

    @property
    def latent_size(self) -> tuple[int, int, int]:
        """The video latents' (frames, height, width)."""
        frames = (self.frames - TAIL_FRAMES) // CHUNK_FRAMES * CHUNK_LATENTS + TAIL_LATENTS
        return frames, self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def grid(self) -> tuple[int, int, int]:
        """The video tokens' (frames, height, width)."""
        return self.latent_size[0], self.height // SIDE_STEP, self.width // SIDE_STEP

    @property
    def audio_frames(self) -> int:
        """The number of audio latents in each stereo channel."""
        return round(self.frames / FPS * SAMPLE_RATE / AUDIO_HOP)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def audio_tokens(self) -> int:
        return 2 * self.audio_frames  # the two stereo channels have tokens of their own

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {self.frames} frames ({self.frames / FPS:.2f} s)"

    @staticmethod
    def of(latents: Latents) -> ClipShape:
        """Return the shape of the clip that these latents decode to, or raise if they are not one H3 clip's."""
        video = tuple(latents.video.shape)
        audio = tuple(latents.audio.shape)
        if len(video) == 5 and len(audio) == 4 and video[0] == 1 and min(video) > 0:
            latent_frames, height, width = video[2:]
            frames = latent_frames // CHUNK_LATENTS * CHUNK_FRAMES + TAIL_FRAMES
            shape = ClipShape(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, frames)
            video_fits = shape.latent_size == video[2:] and height % PATCH == 0 and width % PATCH == 0
            audio_fits = audio[0] == 1 and audio[2:] == (2, shape.audio_frames)
            if video_fits and audio_fits:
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
    """Check the size and length that the user asked for, and round them to a shape that H3 can generate.

    `aspect_ratio="auto"` follows `keyframe_size`, which is (width, height).
    """
    if width is None and height is None:
        size = canvas(_parse_aspect_ratio(aspect_ratio, keyframe_size), short_edge)
    elif width is None or height is None:
        raise H3Error("Only one of width and height is set. Set both, or neither and use aspect_ratio and short_edge.")
    elif aspect_ratio not in (None, "auto") or short_edge is not None:
        raise H3Error(
            "The size is given twice. Use width and height, or aspect_ratio and short_edge, and unset the rest."
        )
    else:
        width = whole_number("width", width, SIDE_STEP, MAX_SIDE)
        height = whole_number("height", height, SIDE_STEP, MAX_SIDE)
        size = _round_size(width, height)
    return _within_limits(ClipShape(*size, _frame_count(frames, seconds)))


def _within_limits(shape: ClipShape) -> ClipShape:
    if max(shape.width, shape.height) > MAX_SIDE or shape.frames > MAX_FRAMES or shape.video_tokens > MAX_TOKENS:
        raise H3Error(
            f"A clip of {shape} is too large: the limits are {MAX_SIDE} pixels a side, {MAX_FRAMES} frames and "
            f"{MAX_TOKENS:,} tokens, and it has {shape.video_tokens:,} tokens. Make it smaller or shorter."
        )
    return shape


def _parse_aspect_ratio(aspect_ratio: str | float | None, keyframe_size: tuple[int, int] | None) -> float:
    """Return width divided by height."""
    if aspect_ratio is None or aspect_ratio == "auto":
        width, height = keyframe_size or (16, 9)
        ratio = width / height
        source = f"The keyframe is {width}x{height}"
    else:
        source = f"aspect_ratio is {aspect_ratio!r}"
        first, _, second = str(aspect_ratio).partition(":")
        try:
            ratio = float(first) / float(second or 1)
        except (ValueError, ZeroDivisionError):
            raise H3Error(f"{source}. Write it like 16:9, or use auto.") from None
    if not 1 / MAX_ASPECT_RATIO <= ratio <= MAX_ASPECT_RATIO:
        raise H3Error(f"{source}, but H3 makes clips from 1:4 to 4:1. Choose an aspect_ratio in that range.")
    return ratio


def canvas(ratio: float, short_edge: int | None) -> tuple[int, int]:
    """Return the (width, height) for an aspect ratio and a short edge, scaled down if it exceeds the area cap."""
    edge = SHORT_EDGE if short_edge is None else whole_number("short_edge", short_edge, SIDE_STEP, MAX_SIDE)
    width, height = (edge * ratio, float(edge)) if ratio >= 1 else (float(edge), edge / ratio)
    # A short edge above the official one raises the cap too. A fixed cap would just shrink the frame back.
    max_area = max(edge, SHORT_EDGE) ** 2 * MAX_AREA_FACTOR
    shrink = min(1.0, math.sqrt(max_area / (width * height)))
    return nearest_side(width * shrink), nearest_side(height * shrink)


def nearest_side(pixels: float) -> int:
    """Round a width or height to the nearest one that H3 can generate."""
    return max(1, round(pixels / SIDE_STEP)) * SIDE_STEP


def _round_size(width: int, height: int) -> tuple[int, int]:
    size = nearest_side(width), nearest_side(height)
    if size != (width, height):
        log.warning("H3's sides are multiples of %d: %dx%d becomes %dx%d.", SIDE_STEP, width, height, *size)
    if max(size) > MAX_ASPECT_RATIO * min(size):
        log.warning("%dx%d is outside the 1:4 to 4:1 shapes that H3 was trained on.", *size)
    return size


def _frame_count(frames: int | None, seconds: float | None) -> int:
    """Return the length in frames, rounded up to the 17k+5 that the video VAE needs."""
    if frames is not None and seconds is not None:
        raise H3Error("The length is given twice. Use frames or seconds, and unset the other.")
    if frames is not None:
        asked = whole_number("frames", frames, 1, MAX_FRAMES)
    else:
        duration = DEFAULT_SECONDS if seconds is None else positive_number("seconds", seconds)
        if duration > MAX_FRAMES / FPS:
            raise H3Error(f"seconds is {seconds!r}. The limit is {MAX_FRAMES // FPS}; make the clip shorter.")
        asked = round(duration * FPS)
    length = asked + (TAIL_FRAMES - asked) % CHUNK_FRAMES
    if frames is not None and length != asked:
        log.warning("H3's lengths are 17k+5 frames: %d becomes %d.", asked, length)
    return length
