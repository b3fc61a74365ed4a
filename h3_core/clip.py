"""A finished clip."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import H3Error, PathLike
from .geometry import SAMPLE_RATE, ClipShape, Latents
from .media.audio import Sound
from .media.output import Output, checked_output
from .media.writer import ClipWriter


@dataclass(frozen=True)
class LazyFrames:
    """Frames that are not in memory. `stream` decodes them, and passes on each batch with the count so far."""

    shape: ClipShape
    stream: Callable[[Callable[[Tensor, int], object]], None]

    def gather(self, on_frames: Callable[[int, int], object] = lambda done, total: None) -> Tensor:
        """Return all the frames, [T, H, W, 3]. `on_frames` gets the progress in frames."""
        shape = self.shape
        try:
            video = torch.empty(shape.frames, shape.height, shape.width, 3, dtype=torch.float32, device="cpu")
        except RuntimeError:
            raise H3Error(f"The frames of {shape} do not fit in memory. Use save, which does not keep them.") from None

        def keep(frames: Tensor, done: int) -> None:
            video[done - len(frames) : done] = frames
            on_frames(done, shape.frames)

        self.stream(keep)
        return video


@dataclass(frozen=True, eq=False, repr=False)
class _Fields:
    """A clip's fields, for `dataclasses.replace` and the like. `Clip` makes `video` lazy."""

    video: Tensor  # [T, H, W, 3] in 0..1, at 24 frames a second
    audio: Tensor  # [2, N] in -1..1, at 32 kHz
    latents: Latents
    report: dict[str, Any]
    soundtrack: Sound | None = None  # the original samples of a pinned sound, which files get in place of `audio`


class Clip(_Fields):
    """A generated video with its stereo audio, the latents that they were decoded from, and the run's report."""

    def __init__(
        self,
        video: Tensor | LazyFrames,
        audio: Tensor,
        latents: Latents,
        report: dict[str, Any],
        soundtrack: Sound | None = None,
    ) -> None:
        self._frames = video
        # The fields are frozen, so they go into the dictionary directly.
        vars(self).update(audio=audio, latents=latents, report=report, soundtrack=soundtrack)

    @property
    def video(self) -> Tensor:
        """The frames. If they went straight to a file, they decode again."""
        if isinstance(self._frames, LazyFrames):
            self._frames = self._frames.gather()
        return self._frames

    @cached_property
    def shape(self) -> ClipShape:
        """The width, height and number of frames, which are known without decoding."""
        if isinstance(self._frames, LazyFrames):
            return self._frames.shape
        frames, height, width = self._frames.shape[:3]
        return ClipShape(width, height, frames)

    def save(self, path: PathLike, quality: str | None = None, bit_depth: int | None = None) -> Path:
        """Write the format that the suffix names. The file appears only once it is complete.

        Returns its path, which for PNG frames is that of the first.
        """
        return self.write(checked_output(path, quality, bit_depth))

    def write(self, output: Output, on_frames: Callable[[int, int], None] = lambda done, total: None) -> Path:
        """Save to an output that has been checked. `on_frames` gets the progress of any decoding, in frames."""
        sound = self.soundtrack or Sound(self.audio, SAMPLE_RATE)
        with ClipWriter(output, self.shape, sound.rate, self.report.get("recipe")) as writer:
            writer.add_sound(sound.waveform)
            if writer.takes_frames:
                self._add_frames(writer, on_frames)
        return output.first_file(self.shape.frames)

    def _add_frames(self, writer: ClipWriter, on_frames: Callable[[int, int], None]) -> None:
        if isinstance(self._frames, Tensor):
            writer.add_frames(self._frames)
            return

        def add(frames: Tensor, done: int) -> None:
            writer.add_frames(frames)
            on_frames(done, self.shape.frames)

        self._frames.stream(add)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Copy or pickle the clip with its frames, because the means of decoding them belongs to this process."""
        return Clip, (self.video, self.audio, self.latents, self.report, self.soundtrack)
