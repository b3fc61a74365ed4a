"""The packed sequence, `[text | anchors | references | audio | video]`: each row's content, place and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate, groupby

import torch
from einops import rearrange
from torch import Tensor

from ..architecture import DiTConfig
from ..attention.vsa_tiles import Grid, Segment
from ..errors import H3Error
from ..fused.operands import Run
from ..geometry import CHUNK_LATENTS, MAX_ROWS, PATCH, ClipShape, Latents
from ..memory import chunks

TICKS_PER_FRAME = 5 / 3  # the rotary clock ticks once per audio latent: 40 Hz against 24 frames a second
SPATIAL_SPAN = 32  # rotary units across a square of the frame's area


class Modality(IntEnum):
    """Picks one of a block's three sets of modulation. The values are fixed by the checkpoint."""

    VIDEO = 0
    TEXT = 1
    AUDIO = 2


class Level(IntEnum):
    """Picks a row's time among those given for a step. Each distinct value of a mask adds one after these."""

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
class Cited:
    """A reference's clean latents, at a size of their own: a picture, a video with or without its sound, or sound."""

    video: Tensor | None = None
    audio: Tensor | None = None

    @property
    def is_video(self) -> bool:
        return self.video is not None and self.video.shape[2] > 1


@dataclass(frozen=True)
class Conditioning:
    text: Tensor  # [L, 5120]
    tags: Tensor  # [L] of Modality: the tokens of a picture count as video
    anchors: tuple[Anchor, ...] = ()
    video_anchor_time: float = 0.999  # 1 is clean; H3 was trained with a trace of noise on its keyframes
    audio_anchor_time: float = 1.0
    references: tuple[Cited, ...] = ()  # as clean as the anchors
    video_mask: Tensor | None = None  # for each of the clip's rows, its share of the stream's sigma
    audio_mask: Tensor | None = None

    def unmasked(self) -> "Conditioning":
        return replace(self, video_mask=None, audio_mask=None)

    def times(self, video_sigma: float, audio_sigma: float) -> tuple[float, ...]:
        """By level. An anchor is never noisier than its stream, and a masked row is no cleaner than an anchor."""
        video, audio = 1 - video_sigma, 1 - audio_sigma
        times = [video, audio, max(video, self.video_anchor_time), max(audio, self.audio_anchor_time)]
        for mask, sigma, cleanest in (
            (self.video_mask, video_sigma, max(video, Conditioning.video_anchor_time)),
            (self.audio_mask, audio_sigma, Conditioning.audio_anchor_time),
        ):
            times += [] if mask is None else [min(1 - share * sigma, cleanest) for share in mask.unique().tolist()]
        return tuple(times)

    def levels(self) -> list[Tensor | int]:
        """Of the clip's video rows and its audio rows."""
        found: list[Tensor | int] = []
        first = len(Level)
        for mask, level in ((self.video_mask, Level.VIDEO), (self.audio_mask, Level.AUDIO)):
            shares, which = ((), None) if mask is None else mask.unique(return_inverse=True)
            found.append(int(level) if which is None else first + which)
            first += len(shares)
        return found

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
            if not _sound(anchor, dit) or (
                anchor.video is not None and anchor.video.shape[3:] != shape.latent_size[1:]
            ):
                raise H3Error(
                    f"The keyframe at frame {anchor.frame} was not encoded for {shape}. Use the latent made with it."
                )
        for mask, rows in ((self.video_mask, shape.video_rows), (self.audio_mask, shape.audio_rows)):
            if mask is not None and mask.shape != (rows,):
                raise H3Error(f"The mask was not made for {shape}. Set it on the latent that is sampled.")
        for number, reference in enumerate(self.references, 1):
            if not _sound(reference, dit):
                raise H3Error(f"Reference {number} is not shaped like H3's latents. Encode it with H3's own VAEs.")
        if (rows := self.rows(shape)) > MAX_ROWS:
            raise H3Error(
                f"With its conditions, this clip has {rows:,} tokens, and the limit is {MAX_ROWS:,}. Use fewer or "
                "smaller references."
            )

    def segments(self, shape: ClipShape) -> list[Segment]:
        """The packed sequence in the pieces that sparse attention keeps apart. Videos are given by their grids."""
        anchored = sum(_rows(x) for anchor in self.anchors for x in (anchor.video, anchor.audio))
        found: list[Segment] = [len(self.text), anchored]
        for own in self.references:
            found += [
                _rows(own.audio),
                _grid(own.video.shape[2:]) if own.video is not None and own.is_video else _rows(own.video),
            ]
        return [*filter(None, found), shape.audio_rows, shape.grid]

    def rows(self, shape: ClipShape) -> int:
        """The length of the packed sequence."""
        return sum(own if isinstance(own, int) else math.prod(own) for own in self.segments(shape))


def _grid(size: Sequence[int]) -> Grid:
    return size[0], size[1] // PATCH, size[2] // PATCH


def _rows(latents: Tensor | None) -> int:
    return 0 if latents is None else math.prod(_grid(latents.shape[2:]) if latents.ndim == 5 else latents.shape[2:])


def _sound(latents: Anchor | Cited, dit: DiTConfig) -> bool:
    video, audio = latents.video, latents.audio
    if video is not None and (video.ndim != 5 or video.shape[:2] != (1, dit.video_channels) or not video.numel()):
        return False
    if video is not None and any(side % PATCH for side in video.shape[3:]):
        return False
    return audio is None or (audio.ndim == 4 and audio.shape[:3] == (1, dit.audio_channels, 2))


def _in_pairs(x: Tensor) -> Tensor:
    """Two neighbours across stay together, and moving them as one 8-byte value takes a sixth of the time."""
    flat = x.to("cpu", torch.float32).reshape(-1)
    flat = flat.clone() if flat.storage_offset() % 2 else flat
    return flat.view(torch.int64).view(*x.shape[:-1], -1)


def _apart(pairs: Tensor) -> Tensor:
    return pairs.reshape(-1).view(torch.float32).view(*pairs.shape[:-1], -1)


def video_to_rows(video: Tensor) -> Tensor:
    """In float32 on the host, like its inverse."""
    return _apart(rearrange(_in_pairs(video), "1 c t (h p) w -> (t h w) (c p)", p=PATCH))


def rows_to_video(rows: Tensor, height: int, width: int) -> Tensor:
    pairs = rearrange(_in_pairs(rows), "(t h w) (c p) -> 1 c t (h p) w", h=height // PATCH, w=width // PATCH, p=PATCH)
    return _apart(pairs)


def audio_to_rows(audio: Tensor) -> Tensor:
    return rearrange(audio, "1 c side t -> (side t) c")


def rows_to_audio(rows: Tensor) -> Tensor:
    return rearrange(rows, "(side t) c -> 1 c side t", side=2)


def latents_to_rows(latents: Latents) -> Latents:
    return Latents(video_to_rows(latents.video), audio_to_rows(latents.audio))


def rows_to_latents(video: Tensor, audio: Tensor, shape: ClipShape) -> Latents:
    """Copies."""
    latents = rows_to_video(video, *shape.latent_size[1:]), rows_to_audio(audio)
    return Latents(latents[0], latents[1].clone(memory_format=torch.contiguous_format))


def overlap(segment: range, rows: range) -> range:
    """The part of `segment` within `rows`, counted from the segment's start."""
    start, stop = (min(max(edge - segment.start, 0), len(segment)) for edge in (rows.start, rows.stop))
    return range(start, stop)


class Packing:
    """Every row of one run. Positions are float64, as in the official pipeline, and stay on the host."""

    def __init__(self, conditioning: Conditioning, shape: ClipShape) -> None:
        self._positions: list[Tensor] = []
        self._kinds: list[tuple[int, int]] = []
        self.anchors: list[tuple[range, Modality, Tensor]] = []  # and references
        self.segments, size = conditioning.segments(shape), shape.latent_size

        # Text takes one tick a token. Each reference follows for as long as it lasts, and then the clip's clock starts.
        text = torch.zeros(len(conditioning.tags), 3, dtype=torch.float64)
        text[:, 0] = torch.arange(len(text))
        self.text = self._add(text, Level.VIDEO, conditioning.tags.tolist())
        *starts, origin = accumulate(map(_ticks, conditioning.references), initial=float(len(text)))
        for anchor in conditioning.anchors:
            self._pin_video(origin + TICKS_PER_FRAME * anchor.frame, anchor.video)
            self._pin_audio(origin + TICKS_PER_FRAME * anchor.frame, anchor.audio, size)
        for start, reference in zip(starts, conditioning.references, strict=True):
            self._pin_audio(start, reference.audio, size if reference.video is None else reference.video.shape[2:])
            self._pin_video(start, reference.video)
        self.audio = self._add_audio(origin, shape.audio_frames, size, Level.AUDIO)
        self.video = self._add_video(origin, size, Level.VIDEO)
        self.levels = conditioning.levels()
        self.positions = torch.cat(self._positions)  # [rows, (t, h, w)]

    def __len__(self) -> int:
        return len(self._kinds)

    def runs(self, rows: range) -> list[Run]:
        """Those of `rows`, counted from their start."""
        runs, start = [], 0
        for kind, members in groupby(self._kinds[rows.start : min(rows.stop, self.audio.start)]):
            stop = start + len(list(members))
            runs.append(Run(slice(start, stop), *kind))
            start = stop
        streams = (self.audio, self.levels[1], Modality.AUDIO), (self.video, self.levels[0], Modality.VIDEO)
        for segment, levels, modality in streams:
            own = overlap(segment, rows)
            for part in chunks(len(own)) if own else ():
                level = levels if isinstance(levels, int) else levels[own.start : own.stop][part]
                runs.append(Run(slice(start + part.start, start + part.stop), level, int(modality)))
            start += len(own)
        return runs

    def _add(self, positions: Tensor, level: Level, modalities: Sequence[int]) -> range:
        self._positions.append(positions)
        self._kinds += [(int(level), int(modality)) for modality in modalities]
        return range(len(self) - len(positions), len(self))

    def _pin_video(self, start: float, latents: Tensor | None) -> None:
        if latents is not None:
            rows = self._add_video(start, latents.shape[2:], Level.VIDEO_ANCHOR)
            self.anchors.append((rows, Modality.VIDEO, video_to_rows(latents)))

    def _pin_audio(self, start: float, latents: Tensor | None, picture: Sequence[int]) -> None:
        if latents is not None:
            rows = self._add_audio(start, latents.shape[3], picture, Level.AUDIO_ANCHOR)
            self.anchors.append((rows, Modality.AUDIO, audio_to_rows(latents)))

    def _add_video(self, start: float, size: Sequence[int], level: Level) -> range:
        spans = _spans(size[0])
        positions = torch.cartesian_prod(start + TICKS_PER_FRAME * (spans.cumsum(0) - spans), *_axes(size))
        return self._add(positions, level, [Modality.VIDEO] * len(positions))

    def _add_audio(self, start: float, frames: int, picture: Sequence[int], level: Level) -> range:
        # Left, then right, placed at the two edges of the picture.
        positions = torch.zeros(2, frames, 3, dtype=torch.float64)
        positions[..., 0] = start + torch.arange(frames, dtype=torch.float64)
        positions[..., 2] = _axes(picture)[1][[0, -1], None]
        return self._add(positions.flatten(0, 1), level, [Modality.AUDIO] * 2 * frames)


def _spans(frames: int) -> Tensor:
    """The first latent frame of each VAE chunk covers one frame, and the others four."""
    return torch.tensor([4 if index % CHUNK_LATENTS else 1 for index in range(frames)], dtype=torch.float64)


def _ticks(reference: Cited) -> float:
    """A picture lasts one tick."""
    video, heard = reference.video, 0 if reference.audio is None else reference.audio.shape[3]
    if video is None:
        return heard
    return max(heard, TICKS_PER_FRAME * float(_spans(video.shape[2]).sum()) if reference.is_video else 1)


def _axes(size: Sequence[int]) -> list[Tensor]:
    """Where a frame's patches sit, down and across, centred on a square of its area."""
    found = []
    for side in size[1:]:
        extent, patches = side / math.sqrt(size[1] * size[2]), side // PATCH
        found.append(
            ((1 - extent) / 2 + torch.arange(patches, dtype=torch.float64) * (extent / patches)) * SPATIAL_SPAN
        )
    return found
