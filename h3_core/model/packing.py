"""The packed sequence, `[text | anchors | references | audio | video]`: each token's content, place and noise."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from einops import rearrange
from torch import Tensor

from ..geometry import CHUNK_LATENTS, PATCH, ClipShape, Latents
from ..ops.adaln_index import AdaLNRun
from ..runtime.memory import chunks
from .conditioning import Conditioning, Modality, ReferenceLatent, TimestepIndex

TICKS_PER_FRAME = 5 / 3  # the rotary clock ticks once per audio latent: 40 Hz against 24 frames a second
SPATIAL_SPAN = 32  # rotary units across a square of the frame's area


def _in_pairs(x: Tensor) -> Tensor:
    """Two neighbours across stay together, and moving them as one 8-byte value takes a sixth of the time."""
    flat = x.to("cpu", torch.float32).reshape(-1)
    flat = flat.clone() if flat.storage_offset() % 2 else flat
    return flat.view(torch.int64).view(*x.shape[:-1], -1)


def _apart(pairs: Tensor) -> Tensor:
    return pairs.reshape(-1).view(torch.float32).view(*pairs.shape[:-1], -1)


def video_to_tokens(video: Tensor) -> Tensor:
    """In float32 on the host, like its inverse."""
    return _apart(rearrange(_in_pairs(video), "1 c t (h p) w -> (t h w) (c p)", p=PATCH))


def tokens_to_video(tokens: Tensor, height: int, width: int) -> Tensor:
    pairs = rearrange(_in_pairs(tokens), "(t h w) (c p) -> 1 c t (h p) w", h=height // PATCH, w=width // PATCH, p=PATCH)
    return _apart(pairs)


def audio_to_tokens(audio: Tensor) -> Tensor:
    return rearrange(audio, "1 c side t -> (side t) c")


def tokens_to_audio(tokens: Tensor) -> Tensor:
    return rearrange(tokens, "(side t) c -> 1 c side t", side=2)


def latents_to_tokens(latents: Latents) -> Latents:
    return Latents(video_to_tokens(latents.video), audio_to_tokens(latents.audio))


def tokens_to_latents(video: Tensor, audio: Tensor, shape: ClipShape) -> Latents:
    """Copies."""
    latents = tokens_to_video(video, *shape.latent_size[1:]), tokens_to_audio(audio)
    return Latents(latents[0], latents[1].clone(memory_format=torch.contiguous_format))


def overlap(segment: range, tokens: range) -> range:
    """The part of `segment` within `tokens`, counted from the segment's start."""
    start, stop = (min(max(edge - segment.start, 0), len(segment)) for edge in (tokens.start, tokens.stop))
    return range(start, stop)


class Packing:
    """Every token of one run. Positions are float64, as in the official pipeline, and stay on the host."""

    def __init__(self, conditioning: Conditioning, shape: ClipShape) -> None:
        self._positions: list[Tensor] = []
        self._kinds: list[tuple[int, int]] = []
        self.anchors: list[tuple[range, Modality, Tensor]] = []  # and references
        self.segments, size = conditioning.segments(shape), shape.latent_size

        # Text takes one tick a token. Each reference follows for as long as it lasts, and then the clip's clock starts.
        text = torch.zeros(len(conditioning.tags), 3, dtype=torch.float64)
        text[:, 0] = torch.arange(len(text))
        self.text = self._add(text, TimestepIndex.VIDEO, conditioning.tags.tolist())
        *starts, origin = accumulate(map(_ticks, conditioning.references), initial=float(len(text)))
        for anchor in conditioning.anchors:
            self._pin_video(origin + TICKS_PER_FRAME * anchor.frame, anchor.video)
            self._pin_audio(origin + TICKS_PER_FRAME * anchor.frame, anchor.audio, size)
        for start, reference in zip(starts, conditioning.references, strict=True):
            self._pin_audio(start, reference.audio, size if reference.video is None else reference.video.shape[2:])
            self._pin_video(start, reference.video)
        self.audio = self._add_audio(origin, shape.audio_frames, size, TimestepIndex.AUDIO)
        self.video = self._add_video(origin, size, TimestepIndex.VIDEO)
        self.levels = conditioning.levels()
        self.positions = torch.cat(self._positions)  # [tokens, (t, h, w)]

    def __len__(self) -> int:
        return len(self._kinds)

    def runs(self, tokens: range) -> list[AdaLNRun]:
        """Those of `tokens`, counted from their start."""
        runs, start = [], 0
        for kind, members in groupby(self._kinds[tokens.start : min(tokens.stop, self.audio.start)]):
            stop = start + len(list(members))
            runs.append(AdaLNRun(slice(start, stop), *kind))
            start = stop
        streams = (self.audio, self.levels[1], Modality.AUDIO), (self.video, self.levels[0], Modality.VIDEO)
        for segment, levels, modality in streams:
            own = overlap(segment, tokens)
            for part in chunks(len(own)) if own else ():
                level = levels if isinstance(levels, int) else levels[own.start : own.stop][part]
                runs.append(AdaLNRun(slice(start + part.start, start + part.stop), level, int(modality)))
            start += len(own)
        return runs

    def _add(self, positions: Tensor, level: TimestepIndex, modalities: Sequence[int]) -> range:
        self._positions.append(positions)
        self._kinds += [(int(level), int(modality)) for modality in modalities]
        return range(len(self) - len(positions), len(self))

    def _pin_video(self, start: float, latents: Tensor | None) -> None:
        if latents is not None:
            tokens = self._add_video(start, latents.shape[2:], TimestepIndex.VIDEO_ANCHOR)
            self.anchors.append((tokens, Modality.VIDEO, video_to_tokens(latents)))

    def _pin_audio(self, start: float, latents: Tensor | None, picture: Sequence[int]) -> None:
        if latents is not None:
            tokens = self._add_audio(start, latents.shape[3], picture, TimestepIndex.AUDIO_ANCHOR)
            self.anchors.append((tokens, Modality.AUDIO, audio_to_tokens(latents)))

    def _add_video(self, start: float, size: Sequence[int], level: TimestepIndex) -> range:
        spans = _spans(size[0])
        positions = torch.cartesian_prod(start + TICKS_PER_FRAME * (spans.cumsum(0) - spans), *_axes(size))
        return self._add(positions, level, [Modality.VIDEO] * len(positions))

    def _add_audio(self, start: float, frames: int, picture: Sequence[int], level: TimestepIndex) -> range:
        # Left, then right, placed at the two edges of the picture.
        positions = torch.zeros(2, frames, 3, dtype=torch.float64)
        positions[..., 0] = start + torch.arange(frames, dtype=torch.float64)
        positions[..., 2] = _axes(picture)[1][[0, -1], None]
        return self._add(positions.flatten(0, 1), level, [Modality.AUDIO] * 2 * frames)


def _spans(frames: int) -> Tensor:
    """The first latent frame of each VAE chunk covers one frame, and the others four."""
    return torch.tensor([4 if index % CHUNK_LATENTS else 1 for index in range(frames)], dtype=torch.float64)


def _ticks(reference: ReferenceLatent) -> float:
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
