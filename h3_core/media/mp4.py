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

BT709 = 1  # FFmpeg's code for these primaries, transfer and matrix
# With AVX-512, x264's rate control reads stale memory on small frames, and one clip gives differing files.
X264 = {"crf": "17", "x264-params": "cpu-independent=1"}


class SaveError(H3Error):
    """A clip could not be written. After `generate`, it is `clip`, to be saved somewhere else."""

    clip: Any = None


def output_path(path: str | os.PathLike[str]) -> Path:
    """Check where a clip is to go and make its folder. Cheap, so it can come before minutes of sampling."""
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
    """Takes frames as they come. A failure to write is kept for `finish`, so that it does not stop their source."""

    def __init__(self, target: Path, audio: Tensor, shape: Sequence[int]) -> None:
        self._target, self._frames, self._problem = target, 0, ""
        self._partial = target.with_name(f".h3-pool-{secrets.token_hex(4)}.partial")
        self._shape, self._file = shape, ExitStack()
        # Sound comes in whole latents of 25 ms, so it is cut or padded to end with the last frame.
        self._edges = [round(index * SAMPLE_RATE / FPS) for index in range(shape[0] + 1)]
        self._sound = F.pad(audio.float(), (0, self._edges[-1] - audio.shape[1]))

    def __enter__(self) -> "Mp4Writer":
        self._sweeper = Sweeper(self._partial)
        self._attempt(self._open)
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self._attempt(self._complete)
            with suppress(OSError, _av().FFmpegError):  # only after another failure is there anything left to close
                self._file.close()
        finally:
            self._sweeper.close()

    def add(self, frames: Tensor) -> None:
        for pixels in frames:
            self._attempt(partial(self._add, pixels))

    def finish(self) -> Path:
        if self._problem:
            raise SaveError(
                f"Could not write {self._target}: {self._problem}. Free some space or choose another path, and save "
                "again."
            )
        return self._target

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if not self._problem:
                work()
        except (OSError, _av().FFmpegError) as error:
            self._problem = error.strerror or repr(error)

    def _open(self) -> None:
        options = {"movflags": "+faststart"}
        self._container = self._file.enter_context(_av().open(str(self._partial), "w", format="mp4", options=options))
        self._pictures = self._container.add_stream("libx264", rate=FPS, options=dict(X264))
        codec = self._pictures.codec_context
        codec.height, codec.width, codec.pix_fmt = *self._shape[1:3], "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        self._samples = self._container.add_stream("aac", rate=SAMPLE_RATE, layout="stereo")
        self._samples.codec_context.bit_rate = 192_000

    def _add(self, pixels: Tensor) -> None:
        av, (start, stop) = _av(), self._edges[self._frames : self._frames + 2]
        picture = av.VideoFrame.from_ndarray((pixels * 255).round_().clamp_(0, 255).byte().numpy(), format="rgb24")
        picture = picture.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        picture.pts, picture.time_base = self._frames, Fraction(1, FPS)
        self._container.mux(self._pictures.encode(picture))
        piece = av.AudioFrame.from_ndarray(self._sound[:, start:stop].contiguous().numpy(), "fltp", "stereo")
        piece.sample_rate, piece.pts, piece.time_base = SAMPLE_RATE, start, Fraction(1, SAMPLE_RATE)
        self._container.mux(self._samples.encode(piece))
        self._frames += 1

    def _complete(self) -> None:
        for stream in (self._pictures, self._samples):
            self._container.mux(stream.encode(None))
        self._file.close()
        with self._partial.open("r+b") as file:
            os.fsync(file.fileno())  # some file systems tell of a full disk only now
        self._partial.replace(self._target)


def _av() -> Any:
    import av

    return av
