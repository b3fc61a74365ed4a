"""References: pictures, videos and sounds that the prompt can point to, prepared as the official pipeline does it."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import H3Error, positive_number, whole_number
from ..geometry import (
    AUDIO_HOP,
    FPS,
    MAX_ASPECT_RATIO,
    MAX_SIDE,
    SIDE_STEP,
    TAIL_FRAMES,
    ClipShape,
    canvas,
    nearest_side,
)
from ..media import audio as audio_io
from ..media import video
from ..media.images import Picture, resized, rgb
from ..model.text_encoder.tokenizer import labels

log = logging.getLogger("h3_pool")

IMAGE, VIDEO, AUDIO = "image", "video", "audio"
MAX_OF_KIND = {IMAGE: 9, VIDEO: 3, AUDIO: 3}
MAX_REFERENCES = 12
OFFICIAL_SHORT_EDGE = 2048  # what the official pipeline resizes reference images to
MAX_VIDEO_PIXELS = 2**31  # in all the frames of one video, after resizing

File = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Reference:
    """A picture, video or sound that the prompt can point to. Make one with `image`, `video` or `audio`.

    Without a `short_edge`, a picture or video larger than the clip's canvas is shrunk to that area.
    """

    kind: str
    source: Any
    short_edge: int | None = None
    rate: Any = None  # frames or samples a second
    soundtrack: Reference | bool = True  # of a video: True for the audio in its file, False for none

    @staticmethod
    def image(image: Picture, short_edge: int | None = None) -> Reference:
        """Make a reference from a PIL image, a path, or a tensor [H, W, C] in 0..1."""
        return Reference(IMAGE, image, _checked_short_edge(short_edge))

    @staticmethod
    def audio(waveform_or_path: audio_io.Waveform | File, sample_rate: int | None = None) -> Reference:
        """Make a reference from an audio file or a waveform.

        A waveform is [channels, samples] in -1..1, at 32 kHz unless `sample_rate` says otherwise.
        """
        if not isinstance(waveform_or_path, (Tensor, np.ndarray, str, os.PathLike)):
            raise H3Error(f"A reference's sound is given as {waveform_or_path!r:.60}. Give a waveform or a path.")
        if _is_file(waveform_or_path) and sample_rate is not None:
            raise H3Error(f"{waveform_or_path} has a sample rate of its own. Leave sample_rate unset.")
        return Reference(AUDIO, waveform_or_path, rate=sample_rate)

    @staticmethod
    def video(
        frames_or_path: Sequence[Picture] | Tensor | np.ndarray | File,
        fps: float | None = None,
        audio: Any = None,
        short_edge: int | None = None,
    ) -> Reference:
        """Make a reference from a video file or from frames.

        Frames are [T, H, W, C] in 0..1 or a list of pictures, at 24 a second unless `fps` says otherwise.
        `audio` is a waveform, a path, `(waveform, sample_rate)` or a `Reference.audio`. False drops the file's audio.
        """
        if isinstance(frames_or_path, (Tensor, np.ndarray)):
            valid = frames_or_path.ndim == 4
        else:
            valid = isinstance(frames_or_path, (Sequence, os.PathLike))
        if not valid:
            raise H3Error("A reference video must be a path, a list of pictures, or frames shaped [T, H, W, C].")
        soundtrack = _as_soundtrack(audio)
        short_edge = _checked_short_edge(short_edge)
        rate = None if fps is None else positive_number("fps", fps)
        return Reference(VIDEO, frames_or_path, short_edge, rate, soundtrack)


def _is_file(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def _as_soundtrack(audio: Any) -> Reference | bool:
    if audio is None:
        return True
    if isinstance(audio, bool) or (isinstance(audio, Reference) and audio.kind == AUDIO):
        return audio
    if isinstance(audio, tuple) and len(audio) == 2:
        return Reference.audio(*audio)
    return Reference.audio(audio)


def _checked_short_edge(short_edge: int | None) -> int | None:
    if short_edge is None:
        return None
    return whole_number("A reference's short_edge", short_edge, SIDE_STEP, MAX_SIDE // 2)


@dataclass(frozen=True)
class PreparedReference:
    """A reference that has been read and resized, ready for the text encoder and the VAEs."""

    pixels: Tensor | None = None  # uint8: [H, W, 3], or [T, H, W, 3] at 24 frames a second
    sound: Tensor | None = None  # [2, N] at 32 kHz

    @property
    def kinds(self) -> list[str]:
        """The kind of each label that it gets. A video's audio has a label of its own, before the video's."""
        kinds = []
        if self.sound is not None:
            kinds.append("Audio")
        if self.pixels is not None:
            kinds.append("Picture" if self.pixels.ndim == 3 else "Video")
        return kinds


def labels_of(references: Sequence[PreparedReference]) -> list[str]:
    """Return the labels by which the prompt points to the references, such as `<Picture 1>`."""
    return labels([kind for reference in references for kind in reference.kinds])


def check_counts(references: Sequence[Reference]) -> None:
    """Raise an H3Error if there are more references than H3 takes."""
    counts = Counter(reference.kind for reference in references)
    for kind, limit in MAX_OF_KIND.items():
        if counts[kind] > limit:
            raise H3Error(f"There are {counts[kind]} {kind} references, and H3 takes {limit}. Remove some.")
    if len(references) > MAX_REFERENCES:
        raise H3Error(f"There are {len(references)} references, and H3 takes {MAX_REFERENCES} in all. Remove some.")


def fit_references(
    references: Sequence[Reference], shape: ClipShape, poll: video.Poll
) -> tuple[PreparedReference, ...]:
    """Read and resize the references. One that is longer than the clip loses its end."""
    check_counts(references)
    if {reference.kind for reference in references} == {AUDIO}:
        raise H3Error("H3 was not trained on sound as the only reference. Add an image or a video reference.")
    return tuple(_fit(reference, shape, f"Reference {number}", poll) for number, reference in enumerate(references, 1))


def _fit(reference: Reference, shape: ClipShape, name: str, poll: video.Poll) -> PreparedReference:
    poll()
    if reference.kind == AUDIO:
        return PreparedReference(sound=_load_audio(reference, shape, name))
    if reference.kind == IMAGE:
        image = rgb(reference.source)
        return PreparedReference(resized(image, _target_size(reference, shape, name, image.size)))
    return PreparedReference(_load_frames(reference, shape, name, poll), _load_soundtrack(reference, shape, name))


def _load_frames(reference: Reference, shape: ClipShape, name: str, poll: video.Poll) -> Tensor:
    size = partial(_target_size, reference, shape, name)
    if _is_file(reference.source):
        frames, truncated = video.from_file(reference.source, reference.rate, shape.frames, size, poll)
    else:
        frames, truncated = video.from_frames(reference.source, reference.rate or FPS, shape.frames, size, poll)
    if len(frames) < TAIL_FRAMES:
        raise H3Error(
            f"{name} lasts {len(frames)} frame(s) at {FPS} a second, and a video needs {TAIL_FRAMES}. Give a longer "
            "one, or give a frame of it as an image."
        )
    if truncated:
        log.warning("%s is longer than the clip, so only its first %.2f s are used.", name, shape.frames / FPS)
    return frames


def _load_soundtrack(reference: Reference, shape: ClipShape, name: str) -> Tensor | None:
    if isinstance(reference.soundtrack, Reference):
        return _load_audio(reference.soundtrack, shape, f"The sound of {name.lower()}")
    if reference.soundtrack and _is_file(reference.source):
        _, video_start = video.first_frame(reference.source)
        return audio_io.from_file(reference.source, shape.frames / FPS, video_start)
    return None


def _load_audio(reference: Reference, shape: ClipShape, name: str) -> Tensor:
    def read(seconds: float) -> Tensor | None:
        if _is_file(reference.source):
            return audio_io.from_file(reference.source, seconds)
        return audio_io.from_waveform(reference.source, reference.rate, seconds)

    seconds = shape.frames / FPS
    audio = read(seconds)
    longer = read(seconds + 0.1)  # only to learn whether the source goes on
    if audio is None or longer is None or audio.shape[1] < AUDIO_HOP:
        raise H3Error(f"{name} has no sound, or less than 25 ms of it. Give another.")
    if longer.shape[1] > audio.shape[1] + AUDIO_HOP:
        log.warning("%s is longer than the clip, so only its first %.2f s are used.", name, seconds)
    return audio


def _target_size(reference: Reference, shape: ClipShape, name: str, size: tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) to resize a reference of `size` to."""
    width, height = size
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise H3Error(f"{name} is {width}x{height}, but H3 takes shapes from 1:4 to 4:1. Crop or pad it.")
    if reference.short_edge is None:
        scale = min(1.0, math.sqrt(shape.width * shape.height / (width * height)))
    elif reference.kind == IMAGE:
        scale = reference.short_edge / min(size)
    else:
        video_size = canvas(width / height, reference.short_edge)
        if math.prod(video_size) * shape.frames > MAX_VIDEO_PIXELS:
            raise H3Error(f"{name} would be too large at a short_edge of {reference.short_edge}. Lower it.")
        return video_size
    return nearest_side(width * scale), nearest_side(height * scale)
