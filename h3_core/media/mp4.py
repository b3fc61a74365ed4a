"""Writing a clip as an MP4."""

import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error
from ..geometry import FPS, SAMPLE_RATE
from ..runtime.temp_cleanup import Sweeper

BT709 = 1  # FFmpeg's code for BT.709's primaries, transfer function and matrix alike
# With AVX-512, x264's rate control reads stale memory on small frames, so the same clip would give different files.
# `cpu-independent` avoids that code.
X264_OPTIONS = {"crf": "17", "x264-params": "cpu-independent=1"}


class SaveError(H3Error):
    """A clip could not be written. When `generate` raises it, `clip` holds the finished clip, to save elsewhere."""

    clip: Any = None


def output_path(path: str | os.PathLike[str]) -> Path:
    """Check where a clip is to go, and make its folder. Call it before sampling, so that a bad path fails early."""
    target = Path(path).expanduser().absolute()
    if target.suffix.lower() != ".mp4" or target.is_dir():
        raise H3Error(f"Clips are saved as MP4, but the output is {path}. Give a file name that ends in .mp4.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(
            f"Cannot make the folder {target.parent}: {error.strerror}. Choose another output path."
        ) from None
    if not os.access(target.parent, os.W_OK):
        raise H3Error(f"The folder {target.parent} is not writable. Choose another output path.")
    return target


class Mp4Writer:
    """Encodes frames as they are decoded, into a temporary file that replaces `target` once it is complete.

    Call `add` inside a `with` block, and `finish` after it. Only `finish` raises for a failure to write, so that a full
    disk does not interrupt the decoding and lose the clip. `shape` is that of the whole video, [T, H, W, 3].
    """

    def __init__(self, target: Path, audio: Tensor, shape: Sequence[int]) -> None:
        frames, self._height, self._width = shape[:3]
        self._target = target
        self._partial = target.with_name(f".h3-pool-{secrets.token_hex(4)}.partial")
        self._file = ExitStack()
        self._frames_written = 0
        self._failure = ""  # the first one; nothing is written after it
        # The audio sample at which each frame starts, and the one at which the last frame ends.
        self._frame_starts = [round(index * SAMPLE_RATE / FPS) for index in range(frames + 1)]
        # Audio comes in whole latents of 25 ms, so it is cut or padded to end with the last frame.
        self._audio = F.pad(audio.float(), (0, self._frame_starts[-1] - audio.shape[1]))

    def __enter__(self) -> "Mp4Writer":
        self._sweeper = Sweeper(self._partial)
        self._attempt(self._open)
        return self

    def __exit__(self, error_type: object, *exception: object) -> None:
        try:
            if error_type is None:
                self._attempt(self._complete)
            with suppress(OSError, _av().FFmpegError):  # the file is still open only after an earlier failure
                self._file.close()
        finally:
            self._sweeper.close()

    def add(self, frames: Tensor) -> None:
        """Append frames, [T, H, W, 3] in 0..1, each with its stretch of the audio."""
        for pixels in frames:
            self._attempt(partial(self._write_frame, pixels))

    def finish(self) -> Path:
        """Return the file's path, or raise a SaveError if it could not be written."""
        if self._failure:
            raise SaveError(
                f"Could not write {self._target}: {self._failure}. Free some space or choose another path, and save "
                "again."
            )
        return self._target

    def _attempt(self, write: Callable[[], None]) -> None:
        """Call `write` unless an earlier one failed, and keep its failure for `finish`."""
        if self._failure:
            return
        try:
            write()
        except (OSError, _av().FFmpegError) as error:
            self._failure = error.strerror or repr(error)

    def _open(self) -> None:
        options = {"movflags": "+faststart"}
        self._container = self._file.enter_context(_av().open(str(self._partial), "w", format="mp4", options=options))
        self._video_stream = self._container.add_stream("libx264", rate=FPS, options=dict(X264_OPTIONS))
        codec = self._video_stream.codec_context
        codec.height, codec.width = self._height, self._width
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        self._audio_stream = self._container.add_stream("aac", rate=SAMPLE_RATE, layout="stereo")
        self._audio_stream.codec_context.bit_rate = 192_000

    def _write_frame(self, pixels: Tensor) -> None:
        av = _av()
        index = self._frames_written
        video_frame = av.VideoFrame.from_ndarray((pixels * 255).round_().clamp_(0, 255).byte().numpy(), format="rgb24")
        video_frame = video_frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        video_frame.pts = index
        video_frame.time_base = Fraction(1, FPS)
        self._container.mux(self._video_stream.encode(video_frame))

        start, stop = self._frame_starts[index : index + 2]
        audio_frame = av.AudioFrame.from_ndarray(self._audio[:, start:stop].contiguous().numpy(), "fltp", "stereo")
        audio_frame.sample_rate = SAMPLE_RATE
        audio_frame.pts = start
        audio_frame.time_base = Fraction(1, SAMPLE_RATE)
        self._container.mux(self._audio_stream.encode(audio_frame))
        self._frames_written += 1

    def _complete(self) -> None:
        for stream in (self._video_stream, self._audio_stream):
            self._container.mux(stream.encode(None))  # flushes the encoder
        self._file.close()
        with self._partial.open("r+b") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only now
        self._partial.replace(self._target)


def _av() -> Any:
    """Import PyAV on first use, so that the package loads without it."""
    import av

    return av
