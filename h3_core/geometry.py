"""The size and length of a clip, and the latent grid they imply."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import H3Error, positive_number, whole_number
from .latents import Latents

log = logging.getLogger("h3_pool")

FPS = 24
SAMPLE_RATE = 32_000
AUDIO_HOP = 800  # samples per audio latent
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 16
PATCH = 2  # one video token covers PATCH x PATCH latents
SIDE_STEP = PIXELS_PER_LATENT * PATCH  # H3 was trained on widths and heights that are multiples of this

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


def frames_in(latent_frames: int) -> int:
    """Return how many video frames that many latent frames stand for: one for a chunk's first, and else four."""
    chunks = math.ceil(latent_frames / CHUNK_LATENTS)
    return latent_frames * FRAMES_PER_LATENT - chunks * (FRAMES_PER_LATENT - 1)


def token_grid(size: Sequence[int]) -> tuple[int, int, int]:
    """Return the grid of tokens over video latents of `size`, (T, h, w). An odd side is padded."""
    frames, height, width = size
    return frames, math.ceil(height / PATCH), math.ceil(width / PATCH)


def _audio_frames_for(frames: int) -> int:
    return round(frames / FPS * SAMPLE_RATE / AUDIO_HOP)


@dataclass(frozen=True)
class ClipShape:
    """A clip's size in pixels and frames, from which its numbers of latents and tokens follow.

    Its sides are multiples of 16. One that is no multiple of 32 has an odd number of latents, which the DiT pads.
    """

    width: int
    height: int
    frames: int  # 17k+5 for a clip that we lay out, and 1 for a still
    unusual_audio_frames: int | None = None  # set only if the audio is longer or shorter than the video

    @property
    def latent_size(self) -> tuple[int, int, int]:
        """The video latents' (frames, height, width)."""
        chunks, rest = divmod(self.frames - 1, CHUNK_FRAMES)
        frames = chunks * CHUNK_LATENTS + 1 + math.ceil(rest / FRAMES_PER_LATENT)
        return frames, self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def grid(self) -> tuple[int, int, int]:
        """The video tokens' (frames, height, width)."""
        return token_grid(self.latent_size)

    @property
    def audio_frames(self) -> int:
        """The number of audio latents in each stereo channel."""
        return self.unusual_audio_frames or _audio_frames_for(self.frames)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def audio_tokens(self) -> int:
        return 2 * self.audio_frames  # the two stereo channels have tokens of their own

    @property
    def notices(self) -> tuple[str, ...]:
        """The warnings about making a clip of this shape."""
        if max(self.width, self.height) > MAX_ASPECT_RATIO * min(self.width, self.height):
            return (f"{self.width}x{self.height} is outside the 1:4 to 4:1 shapes that H3 was trained on.",)
        return ()

    def __str__(self) -> str:
        if self.frames == 1:
            return f"{self.width}x{self.height}, 1 frame"
        return f"{self.width}x{self.height}, {self.frames} frames ({self.frames / FPS:.2f} s)"

    @staticmethod
    def of(latents: Latents) -> ClipShape:
        """Return the shape of the clip that these latents decode to, or raise if they are not one H3 clip's."""
        video = tuple(latents.video.shape)
        audio = tuple(latents.audio.shape)
        if broken_rule := _broken_rule(video, audio):
            raise H3Error(
                f"Latents shaped {list(video)} and {list(audio)} are not one H3 clip: {broken_rule}. Take them from "
                "Text Encode or from the sampler."
            )
        latent_frames, height, width = video[2:]
        frames = frames_in(latent_frames)
        unusual = None if audio[3] == _audio_frames_for(frames) else audio[3]
        return _within_limits(ClipShape(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, frames, unusual))


def _broken_rule(video: tuple[int, ...], audio: tuple[int, ...]) -> str | None:
    """Say what keeps latents of these shapes from being one clip, if anything does."""
    if len(video) != 5:
        return f"the video has {len(video)} axes, and needs 5, [1, C, T, h, w]"
    if len(audio) != 4:
        return f"the audio has {len(audio)} axes, and needs 4, [1, C, 2, A]"
    for name, shape in (("video", video), ("audio", audio)):
        if shape[0] != 1:
            return f"the {name} is a batch of {shape[0]}, and needs to be a batch of 1"
        if 0 in shape:
            return f"axis {shape.index(0)} of the {name} is empty, and needs at least 1 value"
    if audio[2] != 2:
        return f"the audio has {audio[2]} stereo channels, and needs 2"
    return None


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
    size = _size(width, height, aspect_ratio, short_edge, keyframe_size, SIDE_STEP)
    return _within_limits(ClipShape(*size, _frame_count(frames, seconds)))


def still_shape(
    *,
    width: int | None = None,
    height: int | None = None,
    aspect_ratio: str | float | None = None,
    short_edge: int | None = None,
    keyframe_size: tuple[int, int] | None = None,
) -> ClipShape:
    """Do the same for a still. A given width or height is rounded to a multiple of 16, as ComfyUI rounds it."""
    size = _size(width, height, aspect_ratio, short_edge, keyframe_size, PIXELS_PER_LATENT)
    return _within_limits(ClipShape(*size, frames=1))


def _size(
    width: int | None,
    height: int | None,
    aspect_ratio: str | float | None,
    short_edge: int | None,
    keyframe_size: tuple[int, int] | None,
    step: int,
) -> tuple[int, int]:
    """Return (width, height). Given sides are rounded to multiples of `step`."""
    if width is None and height is None:
        return canvas(_parse_aspect_ratio(aspect_ratio, keyframe_size), short_edge)
    if width is None or height is None:
        raise H3Error("Only one of width and height is set. Set both, or neither and use aspect_ratio and short_edge.")
    if aspect_ratio not in (None, "auto") or short_edge is not None:
        raise H3Error(
            "The size is given twice. Use width and height, or aspect_ratio and short_edge, and leave the other two at "
            "their defaults (0 or auto on the node)."
        )
    width = whole_number("width", width, SIDE_STEP, MAX_SIDE)
    height = whole_number("height", height, SIDE_STEP, MAX_SIDE)
    size = nearest_side(width, step), nearest_side(height, step)
    if size != (width, height):
        log.warning("H3's sides are multiples of %d: %dx%d becomes %dx%d.", step, width, height, *size)
    return size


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


def nearest_side(pixels: float, step: int = SIDE_STEP) -> int:
    """Round a width or height to the nearest one that H3 can generate."""
    return max(1, round(pixels / step)) * step


def _frame_count(frames: int | None, seconds: float | None) -> int:
    """Return the length in frames, rounded up to the 17k+5 that the video VAE needs."""
    if frames is not None and seconds is not None:
        raise H3Error(
            "The length is given twice. Use frames or seconds, and leave the other at its default (0 on the node)."
        )
    if frames is not None:
        asked = whole_number("frames", frames, 1, MAX_FRAMES)
    else:
        duration = DEFAULT_SECONDS if seconds is None else positive_number("seconds", seconds)
        if duration > MAX_FRAMES / FPS:
            raise H3Error(f"seconds is {seconds!r}. The limit is {MAX_FRAMES // FPS}; make the clip shorter.")
        asked = round(duration * FPS)
    length = asked + (TAIL_FRAMES - asked) % CHUNK_FRAMES
    if frames is not None and length != asked:
        log.warning("H3's lengths are 5, 22, 39 and so on (17k+5 frames): %d becomes %d.", asked, length)
    return length
