"""Reading a Control's video, mask and source, and fitting them to a clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import CHUNK_FRAMES, FPS
from ..media import video
from ..media.footage import Footage, is_file
from ..media.images import Picture
from .control import Control

MOST_CROPPED = 0.1  # the share of a picture that may be cropped away without a warning


@dataclass(frozen=True)
class _Input:
    """One of a Control's three inputs."""

    name: str  # for messages
    footage: Footage
    size: tuple[int, int]  # (width, height)
    first_frame: int
    is_still: bool

    @staticmethod
    def of(name: str, footage: Footage, first_frame: int) -> "_Input":
        info = video.probe(footage, limit=2)
        if not info.frames:
            raise H3Error(f"{name} has no frames. Give at least one picture.")
        is_still = info.frames == 1
        return _Input(name, footage, info.size, 0 if is_still else first_frame, is_still)

    def fitted(self, size: tuple[int, int], frames: int, warn: Callable[..., None]) -> Tensor:
        """Return uint8 [frames, H, W, 3]: scaled to cover `size`, cropped, and if short with its last frame held."""
        read = video.read(self.footage, size, frames, first=self.first_frame, crop=True)
        warn(*read.notices)
        pixels = read.frames
        if frames - len(pixels) >= CHUNK_FRAMES and not self.is_still:  # less comes from rounding the clip's length up
            warn(
                f"{self.name} covers {len(pixels) / FPS:.2f} s of the clip's {frames / FPS:.2f} s, so its last frame "
                "is held. Give a longer one, or make the clip shorter."
            )
        ratios = self.size[0] / self.size[1], size[0] / size[1]
        if (cropped := 1 - min(ratios) / max(ratios)) > MOST_CROPPED:
            warn(
                f"{self.name} is {self.size[0]}x{self.size[1]} and the clip is {size[0]}x{size[1]}, so {cropped:.0%} "
                "of it is cropped away. Give the clip its aspect ratio."
            )
        if not len(pixels):  # it ends before the clip begins
            pixels = video.read(self.footage, size, 1, first=-1, crop=True).frames
        return pixels if len(pixels) == frames else pixels[torch.arange(frames).clamp(max=len(pixels) - 1)]


class ControlMedia:
    """A Control's inputs, checked up to their first frames. They are read in full once the clip's shape is known."""

    def __init__(self, control: Control) -> None:
        if control.video is None and control.mask is None:
            raise H3Error("A ControlNet has nothing to follow. Give it a video, or a mask with its source.")
        if control.mask is None and control.source is not None:
            raise H3Error("A ControlNet has a source but no mask. Give the mask of what to paint in, or no source.")
        first_frame = whole_number("A ControlNet's first_frame", control.first_frame, 0, video.ANY_LENGTH)

        def opened(name: str, given: Footage | Picture | None, convert: Callable[..., Footage]) -> _Input | None:
            return None if given is None else _Input.of(name, convert(name, given), first_frame)

        self.video = opened("The control video", control.video, _as_footage)
        self.mask = opened("The ControlNet's mask", control.mask, _as_mask_footage)
        self.source = opened("The ControlNet's source", control.source, _as_footage)
        self._inputs = [given for given in (self.video, self.source, self.mask) if given is not None]

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the control video, or else of the source or the mask."""
        return self._inputs[0].size

    def length(self, limit: int) -> int | None:
        """Count the frames of the first input that moves, from `first_frame` on and up to `limit`, if there are any."""
        moving = next((given for given in self._inputs if not given.is_still), None)
        if moving is None:
            return None
        frames = video.probe(moving.footage, limit=moving.first_frame + limit).frames - moving.first_frame
        return frames if frames > 0 else None


def _as_footage(name: str, given: object) -> Footage:
    """Return a video as it is, and one picture as a list of it."""
    if isinstance(given, Tensor | np.ndarray):
        if given.ndim not in (3, 4) or given.shape[-1] > 4:
            raise H3Error(f"{name} is shaped {list(given.shape)}. Give frames [T, H, W, C] with 1 to 4 channels.")
        return given if given.ndim == 4 else given[None]
    if isinstance(given, Image.Image):
        return [given]
    if is_file(given) or isinstance(given, Sequence):
        return given  # type: ignore[return-value]
    raise H3Error(f"{name} is {given!r:.60}. Give a path, a list of pictures or a tensor of frames.")


def _as_mask_footage(name: str, given: object) -> Footage:
    """Do the same for a mask, whose tensors need no axis of channels. It is made hard before it is resized."""
    if not isinstance(given, Tensor | np.ndarray):
        return _as_footage(name, given)
    mask = given if isinstance(given, Tensor) else torch.from_numpy(given.copy())
    if mask.ndim not in (2, 3, 4) or not mask.numel():
        raise H3Error(f"{name} is shaped {list(mask.shape)}. Give [H, W] or [T, H, W].")
    white = 255 if mask.dtype == torch.uint8 and mask.max() > 1 else 1
    hard = (mask > white / 2).to(torch.uint8) * 255
    return _as_footage(name, hard if hard.ndim == 4 else hard[..., None])
