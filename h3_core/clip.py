"""A finished clip, and writing it as an MP4."""

import os
import secrets
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import H3Error
from .geometry import FPS, SAMPLE_RATE, Latents

BT709 = 1  # FFmpeg's code for these primaries, transfer and matrix


@dataclass(frozen=True, eq=False)
class Clip:
    video: Tensor  # [T, H, W, 3] in 0..1, at 24 frames a second
    audio: Tensor  # [2, N] in -1..1, at 32 kHz
    latents: Latents
    report: dict[str, Any]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write H.264 and AAC. The file appears under its name only when it is whole."""
        import av

        target = output_path(path)
        partial = target.with_name(f".h3-pool-{secrets.token_hex(4)}.partial")
        try:
            _write(str(partial), self.video, self.audio)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())  # some file systems tell of a full disk only now
            partial.replace(target)
        except (OSError, av.FFmpegError) as error:
            raise H3Error(
                f"Could not write {target}: {error.strerror}. Free some space or choose another path, and save again."
            ) from error
        finally:
            partial.unlink(missing_ok=True)
        return target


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


def _write(path: str, video: Tensor, audio: Tensor) -> None:
    import av

    # Sound comes in whole latents of 25 ms, so it is cut or padded to end with the last frame.
    edges = [round(index * SAMPLE_RATE / FPS) for index in range(len(video) + 1)]
    sound = F.pad(audio.float(), (0, edges[-1] - audio.shape[1]))
    with av.open(path, "w", format="mp4", options={"movflags": "+faststart"}) as file:
        pictures = file.add_stream("libx264", rate=FPS, options={"crf": "17"})
        pictures.height, pictures.width, pictures.pix_fmt = video.shape[1], video.shape[2], "yuv420p"
        codec = pictures.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        samples = file.add_stream("aac", rate=SAMPLE_RATE, layout="stereo")
        samples.bit_rate = 192_000
        for index, pixels in enumerate(video):
            picture = av.VideoFrame.from_ndarray(
                (pixels * 255).round().clamp(0, 255).to(torch.uint8).numpy(), format="rgb24"
            )
            picture = picture.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            picture.pts, picture.time_base = index, Fraction(1, FPS)
            file.mux(pictures.encode(picture))
            piece = av.AudioFrame.from_ndarray(
                sound[:, edges[index] : edges[index + 1]].contiguous().numpy(), format="fltp", layout="stereo"
            )
            piece.sample_rate, piece.pts, piece.time_base = SAMPLE_RATE, edges[index], Fraction(1, SAMPLE_RATE)
            file.mux(samples.encode(piece))
        file.mux(pictures.encode(None))
        file.mux(samples.encode(None))
