"""What the DiT is conditioned on: text states, keyframe and reference latents, and inpainting masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor

from ..architecture import DiTConfig
from ..attention.sparse.vsa_tiles import Grid, Segment
from ..errors import H3Error
from ..geometry import MAX_TOKENS, PATCH, ClipShape


class Modality(IntEnum):
    """Picks one of a block's three sets of modulation. The values are fixed by the checkpoint."""

    VIDEO = 0
    TEXT = 1
    AUDIO = 2


class TimestepIndex(IntEnum):
    """Picks a token's time among those given for a step. Each distinct value of a mask adds one after these."""

    VIDEO = 0  # text follows it
    AUDIO = 1
    VIDEO_ANCHOR = 2
    AUDIO_ANCHOR = 3


@dataclass(frozen=True)
class KeyframeLatent:
    """Clean latents pinned to the clip from a frame on: a keyframe, a short clip, sound, or both."""

    frame: int
    video: Tensor | None = None  # [1, 24, T, h, w]
    audio: Tensor | None = None  # [1, 32, 2, A]


@dataclass(frozen=True)
class ReferenceLatent:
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
    anchors: tuple[KeyframeLatent, ...] = ()
    video_anchor_time: float = 0.999  # 1 is clean; H3 was trained with a trace of noise on its keyframes
    audio_anchor_time: float = 1.0
    references: tuple[ReferenceLatent, ...] = ()  # as clean as the anchors
    video_mask: Tensor | None = None  # for each of the clip's tokens, its share of the stream's sigma
    audio_mask: Tensor | None = None

    def unmasked(self) -> "Conditioning":
        return replace(self, video_mask=None, audio_mask=None)

    def times(self, video_sigma: float, audio_sigma: float) -> tuple[float, ...]:
        """By level. An anchor is never noisier than its stream, and a masked token is no cleaner than an anchor."""
        video, audio = 1 - video_sigma, 1 - audio_sigma
        times = [video, audio, max(video, self.video_anchor_time), max(audio, self.audio_anchor_time)]
        for mask, sigma, cleanest in (
            (self.video_mask, video_sigma, max(video, Conditioning.video_anchor_time)),
            (self.audio_mask, audio_sigma, Conditioning.audio_anchor_time),
        ):
            times += [] if mask is None else [min(1 - share * sigma, cleanest) for share in mask.unique().tolist()]
        return tuple(times)

    def levels(self) -> list[Tensor | int]:
        """Of the clip's video tokens and its audio tokens."""
        found: list[Tensor | int] = []
        first = len(TimestepIndex)
        for mask, level in ((self.video_mask, TimestepIndex.VIDEO), (self.audio_mask, TimestepIndex.AUDIO)):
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
        for mask, tokens in ((self.video_mask, shape.video_tokens), (self.audio_mask, shape.audio_tokens)):
            if mask is not None and mask.shape != (tokens,):
                raise H3Error(f"The mask was not made for {shape}. Set it on the latent that is sampled.")
        for number, reference in enumerate(self.references, 1):
            if not _sound(reference, dit):
                raise H3Error(f"Reference {number} is not shaped like H3's latents. Encode it with H3's own VAEs.")
        if (tokens := self.tokens(shape)) > MAX_TOKENS:
            raise H3Error(
                f"With its conditions, this clip has {tokens:,} tokens, and the limit is {MAX_TOKENS:,}. Use fewer or "
                "smaller references."
            )

    def segments(self, shape: ClipShape) -> list[Segment]:
        """The packed sequence in the pieces that sparse attention keeps apart. Videos are given by their grids."""
        anchored = sum(_tokens(x) for anchor in self.anchors for x in (anchor.video, anchor.audio))
        found: list[Segment] = [len(self.text), anchored]
        for own in self.references:
            found += [
                _tokens(own.audio),
                _grid(own.video.shape[2:]) if own.video is not None and own.is_video else _tokens(own.video),
            ]
        return [*filter(None, found), shape.audio_tokens, shape.grid]

    def tokens(self, shape: ClipShape) -> int:
        """The length of the packed sequence."""
        return sum(own if isinstance(own, int) else math.prod(own) for own in self.segments(shape))


def _grid(size: Sequence[int]) -> Grid:
    return size[0], size[1] // PATCH, size[2] // PATCH


def _tokens(latents: Tensor | None) -> int:
    return 0 if latents is None else math.prod(_grid(latents.shape[2:]) if latents.ndim == 5 else latents.shape[2:])


def _sound(latents: KeyframeLatent | ReferenceLatent, dit: DiTConfig) -> bool:
    video, audio = latents.video, latents.audio
    if video is not None and (video.ndim != 5 or video.shape[:2] != (1, dit.video_channels) or not video.numel()):
        return False
    if video is not None and any(side % PATCH for side in video.shape[3:]):
        return False
    return audio is None or (audio.ndim == 4 and audio.shape[:3] == (1, dit.audio_channels, 2))
