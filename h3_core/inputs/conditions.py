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
from ..media.images import Picture, resized, rgb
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
    keyframes: dict[int, Tensor]  # uint8 [H, W, 3] by frame, in time order
    references: tuple[PreparedReference, ...]


def prepare_inputs(conditions: Iterable[Condition] | None, poll: Poll = lambda: None, **size: Any) -> PreparedInputs:
    """Resolve the clip's shape from `size`, the arguments of `resolve_shape`, and load the conditions to fit it."""
    if conditions is None:
        conditions = []
    given = list(conditions) if isinstance(conditions, Iterable) else [conditions]
    if not all(isinstance(condition, Condition) for condition in given):
        raise H3Error("conditions must be a list of Keyframe and Reference, like [Keyframe(image, frame=0)].")
    keyframes = load_keyframes([condition for condition in given if isinstance(condition, Keyframe)])
    references = [condition for condition in given if isinstance(condition, Reference)]
    shape = resolve_shape(**size, keyframe_size=leading_size(keyframes))
    return PreparedInputs(shape, fit_keyframes(keyframes, shape), fit_references(references, shape, poll))


def load_keyframes(keyframes: Iterable[Keyframe]) -> list[tuple[int, Image.Image]]:
    """Check and read each keyframe, and return its frame number with its RGB image."""
    return [
        (whole_number("A keyframe's frame", keyframe.frame, -MAX_FRAMES, MAX_FRAMES), rgb(keyframe.image))
        for keyframe in keyframes
    ]


def leading_size(keyframes: Sequence[tuple[int, Image.Image]]) -> tuple[int, int] | None:
    """Return the (width, height) of the earliest keyframe, which an automatic aspect ratio follows."""
    if not keyframes:
        return None
    # The clip's length is not known yet, so frames that count from the end are taken to come after all others.
    from_start = [keyframe for keyframe in keyframes if keyframe[0] >= 0]
    _, image = min(from_start or keyframes, key=lambda keyframe: keyframe[0])
    return image.size


def fit_keyframes(keyframes: Sequence[tuple[int, Image.Image]], shape: ClipShape) -> dict[int, Tensor]:
    """Resize the keyframes to the clip, and return uint8 [H, W, 3] by frame, in time order.

    The earliest is stretched to the clip's size, and the others are scaled and cropped to it.
    """
    by_frame: dict[int, Image.Image] = {}
    for frame, image in keyframes:
        if not -shape.frames <= frame < shape.frames:
            raise H3Error(
                f"A keyframe is at frame {frame}, but the clip has {shape.frames} frames. Use 0 to "
                f"{shape.frames - 1}, or -1 for the last."
            )
        position = frame % shape.frames
        if position in by_frame:
            raise H3Error(f"Two keyframes are at frame {position}. Move one, for instance to -1, the last frame.")
        by_frame[position] = image
    fitted: dict[int, Tensor] = {}
    for position, image in sorted(by_frame.items()):
        fit = resized if position == min(by_frame) else _scale_and_crop
        fitted[position] = fit(image, (shape.width, shape.height))
    return fitted


def _scale_and_crop(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Scale an image to cover `size`, then crop its centre.

    `ImageOps.fit` crops first, which gives other pixels than the official pipeline.
    """
    width, height = size
    scale = max(width / image.width, height / image.height)
    scaled_width = max(width, round(image.width * scale))
    scaled_height = max(height, round(image.height * scale))
    left = (scaled_width - width) // 2
    top = (scaled_height - height) // 2
    scaled = image.resize((scaled_width, scaled_height), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(scaled.crop((left, top, left + width, top + height))))
