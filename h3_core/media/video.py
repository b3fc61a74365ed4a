"""Any video at 24 frames a second, upright, from its very start."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..errors import H3Error
from ..geometry import FPS
from .containers import opened
from .images import Picture, resized, rgb

Sizer = Callable[[tuple[int, int]], tuple[int, int]]  # a frame's width and height -> those to use
Poll = Callable[[], None]  # raises to cancel: a large video takes a minute to read and resize


class Shown(NamedTuple):
    picture: Callable[[], Image.Image]  # many are never needed
    until: float  # in frames at 24 a second, from the start


class Video(NamedTuple):
    frames: Tensor  # uint8 [T, H, W, 3]
    cut: bool  # it went on


def from_frames(frames: Sequence[Picture], fps: float, most: int, size: Sizer, poll: Poll) -> Video:
    shown = (Shown(partial(rgb, frame), (index + 1) * (FPS / fps)) for index, frame in enumerate(frames))
    return _at_our_rate(shown, most, size, poll)


def from_file(path: str | os.PathLike[str], fps: float | None, most: int, size: Sizer, poll: Poll) -> Video:
    """By each frame's own time, so that a variable rate is right too, unless `fps` overrules those."""
    with opened(path) as container:
        stream = _stream(path, container)
        stream.codec_context.thread_type = "AUTO"
        usual = 1 / float(fps or stream.average_rate or stream.guessed_rate or FPS)

        def shown() -> Iterator[Shown]:
            previous, start, now = None, 0.0, 0.0
            for frame in container.decode(stream):
                if previous is None:
                    start = frame.time or 0.0
                else:
                    now = now + usual if fps or frame.time is None else frame.time - start
                    yield Shown(partial(_upright, previous), round(now * FPS, 6))
                previous = frame
            if previous is not None:
                lasts = usual if fps or not previous.duration else float(previous.duration * stream.time_base)
                yield Shown(partial(_upright, previous), round((now + lasts) * FPS, 6))

        return _at_our_rate(shown(), most, size, poll)


def first_frame(path: str | os.PathLike[str]) -> tuple[tuple[int, int], float]:
    """Its upright size, and its time in the file."""
    with opened(path) as container:
        if (frame := next(container.decode(_stream(path, container)), None)) is None:
            raise H3Error(f"{path} has no frames. Give a whole video file.")
        return _upright(frame).size, frame.time or 0.0


def _stream(path: str | os.PathLike[str], container: Any) -> Any:
    if (stream := container.streams.best("video")) is None:
        raise H3Error(f"{path} has no picture. Give it as an audio reference instead.")
    return stream


def _upright(frame: Any) -> Image.Image:
    # PyAV 16 heeds a frame's range only when told, and its matrix only when asked for another, which RGB ignores.
    image = frame.to_image(src_color_range=frame.color_range, dst_colorspace="ITU601")
    return image.rotate(90 * round(frame.rotation / 90), expand=True)  # both angles are anticlockwise


def _at_our_rate(shown: Iterable[Shown], most: int, size: Sizer, poll: Poll) -> Video:
    """Each frame lasts until the slot nearest its end, as under FFmpeg's fps filter. Nothing is blended."""
    frames, canvas = list[Tensor](), None
    for picture, until in shown:
        poll()
        if (repeats := math.floor(until + 0.5) - len(frames)) > 0:
            image = picture()
            canvas = canvas or size(image.size)
            frames += [resized(image, canvas)] * min(repeats, most + 1)
            if len(frames) > most:
                break
    return Video(torch.stack(frames[:most]) if frames else torch.empty(0, 0, 0, 3), len(frames) > most)
