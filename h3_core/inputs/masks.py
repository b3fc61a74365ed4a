"""Reading an inpainting mask, in which white or 1 marks what is generated anew, and reducing it to the latent grid."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import H3Error, is_number
from ..geometry import CHUNK_LATENTS, FPS, FRAMES_PER_LATENT, ClipShape
from ..media import video
from ..media.images import Picture, rgb
from ..sampling.upscale import centre_crop
from .clips import ForeignClip, OwnClip, is_picture_file
from .source import LONGEST_COUNTED, held

# Compression and resizing leave black and white a little grey. In a file, values this near them count as them.
FILE_NOISE = 16 / 255

AnyMask = float | Picture | Sequence[Picture]


def fit_mask(mask: object, source: OwnClip | ForeignClip, shape: ClipShape, poll: video.Poll) -> Tensor:
    """Return a mask over the clip's video latents, [T, h, w].

    A latent takes the highest value among the pixels and frames that it stands for, so nothing that is marked is kept.
    """
    if is_number(mask):
        if not 0 <= mask <= 1:
            raise H3Error(f"mask is {mask}. Give a number from 0, which keeps the picture, to 1; or give a picture.")
        return torch.full(shape.latent_size, float(mask))
    if isinstance(mask, (str, os.PathLike)):
        by_frame = _from_file(mask, source, shape, poll)
    else:
        by_frame = _from_planes(_planes(mask, source, shape), source, shape)
    # The first latent of each of the VAE's chunks stands for one frame, and the others for four.
    counts = [FRAMES_PER_LATENT if index % CHUNK_LATENTS else 1 for index in range(shape.latent_size[0])]
    return torch.stack([frames.amax(0) for frames in held(by_frame, shape.frames).split(counts)])


def _from_file(
    path: str | os.PathLike[str], source: OwnClip | ForeignClip, shape: ClipShape, poll: video.Poll
) -> Tensor:
    footage = [path] if is_picture_file(path) else path
    try:
        info = video.probe(footage, limit=LONGEST_COUNTED, poll=poll)
    except H3Error as error:
        raise H3Error(f"Cannot use the mask. {error}") from None
    with suppress(OSError), Image.open(os.path.expanduser(path)) as picture:  # Pillow cannot open a video
        _refuse_transparency(picture)
    _check_size(info.size, source, shape)
    if info.frames > 1:
        _check_length(info.frames, source, shape)
    frames = video.read(footage, (shape.width, shape.height), shape.frames, crop=True, poll=poll).frames
    pooled = torch.stack([_pooled(frame.amax(-1), shape) for frame in frames])
    return pooled.masked_fill(pooled <= FILE_NOISE, 0).masked_fill(pooled >= 1 - FILE_NOISE, 1)


def _planes(mask: object, source: OwnClip | ForeignClip, shape: ClipShape) -> Tensor:
    """Bring a mask that is in memory to [T, H, W]. Of several colour channels, the brightest counts."""
    if isinstance(mask, Image.Image):
        _refuse_transparency(mask)
        return torch.from_numpy(np.array(rgb(mask))).amax(-1)[None]
    if isinstance(mask, (list, tuple)) and mask:
        pictures = [
            _planes(rgb(item) if isinstance(item, (str, os.PathLike)) else item, source, shape) for item in mask
        ]
        if len({(picture.shape[1:], picture.dtype) for picture in pictures}) > 1:
            raise H3Error("The mask's pictures differ in size or type. Make them all alike.")
        return torch.cat(pictures)
    if not isinstance(mask, (Tensor, np.ndarray)):
        raise H3Error(f"mask is {mask!r:.60}. Give a picture, a video, a tensor [H, W] or [T, H, W], or a number.")
    values = mask.detach().cpu() if isinstance(mask, Tensor) else torch.from_numpy(mask.copy())
    if values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4):  # one picture
        values = values[None]
    if values.ndim == 4 and 1 <= values.shape[3] <= 4:
        values = values[..., :3].amax(-1) if values.shape[3] >= 3 else values[..., 0]
    if values.ndim != 3 or not values.numel():
        raise H3Error(
            f"The mask is shaped {list(mask.shape)}. Give [{shape.height}, {shape.width}], or "
            f"[{shape.frames}, {shape.height}, {shape.width}] for a mask that moves."
        )
    return values


def _from_planes(planes: Tensor, source: OwnClip | ForeignClip, shape: ClipShape) -> Tensor:
    _check_size((planes.shape[2], planes.shape[1]), source, shape)
    if planes.dtype == torch.uint8 and planes.max() == 1:  # zeros and ones, as segmentation models give them
        planes = planes.bool()
    elif planes.dtype != torch.uint8 and not bool(((planes >= 0) & (planes <= 1)).all()):
        raise H3Error("The mask has values outside 0..1. Scale it to that range, where 1 is generated anew.")
    # A mask that moves has one picture for each of the source's frames, or else one for each of the clip's.
    fps = source.fps if isinstance(source, ForeignClip) else FPS
    frames = min(round(len(planes) * FPS / fps), LONGEST_COUNTED)
    if len(planes) == 1 or (len(planes) == shape.frames and abs(frames - source.frames) > 1):
        fps, frames = FPS, len(planes)
    else:
        _check_length(frames, source, shape)
    # The same frames are dropped or repeated as in the source.
    shown = (math.ceil((frame + 0.5) * fps / FPS) - 1 for frame in range(min(frames, shape.frames)))
    return torch.stack([_pooled(planes[min(index, len(planes) - 1)], shape) for index in shown])


def _pooled(plane: Tensor, shape: ClipShape) -> Tensor:
    """Crop one picture of a mask as the source is cropped, and reduce it to the latent grid, in 0..1."""
    grid = shape.latent_size[1:]
    pooled = F.adaptive_max_pool2d(centre_crop(plane, grid).float()[None], grid)[0]
    return pooled / 255 if plane.dtype == torch.uint8 else pooled


def _refuse_transparency(picture: Image.Image) -> None:
    """Some programs mark a mask by erasing, and others by painting on nothing. The file does not say which."""
    if picture.has_transparency_data and np.array(picture.convert("RGBA"))[..., 3].min() < 255:
        raise H3Error(
            "The mask has transparent parts, which could mean either to keep or to change. Save it without "
            "transparency: white where the clip changes, and black where it is kept."
        )


def _check_size(size: tuple[int, int], source: OwnClip | ForeignClip, shape: ClipShape) -> None:
    allowed = dict.fromkeys((source.size, (shape.width, shape.height)))
    if size not in allowed:
        sizes = " or ".join(f"{width}x{height}" for width, height in allowed)
        raise H3Error(f"The mask is {size[0]}x{size[1]}. Give it the size of the source or the clip: {sizes}.")


def _check_length(frames: int, source: OwnClip | ForeignClip, shape: ClipShape) -> None:
    if frames != shape.frames and abs(frames - source.frames) > 1:  # a change of rate may round either way
        raise H3Error(
            f"The mask has {frames} frames at {FPS} a second, the source {source.frames} and the clip {shape.frames}. "
            "Give one picture, or one for each frame."
        )
