"""Writing a clip piece by piece, so that its frames need never be in memory together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..errors import H3Error
from ..geometry import FPS, ClipShape
from ..runtime.temp_cleanup import Sweeper
from .encoders import ContainerFile, PngFrames
from .formats import PNG
from .output import Output, SaveError, partial_path, remedy
from .tags import Recipe


def sample_at(frame: int, rate: int) -> int:
    """Return the sample at which a frame starts. Counting from the clip's start keeps rounding from adding up."""
    return round(frame * rate / FPS)


class ClipWriter:
    """Encodes a clip inside a `with` block. The file appears when the block ends, and not if it raises.

    Give sound before the frames that it goes with: it is written as they reach it. In the end it is cut or padded to
    stop with the last frame. A failure to write raises a SaveError.
    """

    def __init__(self, output: Output, shape: ClipShape, sample_rate: int, recipe: Recipe | None) -> None:
        pixel_format = output.video.pixel_format if output.video else ""
        if pixel_format.startswith(("yuv420", "yuv422")) and (shape.width % 2 or shape.height % 2):
            raise H3Error(f"{output.format.title} needs even sides, and this is {shape}. Save it as .png.")
        self._output = output
        self._shape = shape
        self._sample_rate = sample_rate
        self._recipe = recipe if output.holds_recipe else None
        self._waiting_sound = torch.empty(2, 0)
        self._frames_written = 0
        self._samples_written = 0

    def __enter__(self) -> "ClipWriter":
        partial = partial_path(self._output.path.parent)
        file_type = PngFrames if self._output.format is PNG else ContainerFile
        with ExitStack() as cleanup, self._writing():
            cleanup.callback(Sweeper(partial).close)
            self._file = file_type(self._output, partial, self._shape, self._sample_rate, self._recipe)
            cleanup.callback(self._file.close)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: object, *exception: object) -> None:
        with self._cleanup:
            if error_type is None:
                self._complete()

    @property
    def takes_frames(self) -> bool:
        """Whether the format has a picture. If not, there is no need to decode one."""
        return self._output.video is not None

    def add_sound(self, waveform: Tensor) -> None:
        """Append sound, [1 or 2, N] in -1..1."""
        stereo = waveform.detach().cpu().float().expand(2, -1)
        self._waiting_sound = torch.cat((self._waiting_sound, stereo), dim=1)
        if not self.takes_frames:
            with self._writing():
                self._write_sound(self._shape.frames)

    def add_frames(self, frames: Tensor) -> None:
        """Append frames, [T, H, W, 3] in 0..1."""
        with self._writing():
            for pixels in frames:
                self._file.write_frame(pixels, self._frames_written)
                self._frames_written += 1
                self._write_sound(self._frames_written)

    def _write_sound(self, frames: int) -> None:
        """Write the waiting sound that goes with the first `frames` frames."""
        due = sample_at(frames, self._sample_rate) - self._samples_written
        waveform, self._waiting_sound = self._waiting_sound[:, :due], self._waiting_sound[:, due:]
        if waveform.numel():
            self._file.write_sound(waveform, self._samples_written)
            self._samples_written += waveform.shape[1]

    def _complete(self) -> None:
        missing = sample_at(self._shape.frames, self._sample_rate) - self._samples_written
        self.add_sound(torch.zeros(2, missing))
        with self._writing():
            self._write_sound(self._shape.frames)
            self._file.complete()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        import av

        try:
            yield
        except (OSError, av.FFmpegError) as error:
            reason = error.strerror or repr(error)
            raise SaveError(f"Could not write {self._output.path}: {reason}. {remedy(error.errno)}") from None
