"""How the video VAE cuts a clip into tiles and chunks, and joins them. Other cuts than these leave seams."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from ..architecture import VideoVAEConfig
from ..geometry import CHUNK_FRAMES, CHUNK_LATENTS, PIXELS_PER_LATENT, TAIL_FRAMES, TAIL_LATENTS
from .video_vae import FRAMES_PER_LATENT

LEAD_IN = FRAMES_PER_LATENT - 1  # a chunk's first latent frame decodes to four frames, of which only the last is real
TILE_BATCH = 4  # decoded at once on an accelerator, which one tile does not fill
WINDOW, WINDOW_FRAMES = CHUNK_LATENTS + TAIL_LATENTS, CHUNK_FRAMES + TAIL_FRAMES


def _starts(length: int, tile: int, least_overlap: int) -> list[int]:
    """The fewest tiles that cover `length`. The slack widens the overlaps, the first ones most."""
    if length <= tile:
        return [0]
    gaps = math.ceil((length - tile) / (tile - least_overlap))
    step, longer = divmod(length - tile, gaps)
    return [index * step + max(0, index - (gaps - longer)) for index in range(gaps + 1)]


def _fade_in_(x: Tensor, before: Tensor, dim: int) -> None:
    """Cross-fade from `before` into the start of `x`."""
    length = before.shape[dim]
    weight = (torch.arange(length, device=x.device) / length).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    start = x.narrow(dim, 0, length)
    start.copy_(before * (1 - weight) + start * weight)


class TileGrid:
    """The tiles of a frame, row by row, measured in latents. `scale` is 1 for latents and 16 for pixels."""

    def __init__(self, config: VideoVAEConfig, height: int, width: int) -> None:
        tile, overlap = config.tile // PIXELS_PER_LATENT, config.tile_overlap // PIXELS_PER_LATENT
        self._frame = height, width
        self._tile = min(tile, height), min(tile, width)
        self._tops, self._lefts = _starts(height, tile, overlap), _starts(width, tile, overlap)
        self._corners = list(product(self._tops, self._lefts))

    def __len__(self) -> int:
        return len(self._corners)

    def tile_size(self, scale: int) -> tuple[int, int]:
        return self._tile[0] * scale, self._tile[1] * scale

    def cut(self, x: Tensor, index: int, scale: int) -> Tensor:
        (top, left), (height, width) = self._corners[index], self.tile_size(scale)
        return x.narrow(-2, top * scale, height).narrow(-1, left * scale, width)

    def join(self, tiles: Sequence[Tensor], scale: int) -> Tensor:
        """Each tile fades in from the unblended tile above it, then from the one to its left."""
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


def _extended(x: Tensor, length: int) -> Tensor:
    """[C, T, H, W], with its last frame repeated up to `length`."""
    return x[:, torch.arange(length).clamp(max=x.shape[1] - 1)]


def pixel_chunks(pixels: Tensor) -> list[Tensor]:
    """[3, T, H, W] -> what the encoder takes at once: a still picture, or runs of 17 frames."""
    if pixels.shape[1] == 1:
        return [pixels]
    return [_extended(chunk, CHUNK_FRAMES) for chunk in pixels.split(CHUNK_FRAMES, dim=1)]


def join_moments(chunks: Sequence[Tensor]) -> Tensor:
    moments = torch.cat(list(chunks), dim=1)
    return moments if moments.shape[1] == 1 else moments[:, : TAIL_LATENTS - CHUNK_LATENTS]


def latent_windows(latents: Tensor) -> list[Tensor]:
    """[24, 5k+2, h, w] -> what the decoder takes at once: each chunk with the start of the next."""
    starts = range(0, max(latents.shape[1] - TAIL_LATENTS, 1), CHUNK_LATENTS)
    return [_extended(latents[:, start : start + WINDOW], WINDOW) for start in starts]


def real_frames(decoded: Tensor) -> Tensor:
    """A decoded window, [..., 3, 28, H, W] -> its chunk's 17 frames and the next chunk's first 5."""
    tail = CHUNK_LATENTS * FRAMES_PER_LATENT
    return torch.cat((decoded[..., LEAD_IN:tail, :, :], decoded[..., tail + LEAD_IN :, :, :]), dim=-3)


def join_frames(windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """Windows of [22, H, W, 3] -> runs of finished frames. Each fades in, in place, from the previous one's tail."""
    tail = None
    for frames in windows:
        if tail is not None:
            _fade_in_(frames, tail, dim=0)
        yield frames[:-TAIL_FRAMES]
        tail = frames[-TAIL_FRAMES:]
    if tail is not None:
        yield tail
