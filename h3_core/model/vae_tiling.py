"""How a clip is cut up for the video VAE, and how the results are joined.

A frame is cut into overlapping tiles. In time, the encoder takes chunks of 17 frames, and the decoder takes windows:
the 5 latent frames of one chunk with the first 2 of the next. Cutting anywhere else leaves visible seams.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product

import torch
from torch import Tensor

from ..architecture import VideoVAEConfig
from ..errors import one_of
from ..geometry import CHUNK_FRAMES, CHUNK_LATENTS, FRAMES_PER_LATENT, PIXELS_PER_LATENT, TAIL_FRAMES, TAIL_LATENTS

LEAD_IN = FRAMES_PER_LATENT - 1  # a chunk's first latent frame decodes to four frames, of which only the last is real
TILE_BATCH = 4  # tiles that an accelerator decodes at once, since one tile does not keep it busy
WINDOW = CHUNK_LATENTS + TAIL_LATENTS  # latent frames
WINDOW_FRAMES = CHUNK_FRAMES + TAIL_FRAMES  # the video frames that they decode to


def _tile_starts(length: int, tile: int, min_overlap: int) -> list[int]:
    """Place the fewest tiles that cover `length`. The slack widens the overlaps, the first ones most."""
    if length <= tile:
        return [0]
    gaps = math.ceil((length - tile) / (tile - min_overlap))
    stride, remainder = divmod(length - tile, gaps)
    strides = [stride] * (gaps - remainder) + [stride + 1] * remainder
    return list(accumulate(strides, initial=0))


def _fade_in_(x: Tensor, before: Tensor, dim: int) -> None:
    """Cross-fade from `before` into the start of `x` along `dim`, in place."""
    length = before.shape[dim]
    later_dims = x.ndim - 1 - dim % x.ndim
    weight = (torch.arange(length, device=x.device) / length).view(length, *[1] * later_dims)
    start = x.narrow(dim, 0, length)
    start.copy_(before * (1 - weight) + start * weight)


class TileGrid:
    """The tiles of a frame, numbered row by row.

    Sizes count latents. A method's `scale` is 1 where it works on latents, and 16 where it works on pixels.
    """

    def __init__(self, config: VideoVAEConfig, height: int, width: int) -> None:
        tile = config.tile // PIXELS_PER_LATENT
        overlap = config.tile_overlap // PIXELS_PER_LATENT
        self._frame = height, width
        self._tile = min(tile, height), min(tile, width)
        self._tops = _tile_starts(height, tile, overlap)
        self._lefts = _tile_starts(width, tile, overlap)
        self._corners = list(product(self._tops, self._lefts))

    def __len__(self) -> int:
        return len(self._corners)

    def tile_size(self, scale: int) -> tuple[int, int]:
        return self._tile[0] * scale, self._tile[1] * scale

    def cut(self, x: Tensor, index: int, scale: int) -> Tensor:
        """Return a view of one tile of `x`, [..., H, W]."""
        top, left = self._corners[index]
        height, width = self.tile_size(scale)
        return x.narrow(-2, top * scale, height).narrow(-1, left * scale, width)

    def join(self, tiles: Sequence[Tensor], scale: int) -> Tensor:
        """Blend the tiles into a frame. Each fades in from the unblended tile above it, then from that to its left.

        That is the official VAE's rule. ComfyUI after 0.33 fades in from neighbours that are already blended.
        """
        frame = tiles[0].new_empty(*tiles[0].shape[:-2], self._frame[0] * scale, self._frame[1] * scale)
        for index, tile in enumerate(tiles):
            row, column = divmod(index, len(self._lefts))
            placed = self.cut(frame, index, scale).copy_(tile)
            if row:
                step = (self._tops[row] - self._tops[row - 1]) * scale
                _fade_in_(placed, tiles[index - len(self._lefts)][..., step:, :], dim=-2)
            if column:
                step = (self._lefts[column] - self._lefts[column - 1]) * scale
                _fade_in_(placed, tiles[index - 1][..., step:], dim=-1)
        return frame


def _pad_with_last_frame(x: Tensor, length: int) -> Tensor:
    """Lengthen [C, T, H, W] to `length` frames by repeating the last."""
    return x[:, torch.arange(length).clamp(max=x.shape[1] - 1)]


def pixel_chunks(pixels: Tensor) -> list[Tensor]:
    """Split [3, T, H, W] into what the encoder takes at once: a still picture, or chunks of 17 frames."""
    if pixels.shape[1] == 1:
        return [pixels]
    return [_pad_with_last_frame(chunk, CHUNK_FRAMES) for chunk in pixels.split(CHUNK_FRAMES, dim=1)]


def join_moments(chunks: Sequence[Tensor]) -> Tensor:
    """Join the encoder's outputs for `pixel_chunks`, and drop the latent frames that only the padding made."""
    moments = torch.cat(list(chunks), dim=1)
    padding = CHUNK_LATENTS - TAIL_LATENTS
    return moments if moments.shape[1] == 1 else moments[:, :-padding]


def latent_windows(latents: Tensor) -> list[Tensor]:
    """Split [24, T, h, w] into the overlapping windows that the decoder takes. The last is padded unless T is 5k+2."""
    starts = range(0, max(latents.shape[1] - TAIL_LATENTS, 1), CHUNK_LATENTS)
    return [_pad_with_last_frame(latents[:, start : start + WINDOW], WINDOW) for start in starts]


def real_frames(decoded: Tensor) -> Tensor:
    """Drop the lead-in frames of a decoded window, [..., 3, 28, H, W]. Its chunk's 17 remain, and 5 of the next."""
    next_chunk = CHUNK_LATENTS * FRAMES_PER_LATENT
    return torch.cat((decoded[..., LEAD_IN:next_chunk, :, :], decoded[..., next_chunk + LEAD_IN :, :, :]), dim=-3)


def still_window(latent: Tensor, metadata: Mapping[str, str]) -> tuple[Tensor, int]:
    """Return what the decoder takes for a still, [24, 1, h, w], and which of the frames that it gives is the picture.

    The official decoder does badly on a lone latent frame, so it gets a chunk of copies. A VAE that was tuned for
    stills says so in its `metadata`.
    """
    if metadata.get("h3_t1_direct") != "true":
        return _pad_with_last_frame(latent, CHUNK_LATENTS), LEAD_IN
    frames = [str(frame) for frame in range(FRAMES_PER_LATENT)]
    return latent, int(one_of("The video VAE's h3_t1_output_slice", metadata.get("h3_t1_output_slice", "3"), frames))


def join_frames(windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield finished frames from windows of [22, H, W, 3]. Each fades in, in place, from the previous one's tail."""
    tail = None
    for frames in windows:
        if tail is not None:
            _fade_in_(frames, tail, dim=0)
        yield frames[:-TAIL_FRAMES]
        tail = frames[-TAIL_FRAMES:]
    if tail is not None:
        yield tail
