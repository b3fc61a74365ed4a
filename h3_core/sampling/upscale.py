"""Resizing latents by interpolation, which needs no network."""

import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import MAX_SIDE, PIXELS_PER_LATENT, ClipShape, Latents


def resized_shape(latents: Latents, width: int, height: int) -> ClipShape:
    """Check a new size for these latents, and return their shape at that size."""
    for name, side in (("width", width), ("height", height)):
        if whole_number(name, side, PIXELS_PER_LATENT, MAX_SIDE) % PIXELS_PER_LATENT:
            raise H3Error(f"{name} is {side}. Give a multiple of {PIXELS_PER_LATENT}.")
    size = int(height) // PIXELS_PER_LATENT, int(width) // PIXELS_PER_LATENT
    ClipShape.of(latents)
    return ClipShape.of(Latents(latents.video.new_empty(*latents.video.shape[:3], *size, device="meta"), latents.audio))


def resize_latents(latents: Latents, width: int, height: int) -> Latents:
    """Return the latents of the clip at another size in pixels. The sound stays as it is."""
    shape = resized_shape(latents, width, height)
    return Latents(interpolated(latents.video, shape.latent_size[1:]), latents.audio)


def interpolated(video: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize video latents [1, C, T, h, w] bicubically to `size`, (h, w). Another aspect ratio is cropped to it."""
    return F.interpolate(centre_crop(video[0].float(), size), size, mode="bicubic")[None]


def centre_crop(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the largest central part of [..., H, W] that has the aspect ratio of `size`, (height, width)."""
    height, width = x.shape[-2:]
    scale = min(height / size[0], width / size[1])
    top = min(round((height - size[0] * scale) / 2), (height - 1) // 2)
    left = min(round((width - size[1] * scale) / 2), (width - 1) // 2)
    return x[..., top : height - top, left : width - left]
