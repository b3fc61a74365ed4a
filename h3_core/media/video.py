"""Reading the start of a video, from a file or a list of pictures, as upright frames at 24 a second."""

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

Sizer = Callable[[tuple[int, int]], tuple[int, int]]  # maps the source's (width, height) to the size to resize it to
Poll = Callable[[], None]  # is called often, and raises to cancel: a large video takes a minute to read and resize


class SourceFrame(NamedTuple):
    """A frame of the source, at the source's frame rate."""

    load: Callable[[], Image.Image]  # deferred, since many frames are dropped
    end: float  # when it stops being shown, in 24ths of a second from the start


class Video(NamedTuple):
    frames: Tensor  # uint8 [T, H, W, 3]
    truncated: bool  # the source was longer than `max_frames`


def from_frames(frames: Sequence[Picture], fps: float, max_frames: int, size: Sizer, poll: Poll) -> Video:
    """Convert pictures that play at `fps`."""
    source = (SourceFrame(partial(rgb, frame), (index + 1) * (FPS / fps)) for index, frame in enumerate(frames))
    return _resample(source, max_frames, size, poll)


def from_file(path: str | os.PathLike[str], fps: float | None, max_frames: int, size: Sizer, poll: Poll) -> Video:
    """Read a video file by its frames' timestamps, so that a variable frame rate works. `fps` overrides them."""
    with opened(path) as container:
        stream = _video_stream(path, container)
        stream.codec_context.thread_type = "AUTO"
        return _resample(_decode(container, stream, fps), max_frames, size, poll)


def first_frame(path: str | os.PathLike[str]) -> tuple[tuple[int, int], float]:
    """Return the upright (width, height) of a file's first frame, and that frame's timestamp in seconds."""
    with opened(path) as container:
        frame = next(container.decode(_video_stream(path, container)), None)
        if frame is None:
            raise H3Error(f"{path} has no frames. Give a whole video file.")
        return _upright(frame).size, frame.time or 0.0


def _video_stream(path: str | os.PathLike[str], container: Any) -> Any:
    if (stream := container.streams.best("video")) is None:
        raise H3Error(f"{path} has no picture. Give it as an audio reference instead.")
    return stream


def _decode(container: Any, stream: Any, fps: float | None) -> Iterator[SourceFrame]:
    """Yield a stream's frames. A frame ends when the next begins, so each is yielded only once the next is decoded."""
    usual_duration = 1 / float(fps or stream.average_rate or stream.guessed_rate or FPS)
    frames = container.decode(stream)
    current = next(frames, None)
    if current is None:
        return
    first_timestamp = current.time or 0.0
    elapsed = 0.0
    for following in frames:
        if fps or following.time is None:
            elapsed += usual_duration
        else:
            elapsed = following.time - first_timestamp
        yield SourceFrame(partial(_upright, current), round(elapsed * FPS, 6))
        current = following
    last_duration = usual_duration if fps or not current.duration else float(current.duration * stream.time_base)
    yield SourceFrame(partial(_upright, current), round((elapsed + last_duration) * FPS, 6))


def _upright(frame: Any) -> Image.Image:
    # PyAV 16 uses a frame's colour range only if it is passed in. It uses the frame's colour matrix only if another
    # one is asked for, and which one does not matter for RGB.
    image = frame.to_image(src_color_range=frame.color_range, dst_colorspace="ITU601")
    return image.rotate(90 * round(frame.rotation / 90), expand=True)  # PyAV and PIL both measure anticlockwise


def _resample(source: Iterable[SourceFrame], max_frames: int, size: Sizer, poll: Poll) -> Video:
    """Repeat or drop frames to reach 24 a second, as FFmpeg's fps filter does, and resize them. Nothing is blended."""
    frames: list[Tensor] = []
    target_size = None
    for frame in source:
        poll()
        repeats = math.floor(frame.end + 0.5) - len(frames)  # up to the output frame that is nearest to its end
        if repeats > 0:
            image = frame.load()
            target_size = target_size or size(image.size)
            frames += [resized(image, target_size)] * min(repeats, max_frames + 1)
            if len(frames) > max_frames:
                break
    pixels = torch.stack(frames[:max_frames]) if frames else torch.empty(0, 0, 0, 3)
    return Video(pixels, truncated=len(frames) > max_frames)
