"""A finished clip."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .geometry import Latents
from .media.mp4 import Mp4Writer, output_path


@dataclass(frozen=True, eq=False)
class Clip:
    """A generated video with its stereo audio, the latents that they were decoded from, and the run's report."""

    video: Tensor  # [T, H, W, 3] in 0..1, at 24 frames a second
    audio: Tensor  # [2, N] in -1..1, at 32 kHz
    latents: Latents
    report: dict[str, Any]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an MP4 file with H.264 and AAC, and return its path. The file appears only once it is complete."""
        with Mp4Writer(output_path(path), self.audio, self.video.shape) as writer:
            writer.add(self.video)
        return writer.finish()
