"""A clip's conditions: keyframes, which it shows at given frames, and references."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import MAX_FRAMES, ClipShape, resolve_shape
from ..media.images import Picture, rgb
from ..media.video import Poll
from .references import PreparedReference, Reference, fit_references


@dataclass(frozen=True, eq=False)
class Keyframe:
    """A picture that the clip shows at `frame`. Negative frames count from the end.

    `image` is a PIL image, a path, or a tensor [H, W], [H, W, C] or [1, H, W, C] in 0..1.
    """

    image: Picture
    frame: int = 0


Condition = Keyframe | Reference


@dataclass(frozen=True)
class PreparedInputs:
    """A clip's shape, and its conditions fitted to it."""

    shape: ClipShape
    keyframes: dict[int, Tensor]
    references: tuple[PreparedReference, ...]


def prepare_inputs(conditions: Iterable[Condition] | None, poll: Poll = lambda: None, **size: Any) -> PreparedInputs:
    """`size` is what `resolve_shape` takes."""
    given = list(conditions) if isinstance(conditions, Iterable) else [] if conditions is None else [conditions]
    if not all(isinstance(condition, Condition) for condition in given):
        raise H3Error("conditions must be a list of Keyframe and Reference, like [Keyframe(image, frame=0)].")
    keyframes = load_keyframes([own for own in given if isinstance(own, Keyframe)])
    shape = resolve_shape(**size, keyframe_size=leading_size(keyframes))
    references = [own for own in given if isinstance(own, Reference)]
    return PreparedInputs(shape, fit_keyframes(keyframes, shape), fit_references(references, shape, poll))


def load_keyframes(keyframes: Iterable[Keyframe]) -> list[tuple[int, Image.Image]]:
    return [(whole_number("A keyframe's frame", k.frame, -MAX_FRAMES, MAX_FRAMES), rgb(k.image)) for k in keyframes]


def leading_size(keyframes: Sequence[tuple[int, Image.Image]]) -> tuple[int, int] | None:
    """That of the earliest keyframe, which sets the shape of the canvas."""
    return min(keyframes, key=lambda keyframe: (keyframe[0] < 0, keyframe[0]))[1].size if keyframes else None


def fit_keyframes(keyframes: Sequence[tuple[int, Image.Image]], shape: ClipShape) -> dict[int, Tensor]:
    """uint8 [H, W, 3] by frame, in time order.

    The earliest is stretched to the canvas and the rest are cropped to it.
    """
    by_frame: dict[int, Image.Image] = {}
    for frame, image in keyframes:
        if not -shape.frames <= frame < shape.frames:
            raise H3Error(
                f"A keyframe is at frame {frame}, but the clip has {shape.frames} frames. Use 0 to "
                f"{shape.frames - 1}, or -1 for the last."
            )
        if frame % shape.frames in by_frame:
            raise H3Error(
                f"Two keyframes are at frame {frame % shape.frames}. Move one, for instance to -1, the last frame."
            )
        by_frame[frame % shape.frames] = image
    canvas = shape.width, shape.height
    return {
        frame: torch.from_numpy(
            np.array(_cover(image, *canvas) if index else image.resize(canvas, Image.Resampling.LANCZOS))
        )
        for index, (frame, image) in enumerate(sorted(by_frame.items()))
    }


def _cover(image: Image.Image, width: int, height: int) -> Image.Image:
    """Scale, then crop: `ImageOps.fit` crops first, which lands on other pixels than the official pipeline's."""
    scale = max(width / image.width, height / image.height)
    size = max(width, round(image.width * scale)), max(height, round(image.height * scale))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return image.resize(size, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))
