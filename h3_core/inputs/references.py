"""References: pictures, videos and sounds that the prompt can point to, prepared as the official pipeline does it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..errors import H3Error, positive_number, whole_number
from ..geometry import (
    AUDIO_HOP,
    CHUNK_FRAMES,
    FPS,
    MAX_ASPECT_RATIO,
    MAX_SIDE,
    MAX_TOKENS,
    SAMPLE_RATE,
    SIDE_STEP,
    TAIL_FRAMES,
    ClipShape,
    canvas,
    nearest_side,
)
from ..media import audio as audio_io
from ..media import video
from ..media.footage import File, Footage, is_file
from ..media.images import Picture, resized, rgb
from ..model.text_encoder.tokenizer import labels

IMAGE, VIDEO, AUDIO = "image", "video", "audio"
MAX_OF_KIND = {IMAGE: 9, VIDEO: 3, AUDIO: 3}
MAX_REFERENCES = 12
OFFICIAL_SHORT_EDGE = 2048  # what the official pipeline resizes reference images to
MAX_VIDEO_PIXELS = 2**31  # in all the frames of one video, after resizing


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
        if is_file(waveform_or_path) and sample_rate is not None:
            raise H3Error(f"{waveform_or_path} has a sample rate of its own. Give it without sample_rate.")
        return Reference(AUDIO, waveform_or_path, rate=sample_rate)

    @staticmethod
    def video(
        frames_or_path: Footage,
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
    notices: tuple[str, ...] = ()  # how it differs from what the user gave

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


class _Planned(NamedTuple):
    """A reference whose size is known. None of its frames has been kept yet."""

    reference: Reference
    name: str  # in messages
    size: tuple[int, int] = (0, 0)  # (width, height) after resizing; a sound has none
    frames: int = 1

    @property
    def tokens(self) -> int:
        """The tokens of its picture's latents. The VAE takes a video's first 17k+5 frames."""
        frames = self.frames if self.frames == 1 else self.frames - (self.frames - TAIL_FRAMES) % CHUNK_FRAMES
        return ClipShape(*self.size, frames).video_tokens


def fit_references(
    references: Sequence[Reference], shape: ClipShape, poll: video.Poll, keyframes: int = 0
) -> tuple[PreparedReference, ...]:
    """Read and resize the references of a clip that has this many keyframes. One that outlasts it loses its end."""
    check_counts(references)
    if not keyframes and {reference.kind for reference in references} == {AUDIO}:
        raise H3Error("H3 was not trained on sound as the only condition. Add an image or a video, or a keyframe.")
    plans = [_plan(reference, shape, f"Reference {number}", poll) for number, reference in enumerate(references, 1)]
    # The prompt's tokens and those of sounds are few, and are counted once they are encoded.
    _, rows, columns = shape.grid
    tokens = shape.video_tokens + shape.audio_tokens + keyframes * rows * columns + sum(plan.tokens for plan in plans)
    if tokens > MAX_TOKENS:
        raise H3Error(
            f"With its conditions, a clip of {shape} has over {tokens:,} tokens, and the limit is {MAX_TOKENS:,}. Use "
            "fewer, shorter or smaller references."
        )
    return tuple(_load(plan, shape, poll) for plan in plans)


def _plan(reference: Reference, shape: ClipShape, name: str, poll: video.Poll) -> _Planned:
    poll()
    if reference.kind == AUDIO:
        return _Planned(reference, name)
    if reference.kind == IMAGE:
        return _Planned(reference, name, _target_size(reference, shape, name, rgb(reference.source).size))
    info = video.probe(reference.source, reference.rate, max(shape.frames, TAIL_FRAMES), poll)
    if info.frames < TAIL_FRAMES:
        raise H3Error(
            f"{name} lasts {info.frames} frame(s) at {FPS} a second, and a video needs {TAIL_FRAMES}. Give a longer "
            "one, or give a frame of it as an image."
        )
    return _Planned(reference, name, _target_size(reference, shape, name, info.size), info.frames)


def _load(plan: _Planned, shape: ClipShape, poll: video.Poll) -> PreparedReference:
    poll()
    reference, name = plan.reference, plan.name
    if reference.kind == AUDIO:
        return _load_audio(reference, shape, name)
    if reference.kind == IMAGE:
        return PreparedReference(resized(rgb(reference.source), plan.size))
    read = video.read(reference.source, plan.size, plan.frames, fps=reference.rate, poll=poll)
    notices = (*read.notices, _cut_notice(name, plan.frames)) if read.truncated else read.notices
    if isinstance(reference.soundtrack, Reference):
        given = _load_audio(reference.soundtrack, shape, f"The sound of {name.lower()}")
        return PreparedReference(read.frames, given.sound, notices + given.notices)
    own = audio_io.of_video(reference.source, 0, max(shape.frames, plan.frames)) if reference.soundtrack else None
    return PreparedReference(read.frames, own, notices)


def _load_audio(reference: Reference, shape: ClipShape, name: str) -> PreparedReference:
    seconds = shape.frames / FPS
    with_margin = seconds + 0.1  # to learn whether the source goes on
    if is_file(reference.source):
        source = audio_io.original_of_file(reference.source, with_margin)
    else:
        source = audio_io.original_of_waveform(reference.source, reference.rate, with_margin)
    if source is None or source.waveform.shape[1] / source.rate < AUDIO_HOP / SAMPLE_RATE:
        raise H3Error(f"{name} has no sound, or less than 25 ms of it. Give another.")
    is_cut = source.waveform.shape[1] / source.rate > seconds + AUDIO_HOP / SAMPLE_RATE
    sound = audio_io.from_waveform(*source, seconds)
    return PreparedReference(sound=sound, notices=(_cut_notice(name, shape.frames),) if is_cut else ())


def _cut_notice(name: str, frames: int) -> str:
    return f"{name} is longer than the clip, so only its first {frames / FPS:.2f} s are used."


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
