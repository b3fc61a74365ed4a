"""The frames of a video at its own rate, whether it is a video file, an animated WebP or a list of pictures."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence
from torch import Tensor

from ..errors import H3Error, as_path
from ..geometry import FPS
from .containers import opened
from .display import Display, colour_tags
from .images import PILLOW_ERRORS, Picture, rgb

File = str | os.PathLike[str]
Footage = File | Sequence[Picture] | Tensor | np.ndarray

# Browsers show a frame of an animation for 100 ms if it asks for 10 ms or less.
SHORTEST_FRAME_MS, DEFAULT_FRAME_MS = 10, 100


class SourceFrame(NamedTuple):
    """A frame of the source, at the source's frame rate."""

    load: Callable[[], Image.Image]  # deferred, since many frames are dropped
    end: float  # when it stops being shown, in seconds from the start


class Source(NamedTuple):
    """An open video."""

    size: tuple[int, int]  # (width, height), as it is shown
    fps: float  # the mean rate, if it varies
    frames: Iterator[SourceFrame]
    hdr: str | None = None  # the name of the curve that it is tone-mapped from


def is_file(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def is_webp(path: File) -> bool:
    """Return whether a file is a WebP. FFmpeg cannot decode an animated one, and Pillow can."""
    try:
        with Image.open(as_path("A video's path", path), formats=["WEBP"]):
            return True
    except PILLOW_ERRORS:
        return False  # FFmpeg gets its turn, and says why if it cannot read the file either


@contextmanager
def opened_footage(footage: Footage, fps: float | None, needed_from: float = 0.0) -> Iterator[Source]:
    """Open a video. `fps` overrides a file's timestamps. Frames before `needed_from` seconds may be left out."""
    if not isinstance(footage, (str, os.PathLike)):
        yield _from_pictures(footage, fps or FPS)
    elif is_webp(footage):
        try:
            with Image.open(as_path("A video's path", footage)) as animation:
                yield _from_animation(animation, fps)
        except (*PILLOW_ERRORS, EOFError) as error:
            raise H3Error(f"Cannot read {footage}: {error}. Give a whole video file.") from None
    else:
        with opened(footage) as container:
            yield _from_container(footage, container, fps, needed_from)


def start_time(path: File) -> float:
    """Return the timestamp of a video file's first frame, in seconds."""
    with opened(path) as container:
        _, _, first, _ = _start_decoding(path, container)
        return first.time or 0.0


def _from_pictures(pictures: Sequence[Picture] | Tensor | np.ndarray, fps: float) -> Source:
    frames = (SourceFrame(partial(rgb, pictures[index]), (index + 1) / fps) for index in range(len(pictures)))
    return Source(rgb(pictures[0]).size if len(pictures) else (0, 0), fps, frames)


def _from_animation(animation: Image.Image, fps: float | None) -> Source:
    def seconds_shown(frame: Image.Image) -> float:
        frame.load()  # which is when Pillow reads its duration
        milliseconds = frame.info.get("duration", 0)
        return 1 / fps if fps else (milliseconds if milliseconds > SHORTEST_FRAME_MS else DEFAULT_FRAME_MS) / 1000

    def frames() -> Iterator[SourceFrame]:
        elapsed = 0.0
        for frame in ImageSequence.Iterator(animation):
            elapsed += seconds_shown(frame)
            yield SourceFrame(partial(rgb, frame.copy()), elapsed)

    return Source(rgb(animation).size, 1 / seconds_shown(animation), frames())


def _start_decoding(path: File, container: Any) -> tuple[Any, Display, Any, Iterator[Any]]:
    """Return a file's video stream, how it is shown, its first frame and its other frames."""
    stream = container.streams.best("video")
    if stream is None:
        raise H3Error(f"{path} has no picture. Give it as an audio reference instead.")
    if stream.codec_context is None:
        raise H3Error(f"FFmpeg has no decoder for the picture of {path}. Convert it to H.264.")
    stream.codec_context.thread_type = "AUTO"
    container_tags = colour_tags(stream)
    frames = container.decode(stream)
    first = next(frames, None)
    if first is None:
        raise H3Error(f"{path} has no frames. Give a whole video file.")
    return stream, Display(stream, container_tags), first, frames


def _from_container(path: File, container: Any, fps: float | None, needed_from: float) -> Source:
    stream, display, first, others = _start_decoding(path, container)
    frames: Iterator[Any] = chain([first], others)
    # Only MP4 and Matroska have an index of their keyframes. In other containers a seek may land anywhere.
    is_indexed = container.format.name.startswith(("mov", "matroska"))
    if needed_from and is_indexed and not fps and first.time is not None:
        frames = _frames_from(container, stream, first.time, first.time + needed_from)
    rate = float(fps or stream.average_rate or stream.guessed_rate or FPS)
    timed = _with_end_times(frames, first.time or 0.0, rate, use_timestamps=not fps)
    return Source(
        size=display.size(first),
        fps=rate,
        frames=(SourceFrame(partial(display.picture, frame), end) for frame, end in timed),
        hdr=display.hdr.name if display.hdr else None,
    )


def _frames_from(container: Any, stream: Any, start: float, wanted: float) -> Iterator[Any]:
    """Decode from a keyframe at or before the timestamp `wanted`. `start` is that of the stream's first frame."""
    for timestamp in (wanted, start):
        container.seek(round(timestamp / stream.time_base), stream=stream)
        frames = container.decode(stream)
        landed = next(frames, None)
        # MP4 is indexed in decoding order, so the keyframe that was found may be shown a little too late.
        if landed is not None and landed.time <= wanted:
            return chain([landed], frames)
    return iter(())


def _with_end_times(
    frames: Iterator[Any], start: float, rate: float, use_timestamps: bool
) -> Iterator[tuple[Any, float]]:
    """Pair each frame with the seconds from `start` at which it ends, which is when the next one begins."""
    current = next(frames, None)
    if current is None:
        return
    elapsed = current.time - start if use_timestamps and current.time is not None else 0.0
    for following in frames:
        elapsed = following.time - start if use_timestamps and following.time is not None else elapsed + 1 / rate
        yield current, elapsed
        current = following
    knows_duration = use_timestamps and current.duration and current.time_base
    yield current, elapsed + (float(current.duration * current.time_base) if knows_duration else 1 / rate)
