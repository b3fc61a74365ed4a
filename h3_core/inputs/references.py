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
from ..geometry import AUDIO_HOP, FPS, MAX_SIDE, SIDE_STEP, TAIL_FRAMES, WIDEST, ClipShape, canvas, nearest_side
from ..media import audio as audio_io
from ..media import video
from ..media.images import Picture, resized, rgb
from ..model.text_encoder.tokenizer import labels

log = logging.getLogger("h3_pool")

IMAGE, VIDEO, AUDIO = "image", "video", "audio"
MOST, MOST_IN_ALL = {IMAGE: 9, VIDEO: 3, AUDIO: 3}, 12
OFFICIAL_SHORT_EDGE = 2048  # of images
MAX_PIXELS = 2**31  # of one video once it is sized

File = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Reference:
    """Make one with `image`, `video` or `audio`.

    Without a `short_edge`, a picture or video larger than the clip's canvas is shrunk to that area.
    """

    kind: str
    source: Any
    short_edge: int | None = None
    rate: Any = None  # frames or samples a second
    soundtrack: Reference | bool = True  # True is a file's own

    @staticmethod
    def image(image: Picture, short_edge: int | None = None) -> Reference:
        return Reference(IMAGE, image, _edge(short_edge))

    @staticmethod
    def audio(waveform_or_path: audio_io.Waveform | File, sample_rate: int | None = None) -> Reference:
        """A waveform is [channels, samples] in -1..1, at 32 kHz unless `sample_rate` says otherwise."""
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
        """Frames are [T, H, W, C] in 0..1 or a list of pictures, at 24 a second unless `fps` says otherwise.

        `audio` is what `Reference.audio` takes or gives, or `(waveform, sample_rate)`. False drops a file's own sound.
        """
        given = frames_or_path
        if not (
            given.ndim == 4 if isinstance(given, (Tensor, np.ndarray)) else isinstance(given, (Sequence, os.PathLike))
        ):
            raise H3Error("A reference video must be a path, a list of pictures, or frames shaped [T, H, W, C].")
        if audio is None or isinstance(audio, bool):
            audio = audio is not False
        elif not (isinstance(audio, Reference) and audio.kind == AUDIO):
            audio = Reference.audio(*audio) if isinstance(audio, tuple) and len(audio) == 2 else Reference.audio(audio)
        return Reference(VIDEO, given, _edge(short_edge), None if fps is None else positive_number("fps", fps), audio)


def _is_file(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def _edge(short_edge: int | None) -> int | None:
    return (
        None if short_edge is None else whole_number("A reference's short_edge", short_edge, SIDE_STEP, MAX_SIDE // 2)
    )


@dataclass(frozen=True)
class PreparedReference:
    """A reference as the networks take it."""

    pixels: Tensor | None = None  # uint8: [H, W, 3], or [T, H, W, 3] at 24 frames a second
    sound: Tensor | None = None  # [2, N] at 32 kHz

    @property
    def kinds(self) -> list[str]:
        """Of its labels. A video's sound comes before it, and counts among the sounds."""
        seen = [] if self.pixels is None else ["Picture" if self.pixels.ndim == 3 else "Video"]
        return ["Audio"] * (self.sound is not None) + seen


def labels_of(references: Sequence[PreparedReference]) -> list[str]:
    return labels([kind for reference in references for kind in reference.kinds])


def check_counts(references: Sequence[Reference]) -> None:
    counts = Counter(reference.kind for reference in references)
    for kind, most in MOST.items():
        if counts[kind] > most:
            raise H3Error(f"There are {counts[kind]} {kind} references, and H3 takes {most}. Remove some.")
    if len(references) > MOST_IN_ALL:
        raise H3Error(f"There are {len(references)} references, and H3 takes {MOST_IN_ALL} in all. Remove some.")


def fit_references(
    references: Sequence[Reference], shape: ClipShape, poll: video.Poll
) -> tuple[PreparedReference, ...]:
    """None is longer than the clip. What goes beyond is cut from the end."""
    check_counts(references)
    if {reference.kind for reference in references} == {AUDIO}:
        raise H3Error("H3 was not trained on sound as the only reference. Add an image or a video reference.")
    return tuple(_fit(reference, shape, f"Reference {number}", poll) for number, reference in enumerate(references, 1))


def _fit(reference: Reference, shape: ClipShape, name: str, poll: video.Poll) -> PreparedReference:
    poll()
    size, source = partial(_size, reference, shape, name), reference.source
    if reference.kind == AUDIO:
        return PreparedReference(sound=_sound(reference, shape, name))
    if reference.kind == IMAGE:
        image = rgb(source)
        return PreparedReference(resized(image, size(image.size)))
    if _is_file(source):
        frames, cut = video.from_file(source, reference.rate, shape.frames, size, poll)
    else:
        frames, cut = video.from_frames(source, reference.rate or FPS, shape.frames, size, poll)
    if len(frames) < TAIL_FRAMES:
        raise H3Error(
            f"{name} lasts {len(frames)} frame(s) at {FPS} a second, and a video needs {TAIL_FRAMES}. Give a longer "
            "one, or give a frame of it as an image."
        )
    if cut:
        log.warning("%s is longer than the clip, so only its first %.2f s are used.", name, shape.frames / FPS)
    if isinstance(reference.soundtrack, Reference):
        return PreparedReference(frames, _sound(reference.soundtrack, shape, f"The sound of {name.lower()}"))
    if reference.soundtrack and _is_file(source):
        return PreparedReference(frames, audio_io.from_file(source, shape.frames / FPS, video.first_frame(source)[1]))
    return PreparedReference(frames)


def _sound(reference: Reference, shape: ClipShape, name: str) -> Tensor:
    def read(seconds: float) -> Tensor | None:
        if _is_file(reference.source):
            return audio_io.from_file(reference.source, seconds)
        return audio_io.from_waveform(reference.source, reference.rate, seconds)

    seconds = shape.frames / FPS
    heard, longer = read(seconds), read(seconds + 0.1)
    if heard is None or longer is None or heard.shape[1] < AUDIO_HOP:
        raise H3Error(f"{name} has no sound, or less than 25 ms of it. Give another.")
    if longer.shape[1] > heard.shape[1] + AUDIO_HOP:
        log.warning("%s is longer than the clip, so only its first %.2f s are used.", name, seconds)
    return heard


def _size(reference: Reference, shape: ClipShape, name: str, size: tuple[int, int]) -> tuple[int, int]:
    width, height = size
    if max(size) > WIDEST * min(size):
        raise H3Error(f"{name} is {width}x{height}, but H3 takes shapes from 1:4 to 4:1. Crop or pad it.")
    if reference.short_edge is None:
        scale = min(1.0, math.sqrt(shape.width * shape.height / (width * height)))
    elif reference.kind == IMAGE:
        scale = reference.short_edge / min(size)
    else:
        sized = canvas(width / height, reference.short_edge)
        if math.prod(sized) * shape.frames > MAX_PIXELS:
            raise H3Error(f"{name} would be too large at a short_edge of {reference.short_edge}. Lower it.")
        return sized
    return nearest_side(width * scale), nearest_side(height * scale)
