"""Keyframes: pictures as people bring them, turned into what the official pipeline feeds the networks."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .errors import H3Error, whole_number
from .geometry import MAX_FRAMES, ClipShape

Picture = Image.Image | Tensor | np.ndarray | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Keyframe:
    """A picture that the clip shows at `frame`. Negative frames count from the end.

    `image` is a PIL image, a path, or a tensor [H, W], [H, W, C] or [1, H, W, C] in 0..1.
    """

    image: Picture
    frame: int = 0


def load_keyframes(conditions: Iterable[Keyframe] | None) -> list[tuple[int, Image.Image]]:
    keyframes = list(conditions) if isinstance(conditions, Iterable) else [] if conditions is None else [conditions]
    if not all(isinstance(keyframe, Keyframe) for keyframe in keyframes):
        raise H3Error("conditions must be a list of Keyframe, like [Keyframe(image, frame=0)].")
    return [(whole_number("A keyframe's frame", k.frame, -MAX_FRAMES, MAX_FRAMES), _rgb(k.image)) for k in keyframes]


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


def _rgb(picture: Picture) -> Image.Image:
    if isinstance(picture, (Tensor, np.ndarray)):
        return _from_array(picture.detach().cpu() if isinstance(picture, Tensor) else torch.from_numpy(picture.copy()))
    if isinstance(picture, (str, os.PathLike)):
        try:
            with Image.open(picture) as image:
                return _rgb(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise H3Error(f"Cannot read the keyframe {picture}: {error}. Give a PNG, JPEG or WebP file.") from None
    if not isinstance(picture, Image.Image) or 0 in picture.size:
        raise H3Error(f"A keyframe's image is {picture!r:.60}. Give a PIL image, a tensor or a path.")
    upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        return _from_array(torch.from_numpy(np.array(upright, dtype=np.float32)) / 65535)
    return upright.convert("RGBA" if upright.mode == "P" else upright.mode).convert("RGB")


def _from_array(pixels: Tensor) -> Image.Image:
    if pixels.ndim == 4 and len(pixels) != 1:
        raise H3Error(f"A keyframe is one picture, but this is a batch of {len(pixels)}. Pick one from the batch.")
    given = list(pixels.shape)
    pixels = pixels[0] if pixels.ndim == 4 else pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.numel():
        raise H3Error(f"A keyframe is shaped {given}. Give [height, width, channels], with 1 to 4 channels.")
    if pixels.dtype != torch.uint8:
        if not bool(((pixels > -0.5) & (pixels < 1.5)).all()):  # resampling may overshoot a little
            raise H3Error("A keyframe has values far outside 0..1. Scale it to that range.")
        pixels = (pixels.float().clamp(0, 1) * 255).round().to(torch.uint8)
    colour = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].expand(-1, -1, 3)  # alpha is dropped
    return Image.fromarray(colour.contiguous().numpy())
