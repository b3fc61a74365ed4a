"""A soundtrack: the sound that a clip keeps while its picture is made to match."""

import os
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..errors import H3Error, is_integer
from ..geometry import AUDIO_HOP, FPS, SAMPLE_RATE, ClipShape
from ..media.audio import Sound, Waveform
from .clips import ForeignClip, OwnClip, at_model_rate, read_sound
from .references import AUDIO, Reference

OF_SOURCE = "source"  # in place of a sound: the source's own
SLACK_SECONDS = 0.05  # a sound that is this near the clip's length gets no notice

# A waveform alone is at 32 kHz, and a pair is a waveform and its sample rate.
AnySound = str | os.PathLike[str] | Waveform | tuple[Waveform, int] | Reference


@dataclass(frozen=True)
class Soundtrack:
    """A sound that has been cut to a clip."""

    sound: Tensor  # [2, N] at 32 kHz, as long as the clip's audio latents
    original: Sound  # the samples that were given, at their own rate, which go into the saved file


def is_of_source(soundtrack: object) -> bool:
    return isinstance(soundtrack, str) and soundtrack == OF_SOURCE


def open_soundtrack(given: object) -> Reference:
    """Return any form of a sound as a `Reference.audio`. Nothing is read yet."""
    match given:
        case Reference() if given.kind == AUDIO:
            return given
        case str() | os.PathLike() | Tensor() | np.ndarray():
            return Reference.audio(given)
        case (Tensor() | np.ndarray() as waveform, rate) if is_integer(rate):
            return Reference.audio(waveform, rate)
    raise H3Error(
        f'soundtrack is {given!r:.60}. Give a path, a waveform, (waveform, sample_rate), or "{OF_SOURCE}" for the '
        "source's own sound."
    )


def seconds_of(sound: Sound) -> float:
    return sound.waveform.shape[1] / sound.rate


def fit_soundtrack(given: Reference, shape: ClipShape, notices: list[str]) -> Soundtrack:
    """Read as much of a sound as the clip lasts. If their lengths differ, it adds a notice to `notices`."""
    clip_seconds = shape.frames / FPS
    original = read_sound(given, clip_seconds + 2 * SLACK_SECONDS)  # the extra shows whether the sound goes on
    seconds = seconds_of(original)
    if seconds < AUDIO_HOP / SAMPLE_RATE:
        raise H3Error("The soundtrack has less than 25 ms of sound. Give another.")
    if seconds > clip_seconds + SLACK_SECONDS:
        notices.append(f"The soundtrack is longer than the clip, so only its first {clip_seconds:.2f} s are used.")
    elif seconds < clip_seconds - SLACK_SECONDS:
        notices.append(
            f"The soundtrack lasts {seconds:.2f} s and the clip {clip_seconds:.2f} s, so silence follows it."
        )
    return _cut(original, shape)


def soundtrack_of(source: OwnClip | ForeignClip | None, shape: ClipShape) -> Soundtrack | None:
    """Return a source's own sound, or None if that exists only as latents."""
    if source is None:
        raise H3Error(f'soundtrack is "{OF_SOURCE}", but there is no source. Give one, or give a sound as soundtrack.')
    if isinstance(source, OwnClip):
        return None if source.sound is None else _cut(source.sound, shape)
    if (original := source.sound(0, shape.frames)) is None:
        raise H3Error(f'soundtrack is "{OF_SOURCE}", but the source has no sound. Give a sound file as soundtrack.')
    return _cut(original, shape)


def _cut(original: Sound, shape: ClipShape) -> Soundtrack:
    under_frames = original.waveform[:, : round(shape.frames / FPS * original.rate)]
    return Soundtrack(at_model_rate(original, shape.audio_frames * AUDIO_HOP), Sound(under_frames, original.rate))
