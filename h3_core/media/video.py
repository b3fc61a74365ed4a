"""Reading part of a video as a player shows it, at 24 frames a second and at a given size."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import H3Error
from ..geometry import FPS
from .footage import Footage, SourceFrame, opened_footage
from .images import cropped, resized

Poll = Callable[[], None]  # is called often, and raises to cancel: a large video takes a minute to read and resize

ANY_LENGTH = 10**8  # frames, which is over a month


class VideoInfo(NamedTuple):
    size: tuple[int, int]  # (width, height), as it is shown
    frames: int  # its length at 24 frames a second
    fps: float  # its own rate


class Video(NamedTuple):
    frames: Tensor  # uint8 [T, H, W, 3]
    first: int  # where they begin in the source, in frames at 24 a second
    truncated: bool  # the source goes on after them
    notices: tuple[str, ...] = ()


def probe(footage: Footage, fps: float | None = None, limit: int = ANY_LENGTH, poll: Poll = lambda: None) -> VideoInfo:
    """Find a video's size and its exact length, counting no further than `limit` frames. `fps` overrides its rate."""
    length = 0
    with opened_footage(footage, fps, needed_from=limit / FPS) as source:
        for frame in source.frames:
            poll()
            length = max(length, _frames_until_end_of(frame))
            if length >= limit:
                break
    return VideoInfo(source.size, min(length, limit), source.fps)


def read(
    footage: Footage,
    size: tuple[int, int],
    max_frames: int,
    *,
    first: int = 0,
    fps: float | None = None,
    crop: bool = False,
    poll: Poll = lambda: None,
) -> Video:
    """Read up to `max_frames` frames at `size`, (width, height). A negative `first` counts from the end.

    Frames are repeated or dropped to reach 24 a second, as FFmpeg's fps filter does it, and nothing is blended. Each is
    stretched to `size`, or with `crop` scaled to cover it. That happens as it is decoded, so only the result is kept.
    """
    length = probe(footage, fps, ANY_LENGTH if first < 0 else first + max_frames + 1, poll).frames
    first = max(0, length + first) if first < 0 else first
    pixels = _empty_frames(max(0, min(max_frames, length - first)), size)
    fit = cropped if crop else resized
    filled = 0
    with opened_footage(footage, fps, needed_from=first / FPS) as source:
        for frame in source.frames:
            poll()
            stop = min(_frames_until_end_of(frame) - first, len(pixels))
            if stop > filled:
                pixels[filled:stop] = fit(frame.load(), size)
                filled = stop
            if filled == len(pixels):
                break
    notices: tuple[str, ...] = ()
    if source.hdr:
        name = os.path.basename(str(footage))
        notices = (f"{name} is HDR ({source.hdr}), and H3 works in SDR, so its highlights are compressed.",)
    return Video(pixels[:filled], first, length > first + filled, notices)


def _frames_until_end_of(frame: SourceFrame) -> int:
    """Count the frames at 24 a second up to the one that is nearest to the end of a source frame."""
    return math.floor(round(frame.end * FPS, 6) + 0.5)


def _empty_frames(count: int, size: tuple[int, int]) -> Tensor:
    width, height = size
    try:
        return torch.empty(count, height, width, 3, dtype=torch.uint8)
    except RuntimeError:  # which is how torch reports that an allocation failed
        gibibytes = count * height * width * 3 / 2**30
        raise H3Error(
            f"{count} frames of {width}x{height} take {gibibytes:.1f} GiB, and that much memory is not free. Use a "
            "shorter video or a smaller size."
        ) from None
