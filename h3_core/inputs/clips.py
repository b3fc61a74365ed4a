"""An existing clip that a new one starts from or continues: one of our own, its saved latents, or any video."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..clip import Clip
from ..errors import H3Error
from ..geometry import FPS, MAX_FRAMES, SAMPLE_RATE, ClipShape, Latents
from ..media import audio, video
from ..media.audio import Sound
from ..media.images import PILLOW_ERRORS, Picture
from .references import VIDEO, Reference

LATENTS_SUFFIX = ".safetensors"

# A path names a video, a picture or saved latents. `Reference.video` gives frames their rate and their sound.
AnyClip = Clip | Latents | Reference | Sequence[Picture] | Picture


@dataclass(frozen=True)
class OwnClip:
    """A clip that H3 made. Its latents are known, so it need not pass through the VAEs again."""

    latents: Latents
    sound: Sound | None = None  # what it sounds like, unless that has yet to be decoded

    @property
    def size(self) -> tuple[int, int]:
        shape = ClipShape.of(self.latents)
        return shape.width, shape.height

    @property
    def frames(self) -> int:
        return ClipShape.of(self.latents).frames


@dataclass(frozen=True)
class ForeignClip:
    """A video of which only pixels and sound are known. Its frames have not been read yet."""

    given: Reference
    size: tuple[int, int]  # (width, height)
    frames: int  # at 24 a second
    fps: float  # its own rate

    def pixels(self, first: int, frames: int, shape: ClipShape, poll: video.Poll) -> video.Video:
        """Read up to that many frames, scaled to cover the clip's size and cropped to it."""
        size = shape.width, shape.height
        return video.read(self.given.source, size, frames, first=first, fps=self.given.rate, crop=True, poll=poll)

    def sound(self, first: int, frames: int) -> Sound | None:
        """Read the sound under those frames at its own rate, or return None if there is none."""
        soundtrack = self.given.soundtrack
        if isinstance(soundtrack, Reference):
            whole = read_sound(soundtrack, (first + frames) / FPS)
            start = round(first / FPS * whole.rate)
            return Sound(whole.waveform[:, start:], whole.rate) if start < whole.waveform.shape[1] else None
        return audio.original_of_video(self.given.source, frames, first) if soundtrack else None


@dataclass(frozen=True)
class FittedClip:
    """A clip's picture and sound for a new clip, each either as latents or ready for its VAE."""

    shape: ClipShape  # what it has to become
    latents: Latents | None = None  # an own clip's. They may have another size, and be too short.
    first: int = 0  # how many of the frames that those latents decode to come before it
    pixels: Tensor | None = None  # uint8 [T, H, W, 3], at `shape`
    sound: Tensor | None = None  # [2, N] at 32 kHz


def open_clip(name: str, given: object, poll: video.Poll, limit: int = video.ANY_LENGTH) -> OwnClip | ForeignClip:
    """Find the size and length of the clip that the argument called `name` gives.

    A video's frames are counted only up to `limit`, since some kinds of file must be decoded to count them.
    """
    if isinstance(given, (str, os.PathLike)) and Path(given).suffix.lower() == LATENTS_SUFFIX:
        given = Latents.load(given)
    if isinstance(given, Clip) and given.latents is None:  # the user has put it together
        given = Reference.video(given.video, audio=given.audio if given.audio.numel() else False)
    if isinstance(given, Clip):
        sound = given.soundtrack or Sound(given.audio, SAMPLE_RATE)
        return OwnClip(_checked(name, given.latents), sound if sound.waveform.numel() else None)
    if isinstance(given, Latents):
        return OwnClip(_checked(name, given), _kept_sound(given))
    reference = _as_video(name, given)
    try:
        info = video.probe(reference.source, reference.rate, limit, poll)
    except H3Error as error:
        raise H3Error(f"Cannot use {name}. {error}") from None
    if info.frames == 0:
        raise H3Error(f"Cannot use {name}, which lasts less than one frame at {FPS} a second. Give a longer video.")
    return ForeignClip(reference, info.size, info.frames, info.fps)


def _checked(name: str, latents: Latents) -> Latents:
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.isfinite().all() for x in latents):
        raise H3Error(f"The latents of {name} are not all finite numbers. Give those of a finished clip.")
    ClipShape.of(latents)
    return Latents(latents.video.detach().cpu().float(), latents.audio.detach().cpu().float())


def _kept_sound(latents: Latents) -> Sound | None:
    return audio.original_of_waveform(*latents.soundtrack, MAX_FRAMES / FPS) if latents.soundtrack else None


def _as_video(name: str, given: object) -> Reference:
    if isinstance(given, Reference) and given.kind == VIDEO:
        return given
    if isinstance(given, (Tensor, np.ndarray)):
        if given.ndim in (2, 3, 4) and len(given):
            return Reference.video(given if given.ndim == 4 else [given])
    elif isinstance(given, Image.Image):
        return Reference.video([given])
    elif isinstance(given, (str, os.PathLike)):
        return Reference.video([given] if is_picture_file(given) else given)
    elif isinstance(given, Sequence) and given:
        return Reference.video(given)
    raise H3Error(
        f"Cannot use {name}, which is given as {given!r:.60}. Give a clip, its latents, the path of a video, or frames "
        "shaped [T, H, W, C]."
    )


def is_picture_file(path: str | os.PathLike[str]) -> bool:
    """Return whether a file is a single picture. Read as a video, some formats would show it for several frames."""
    try:
        with Image.open(os.path.expanduser(path), formats=("PNG", "JPEG", "WEBP", "GIF")) as picture:
            return not getattr(picture, "is_animated", False)  # only some of Pillow's formats have it
    except PILLOW_ERRORS:
        return False  # FFmpeg gets its turn, and says why if it cannot read the file either


def read_sound(given: Reference, seconds: float) -> Sound:
    """Read the first `seconds` of a `Reference.audio` at its own rate."""
    if not isinstance(given.source, (str, os.PathLike)):
        return audio.original_of_waveform(given.source, given.rate, seconds)
    if (original := audio.original_of_file(given.source, seconds)) is None:
        raise H3Error(f"{given.source} has no sound. Give another file.")
    return original


def at_model_rate(sound: Sound, samples: int) -> Tensor:
    """Return a sound as [2, samples] at 32 kHz. It is cut, or padded with silence, to that length."""
    seconds = samples / SAMPLE_RATE + 0.01  # a little more, so that rounding takes nothing off the end
    waveform = audio.from_waveform(sound.waveform, sound.rate, seconds)
    return F.pad(waveform, (0, samples - waveform.shape[1]))
