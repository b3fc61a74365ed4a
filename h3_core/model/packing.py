"""The packed sequence, `[text | anchors | audio | video]`: what each row holds, where it sits and how noisy it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..architecture import DiTConfig
from ..errors import H3Error
from ..geometry import CHUNK_LATENTS, PATCH, ClipShape, Latents

TICKS_PER_FRAME = 5 / 3  # the rotary clock ticks once per audio latent: 40 Hz against 24 frames a second
SPATIAL_SPAN = 32  # rotary units across a square of the frame's area


class Modality(IntEnum):
    """Picks one of a block's three sets of modulation. The values are fixed by the checkpoint."""

    VIDEO = 0
    TEXT = 1
    AUDIO = 2


class Level(IntEnum):
    """Picks a row's time among those given for a step."""

    VIDEO = 0  # text follows it
    AUDIO = 1
    VIDEO_ANCHOR = 2
    AUDIO_ANCHOR = 3


@dataclass(frozen=True)
class Anchor:
    """Clean latents pinned to the clip from a frame on: a keyframe, a short clip, sound, or both."""

    frame: int
    video: Tensor | None = None  # [1, 24, T, h, w]
    audio: Tensor | None = None  # [1, 32, 2, A]


@dataclass(frozen=True)
class Conditioning:
    text: Tensor  # [L, 5120]
    tags: Tensor  # [L] of Modality: the tokens of a picture count as video
    anchors: tuple[Anchor, ...] = ()
    video_anchor_time: float = 0.999  # 1 is clean; H3 was trained with a trace of noise on its keyframes
    audio_anchor_time: float = 1.0

    def check(self, dit: DiTConfig, shape: ClipShape) -> None:
        """Raise unless it suits this transformer and this clip. It may come from anybody's nodes."""
        if self.text.ndim != 2 or not len(self.text) or self.text.shape[1] != dit.text_dim:
            raise H3Error(
                f"The conditioning is shaped {list(self.text.shape)}, but this transformer takes [tokens, "
                f"{dit.text_dim}]. Encode the prompt with H3's own text encoder."
            )
        if self.tags.shape != self.text.shape[:1] or not set(self.tags.tolist()) <= set(Modality):
            raise H3Error("The conditioning's token tags do not match its tokens. Use it as H3's text encoder made it.")
        for anchor in self.anchors:
            if not 0 <= anchor.frame < shape.frames:
                raise H3Error(
                    f"A keyframe is at frame {anchor.frame}, outside a clip of {shape}. Use the latent made with it."
                )
            video, audio = (None if x is None else tuple(x.shape) for x in (anchor.video, anchor.audio))
            if (video is not None and video[:2] + video[3:] != (1, dit.video_channels, *shape.latent_size[1:])) or (
                audio is not None and (len(audio) != 4 or audio[:3] != (1, dit.audio_channels, 2))
            ):
                raise H3Error(
                    f"The keyframe at frame {anchor.frame} was not encoded for {shape}. Use the latent made with it."
                )

    def rows(self, shape: ClipShape) -> int:
        """The length of the packed sequence."""
        video = sum(
            math.prod(anchor.video.shape[2:]) // PATCH**2 for anchor in self.anchors if anchor.video is not None
        )
        audio = sum(math.prod(anchor.audio.shape[2:]) for anchor in self.anchors if anchor.audio is not None)
        return len(self.text) + video + audio + shape.audio_rows + shape.video_rows


class Run(NamedTuple):
    """Consecutive rows that share their modulation."""

    rows: slice
    level: int
    modality: int


def video_to_rows(video: Tensor) -> Tensor:
    return rearrange(video, "1 c t (h p) (w q) -> (t h w) (c p q)", p=PATCH, q=PATCH)


def rows_to_video(rows: Tensor, height: int, width: int) -> Tensor:
    return rearrange(
        rows, "(t h w) (c p q) -> 1 c t (h p) (w q)", h=height // PATCH, w=width // PATCH, p=PATCH, q=PATCH
    )


def audio_to_rows(audio: Tensor) -> Tensor:
    return rearrange(audio, "1 c side t -> (side t) c")


def rows_to_audio(rows: Tensor) -> Tensor:
    return rearrange(rows, "(side t) c -> 1 c side t", side=2)


def rows_to_latents(video: Tensor, audio: Tensor, shape: ClipShape) -> Latents:
    return Latents(rows_to_video(video, *shape.latent_size[1:]), rows_to_audio(audio))


def overlap(segment: range, rows: range) -> range:
    """The part of `segment` within `rows`, counted from the segment's start."""
    start, stop = (min(max(edge - segment.start, 0), len(segment)) for edge in (rows.start, rows.stop))
    return range(start, stop)


class Packing:
    """Every row of one run. Positions are float64, as in the official pipeline, and stay on the host."""

    def __init__(self, conditioning: Conditioning, shape: ClipShape) -> None:
        frames, height, width = shape.latent_size
        self._down, self._across = (_axis(side, math.sqrt(height * width)) for side in (height, width))
        self._positions: list[Tensor] = []
        self._kinds: list[tuple[int, int]] = []
        self.anchors: list[tuple[range, Modality, Tensor]] = []

        origin = len(conditioning.tags)  # text takes one tick a token, and the clip's clock starts after it
        text = torch.zeros(origin, 3, dtype=torch.float64)
        text[:, 0] = torch.arange(origin)
        self.text = self._add(text, Level.VIDEO, conditioning.tags.tolist())
        for anchor in conditioning.anchors:
            start = origin + TICKS_PER_FRAME * anchor.frame
            if anchor.video is not None:
                rows = self._add_video(start, anchor.video.shape[2], Level.VIDEO_ANCHOR)
                self.anchors.append((rows, Modality.VIDEO, video_to_rows(anchor.video)))
            if anchor.audio is not None:
                rows = self._add_audio(start, anchor.audio.shape[3], Level.AUDIO_ANCHOR)
                self.anchors.append((rows, Modality.AUDIO, audio_to_rows(anchor.audio)))
        self.audio = self._add_audio(origin, shape.audio_frames, Level.AUDIO)
        self.video = self._add_video(origin, frames, Level.VIDEO)
        self.positions = torch.cat(self._positions)  # [rows, (t, h, w)]

    def __len__(self) -> int:
        return len(self._kinds)

    def runs(self, rows: range) -> list[Run]:
        """Those of `rows`, counted from their start."""
        runs, start = [], 0
        for kind, members in groupby(self._kinds[rows.start : rows.stop]):
            stop = start + len(list(members))
            runs.append(Run(slice(start, stop), *kind))
            start = stop
        return runs

    def _add(self, positions: Tensor, level: Level, modalities: Sequence[int]) -> range:
        self._positions.append(positions)
        self._kinds += [(int(level), int(modality)) for modality in modalities]
        return range(len(self) - len(positions), len(self))

    def _add_video(self, start: float, frames: int, level: Level) -> range:
        # The first latent frame of each VAE chunk covers one frame and the others four.
        spans = torch.tensor([4 if index % CHUNK_LATENTS else 1 for index in range(frames)], dtype=torch.float64)
        positions = torch.cartesian_prod(start + TICKS_PER_FRAME * (spans.cumsum(0) - spans), self._down, self._across)
        return self._add(positions, level, [Modality.VIDEO] * len(positions))

    def _add_audio(self, start: float, frames: int, level: Level) -> range:
        # Left, then right, placed at the two edges of the picture.
        positions = torch.zeros(2, frames, 3, dtype=torch.float64)
        positions[..., 0] = start + torch.arange(frames, dtype=torch.float64)
        positions[..., 2] = self._across[[0, -1], None]
        return self._add(positions.flatten(0, 1), level, [Modality.AUDIO] * 2 * frames)


def _axis(side: int, square: float) -> Tensor:
    """Where the patches along one side sit, centred on a square of the frame's area."""
    extent, patches = side / square, side // PATCH
    return ((1 - extent) / 2 + torch.arange(patches, dtype=torch.float64) * (extent / patches)) * SPATIAL_SPAN
