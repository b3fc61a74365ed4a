"""Reading a picture, whether a file, a PIL image or an array, as upright 8-bit RGB."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..errors import H3Error, as_path
from .heif import is_heif, read_heif

Picture = Image.Image | Tensor | np.ndarray | str | os.PathLike[str]
MAX_UNCROPPED_AREA = 4  # as a multiple of the cropped one. A 9:16 picture in a 16:9 clip has 3.2.
PILLOW_ERRORS = (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError)


def resized(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Resize to `size`, (width, height), with the official pipeline's filter, and return uint8 [H, W, 3]."""
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.LANCZOS)))


def cropped(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Scale an image to cover `size`, (width, height), and return its centre as uint8 [H, W, 3].

    The official pipeline scales all of it and then crops. Pillow rounds a little differently when it scales only the
    part that is kept, so that is done for just the thin pictures whose whole would dwarf the result.
    """
    width, height = size
    scale = max(width / image.width, height / image.height)
    scaled_width = max(width, round(image.width * scale))
    scaled_height = max(height, round(image.height * scale))
    left = (scaled_width - width) // 2
    top = (scaled_height - height) // 2
    if scaled_width * scaled_height <= MAX_UNCROPPED_AREA * width * height:
        return resized(image, (scaled_width, scaled_height))[top : top + height, left : left + width].contiguous()
    box = (
        left * image.width / scaled_width,
        top * image.height / scaled_height,
        (left + width) * image.width / scaled_width,
        (top + height) * image.height / scaled_height,
    )
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.LANCZOS, box)))


def rgb(picture: Picture) -> Image.Image:
    """Load a picture as an RGB image, turned as its EXIF data says. Alpha is dropped."""
    if isinstance(picture, Tensor):
        return _from_array(picture.detach().cpu())
    is_nonempty_image = isinstance(picture, Image.Image) and all(picture.size)
    if not (is_nonempty_image or isinstance(picture, (np.ndarray, str, os.PathLike))):
        raise H3Error(f"A picture is given as {picture!r:.60}. Give a PIL image, a tensor or a path.")
    try:
        if isinstance(picture, np.ndarray):
            return _from_array(torch.from_numpy(picture.copy()))
        if isinstance(picture, Image.Image):
            return _from_image(picture)  # PIL loads lazily, so this too may fail on a file
        return _from_file(as_path("A picture's path", picture))
    except PILLOW_ERRORS as error:
        name = f" {picture}" if isinstance(picture, (str, os.PathLike)) else ""
        raise H3Error(f"Cannot read the picture{name}: {error}. Give a PNG, JPEG, WebP or HEIC file.") from None


def _from_file(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return _from_image(image)
    except UnidentifiedImageError:
        if not is_heif(path):
            raise
    return _from_image(read_heif(path))


def _from_image(picture: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        return _from_array(torch.from_numpy(np.array(upright, dtype=np.float32)) / 65535)
    if upright.mode == "F":
        values = np.array(upright)
        if values.max() < 1.5:  # these are in 0..1, and convert() would take white to be 255
            return _from_array(torch.from_numpy(values))
    if upright.mode == "P":  # a palette may hold transparency
        upright = upright.convert("RGBA")
    return upright.convert("RGB")


def _from_array(pixels: Tensor) -> Image.Image:
    """Convert [H, W], [H, W, C] or [1, H, W, C]. The values are uint8, uint16, or numbers in 0..1."""
    if pixels.ndim == 4 and len(pixels) != 1:
        raise H3Error(f"One picture is needed, but this is a batch of {len(pixels)}. Pick one from the batch.")
    given_shape = list(pixels.shape)
    if pixels.ndim == 4:
        pixels = pixels[0]
    elif pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.numel():
        raise H3Error(f"A picture is shaped {given_shape}. Give [height, width, channels], with 1 to 4 channels.")
    if pixels.dtype != torch.uint8:
        pixels = pixels.float() / (65535 if pixels.dtype == torch.uint16 else 1)
        if not bool(((pixels > -0.5) & (pixels < 1.5)).all()):  # resampling may overshoot a little
            raise H3Error("A picture has values far outside 0..1. Scale it to that range.")
        pixels = (pixels.clamp(0, 1) * 255).round().to(torch.uint8)
    colour = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].expand(-1, -1, 3)  # alpha is dropped
    return Image.fromarray(colour.contiguous().numpy())
