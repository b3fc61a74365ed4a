"""Encoding with PyAV, into one container or into PNG frames. Both write under a temporary name until `complete`."""

import os
import struct
import zlib
from contextlib import suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..geometry import FPS, ClipShape
from .output import Output
from .tags import RECIPE_TAG, Recipe, read_tag, tag_text

BT709 = 1  # FFmpeg's code for BT.709's primaries, transfer function and matrix alike
LIMITED_RANGE = 1
FALLBACK_RATE = 48_000  # for an audio codec that does not have the sound's own rate
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, which must come first


class ContainerFile:
    """One file with sound, and with a picture if its format has one."""

    def __init__(
        self, output: Output, partial: Path, shape: ClipShape, sample_rate: int, recipe: Recipe | None
    ) -> None:
        av = _av()
        self._output = output
        self._partial = partial
        self._sample_rate = sample_rate
        # Without `bitexact`, Matroska draws random IDs, and the same clip would give different files.
        options = {**output.format.muxer_options, "fflags": "+bitexact"}
        self._container = av.open(str(partial), "w", format=output.format.muxer, options=options)
        if recipe:
            self._container.metadata[RECIPE_TAG] = tag_text(recipe, output)
        if output.video is not None:
            os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder would print a page of its settings
            self._video = self._container.add_stream(output.video.name, rate=FPS, options=dict(output.video.options))
            codec = self._video.codec_context
            codec.height, codec.width = shape.height, shape.width
            codec.pix_fmt = output.video.pixel_format
            codec.color_primaries = codec.color_trc = BT709
            if _is_yuv(codec.pix_fmt):
                codec.colorspace, codec.color_range = BT709, LIMITED_RANGE
        rates = av.Codec(output.audio.name, "w").audio_rates
        rate = sample_rate if not rates or sample_rate in rates else FALLBACK_RATE
        self._audio = self._container.add_stream(output.audio.name, rate=rate, layout="stereo")
        if output.audio.bit_rate:
            self._audio.codec_context.bit_rate = output.audio.bit_rate
        if output.audio.name == "flac":
            self._audio.codec_context.format = "s32"  # which it stores as 24 bits, where it would default to 16

    def write_frame(self, pixels: Tensor, index: int) -> None:
        frame = _video_frame(pixels, self._video.codec_context.pix_fmt, self._output.bit_depth)
        frame.pts = index
        frame.time_base = Fraction(1, FPS)
        self._container.mux(self._video.encode(frame))

    def write_sound(self, waveform: Tensor, start: int) -> None:
        """Write [2, N], which begins at the sample `start`. PyAV converts it to the codec's rate and sample format."""
        frame = _av().AudioFrame.from_ndarray(waveform.contiguous().numpy(), "fltp", "stereo")
        frame.sample_rate = self._sample_rate
        frame.pts = start
        frame.time_base = Fraction(1, self._sample_rate)
        self._container.mux(self._audio.encode(frame))

    def complete(self) -> None:
        for stream in self._container.streams:
            self._container.mux(stream.encode(None))  # flushes the encoder
        self._container.close()
        with self._partial.open("r+b") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only now
        self._partial.replace(self._output.path)

    def close(self) -> None:
        with suppress(OSError, _av().FFmpegError):  # the file is still open only after an earlier failure
            self._container.close()


class PngFrames:
    """A PNG file for each frame, and a WAV file beside them. A still is one file, without sound."""

    def __init__(
        self, output: Output, partial: Path, shape: ClipShape, sample_rate: int, recipe: Recipe | None
    ) -> None:
        assert output.video is not None
        self._output = output
        self._folder = partial
        self._frames = shape.frames
        self._text = _png_text(RECIPE_TAG, tag_text(recipe, output)) if recipe else b""
        self._codec = _av().CodecContext.create(output.video.name, "w")
        self._codec.height, self._codec.width = shape.height, shape.width
        self._codec.pix_fmt = output.video.pixel_format
        self._codec.thread_count = 1  # so that each frame's packet comes at once
        partial.mkdir()
        self._sound = None
        if shape.frames > 1:
            self._sound = ContainerFile(Output.of(output.sound_file), partial / "sound", shape, sample_rate, recipe)

    def write_frame(self, pixels: Tensor, index: int) -> None:
        [packet] = self._codec.encode(_video_frame(pixels, self._codec.pix_fmt, self._output.bit_depth))
        png = bytes(packet)
        (self._folder / str(index + 1)).write_bytes(png[:PNG_HEADER_BYTES] + self._text + png[PNG_HEADER_BYTES:])

    def write_sound(self, waveform: Tensor, start: int) -> None:
        if self._sound is not None:
            self._sound.write_sound(waveform, start)

    def complete(self) -> None:
        """Move the frames into place. The first goes last, so that a sequence which has it is whole."""
        first = self._output.first_file(self._frames)
        if self._sound is not None:
            first.unlink(missing_ok=True)
            self._sound.complete()
            self._remove_leftover_frames()
        for number in range(2, self._frames + 1):
            (self._folder / str(number)).replace(self._output.frame_file(number))
        (self._folder / "1").replace(first)

    def close(self) -> None:
        if self._sound is not None:
            self._sound.close()

    def _remove_leftover_frames(self) -> None:
        """Remove the end of a longer clip that we saved under this name, which would play on after this one."""
        for number in count(self._frames + 1):
            file = self._output.frame_file(number)
            if not file.is_file() or read_tag(file) is None:
                return
            file.unlink()


def _video_frame(pixels: Tensor, pixel_format: str, bit_depth: int) -> Any:
    """Convert [H, W, 3] in 0..1 to a PyAV frame. Beyond 8 bits it goes by way of 16, so that no level is lost."""
    pixels = pixels.detach().cpu().float()
    dtype, source_format = (np.uint8, "rgb24") if bit_depth == 8 else (np.uint16, "rgb48le")
    top = np.iinfo(dtype).max
    levels = (pixels * top).round_().clamp_(0, top).numpy().astype(dtype, order="C")
    frame = _av().VideoFrame.from_ndarray(levels, format=source_format)
    if _is_yuv(pixel_format):
        return frame.reformat(format=pixel_format, dst_colorspace="ITU709", dst_color_range="MPEG")
    return frame.reformat(format=pixel_format)


def _is_yuv(pixel_format: str) -> bool:
    return pixel_format.startswith("yuv")


def _png_text(keyword: str, text: str) -> bytes:
    """Return a PNG tEXt chunk, which FFmpeg's encoder cannot write. `text` is ASCII."""
    data = f"{keyword}\0{text}".encode("ascii")
    return struct.pack(">I", len(data)) + b"tEXt" + data + struct.pack(">I", zlib.crc32(b"tEXt" + data))


def _av() -> Any:
    """Import PyAV on first use, so that the package loads without it."""
    import av

    return av
