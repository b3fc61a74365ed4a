"""Where and how a clip is to be saved, checked before it is made."""

import errno
import os
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import H3Error, PathLike, as_path, is_integer, one_of
from .formats import DEFAULT_QUALITY, FORMATS, LOSSLESS, PCM_CODECS, PNG, QUALITIES, AudioCodec, Format, VideoCodec

FRAME_NUMBER = re.compile(r"%0?(\d?)d")  # as in frame_%04d.png, which is how FFmpeg names a sequence
LONG_SEQUENCE = 999_999  # frames; a name must have room for this number


class SaveError(H3Error):
    """A clip could not be written. When `generate` raises it, `clip` holds the finished clip, to save elsewhere."""

    clip: Any = None


@dataclass(frozen=True)
class Output:
    """A path, with the codecs that its suffix and the user's settings choose."""

    path: Path
    format: Format
    video: VideoCodec | None  # None for a format that holds only sound
    audio: AudioCodec
    bit_depth: int  # of the picture, or of the sound if there is no picture
    quality: str
    holds_recipe: bool = True

    @classmethod
    def of(cls, path: PathLike, quality: str | None = None, bit_depth: int | None = None) -> "Output":
        """Check the suffix and the settings, without touching the disk."""
        target = as_path("output", path)
        file_format = FORMATS.get(target.suffix.lower())
        if file_format is None:
            raise H3Error(f"The output is {path}. Give a file name that ends in {_choices(FORMATS)}.")
        quality = _quality(file_format, quality)
        if codecs := file_format.video.get(quality):
            bits = _bit_depth(file_format, codecs, bit_depth)
            return cls(target, file_format, codecs[bits], file_format.audio, bits, quality)
        bits = _bit_depth(file_format, PCM_CODECS, bit_depth)
        return cls(target, file_format, None, PCM_CODECS[bits], bits, quality)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that, with the path, give this output."""
        return {"quality": self.quality, "bit_depth": self.bit_depth}

    def first_file(self, frames: int) -> Path:
        """Return the file that holds a clip of this many frames, or the first file if each frame gets its own."""
        is_sequence = self.format is PNG and (frames > 1 or FRAME_NUMBER.search(self.path.name))
        return self.frame_file(1) if is_sequence else self.path

    def frame_file(self, number: int) -> Path:
        """Return the name of a PNG frame. Frames count from 1."""
        if pattern := FRAME_NUMBER.search(self.path.name):
            digits = str(number).zfill(int(pattern[1] or 0))
            return self.path.with_name(self.path.name.replace(pattern[0], digits, 1))
        return self.path.with_stem(f"{self.path.stem}_{number:05}")

    @property
    def sound_file(self) -> Path:
        """The file beside PNG frames that holds their sound."""
        stem = FRAME_NUMBER.sub("", self.path.stem, count=1).rstrip("_-. ")
        return self.path.with_name(f"{stem}_sound.wav" if stem else "sound.wav")


def check_output(
    path: PathLike | Output | None, quality: str | None = None, bit_depth: int | None = None
) -> Output | None:
    """Check the arguments of a function whose `output` is optional."""
    if path is not None:
        return checked_output(path, quality, bit_depth)
    if quality is not None or bit_depth is not None:
        raise H3Error("quality and bit_depth describe a file, and there is no output. Give one, or pass them to save.")
    return None


def checked_output(path: PathLike | Output, quality: str | None = None, bit_depth: int | None = None) -> Output:
    """Check that a clip can be written, and make its folder. Call it before sampling, so that bad paths fail early."""
    output = path if isinstance(path, Output) else Output.of(path, quality, bit_depth)
    _check_encoders(output)
    writable_folder(output.path.parent)
    names = [output.path]
    if output.format is PNG:
        names += [output.frame_file(LONG_SEQUENCE), output.sound_file]
    for name in names:
        _check_name(name)
    return output


def writable_folder(folder: Path) -> Path:
    """Make a folder if need be, and raise unless a file can really be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot make the folder {folder}: {error.strerror}. Choose another output path.") from None
    trial = partial_path(folder)
    try:
        trial.write_bytes(bytes(4096))
    except OSError as error:
        raise H3Error(f"The folder {folder} is not writable: {error.strerror}. {remedy(error.errno)}") from None
    finally:
        with suppress(OSError):  # it may never have been made
            trial.unlink()
    return folder


def partial_path(folder: Path) -> Path:
    """Return a new hidden name for something that is still being written."""
    return folder / f".h3-pool-{secrets.token_hex(4)}.partial"


def remedy(error_number: int | None) -> str:
    """Say what to do about a failure to write."""
    if error_number in (errno.EMFILE, errno.ENFILE):
        return "Close some files, or raise the limit with ulimit -n."
    if error_number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or choose another output path."
    return "Choose another output path."


def _check_name(file: Path) -> None:
    """Ask the system whether a file can have this name. It refuses a bad name even when only asked about it."""
    try:
        file.stat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise H3Error(f"The output cannot be called {file}: {error.strerror}. Give a short, plain name.") from None
    if os.path.isdir(file):
        raise H3Error(f"The output {file} is a folder. Give the name of a file.")


def _check_encoders(output: Output) -> None:
    import av

    for codec in (output.video, output.audio):
        if codec is not None and codec.name not in av.codecs_available:
            raise H3Error(f"This PyAV has no {codec.name} encoder. Choose another suffix, or install av from PyPI.")
    if output.video is not None:
        offered = [offer.name for offer in av.Codec(output.video.name, "w").video_formats or ()]
        if output.video.pixel_format not in offered:
            raise H3Error(f"This PyAV's {output.video.name} cannot write {output.bit_depth} bits. Leave bit_depth out.")


def _quality(file_format: Format, quality: str | None) -> str:
    offered = list(file_format.video) or [LOSSLESS]
    if quality is None:
        return DEFAULT_QUALITY if DEFAULT_QUALITY in offered else LOSSLESS
    if one_of("quality", quality, QUALITIES) not in offered:
        instead = ", or save as .mkv or .png" if quality == LOSSLESS else ""
        raise H3Error(f"{file_format.title} has no quality {quality}. Choose {_choices(offered)}{instead}.")
    return quality


def _bit_depth(file_format: Format, offered: Collection[int], bit_depth: int | None) -> int:
    if bit_depth is None:
        return next(iter(offered))
    if not is_integer(bit_depth) or bit_depth not in offered:
        raise H3Error(f"bit_depth is {bit_depth!r:.40}, but {file_format.title} takes {_choices(sorted(offered))}.")
    return int(bit_depth)


def _choices(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
