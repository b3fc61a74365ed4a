"""What the DiT is conditioned on: text states, keyframe and reference latents, and inpainting masks."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor

from ..architecture import DiTConfig
from ..attention.pattern import Segment
from ..errors import H3Error
from ..geometry import MAX_FRAMES, MAX_TOKENS, PIXELS_PER_LATENT, ClipShape, token_grid


class Modality(IntEnum):
    """What a token carries, which picks one of a block's three sets of modulation. The checkpoint fixes the values."""

    VIDEO = 0
    TEXT = 1
    AUDIO = 2


class TimestepIndex(IntEnum):
    """Which of a step's timesteps a token takes. Each distinct value of a mask adds one more index after these."""

    VIDEO = 0  # text tokens take it too
    AUDIO = 1
    VIDEO_CONDITION = 2  # for keyframes and references
    AUDIO_CONDITION = 3


@dataclass(frozen=True)
class KeyframeLatent:
    """Clean latents that the clip must show from `frame` on: a picture, a short video, audio, or video with audio."""

    frame: float  # in one of ComfyUI's context windows, it may be fractional or lie before the window
    video: Tensor | None = None  # [1, 24, T, h, w]
    audio: Tensor | None = None  # [1, 32, 2, A]


@dataclass(frozen=True)
class ReferenceLatent:
    """A reference's clean latents: a picture, a video with or without audio, or audio. Any size will do."""

    video: Tensor | None = None
    audio: Tensor | None = None

    @property
    def is_video(self) -> bool:
        return self.video is not None and self.video.shape[2] > 1


@dataclass(frozen=True)
class Conditioning:
    """Everything that the DiT reads besides the noisy latents. Keyframes and references together are "conditions".

    A timestep is `1 − sigma`, so 1 is clean.
    """

    text: Tensor  # [L, 5120]
    tags: Tensor  # [L], each text token's Modality. Those that stand for a picture count as video.
    keyframes: tuple[KeyframeLatent, ...] = ()
    video_condition_timestep: float = 0.999  # H3 was trained with a trace of noise on its keyframes
    audio_condition_timestep: float = 1.0
    references: tuple[ReferenceLatent, ...] = ()
    # For each of the clip's tokens, the fraction of its stream's sigma that it is noised to.
    video_mask: Tensor | None = None
    audio_mask: Tensor | None = None

    def unmasked(self) -> "Conditioning":
        return replace(self, video_mask=None, audio_mask=None)

    def timesteps(self, video_sigma: float, audio_sigma: float) -> tuple[float, ...]:
        """Return one step's timesteps, in the order of their indices.

        A condition is never noisier than its stream, and a masked token is no cleaner than a condition is by default.
        """
        video = 1 - video_sigma
        audio = 1 - audio_sigma
        timesteps = [video, audio, max(video, self.video_condition_timestep), max(audio, self.audio_condition_timestep)]
        for mask, sigma, cleanest in (
            (self.video_mask, video_sigma, max(video, Conditioning.video_condition_timestep)),
            (self.audio_mask, audio_sigma, Conditioning.audio_condition_timestep),
        ):
            if mask is not None:
                timesteps += [min(1 - fraction * sigma, cleanest) for fraction in mask.unique().tolist()]
        return tuple(timesteps)

    def timestep_indices(self) -> dict[Modality, Tensor | int]:
        """Return the timestep index of the clip's video and audio: one for the stream, or under a mask one a token."""
        indices: dict[Modality, Tensor | int] = {}
        next_free = len(TimestepIndex)
        for modality, mask, unmasked_index in (
            (Modality.VIDEO, self.video_mask, TimestepIndex.VIDEO),
            (Modality.AUDIO, self.audio_mask, TimestepIndex.AUDIO),
        ):
            if mask is None:
                indices[modality] = int(unmasked_index)
            else:
                fractions, fraction_of_token = mask.unique(return_inverse=True)
                indices[modality] = next_free + fraction_of_token
                next_free += len(fractions)
        return indices

    def check(self, dit: DiTConfig, shape: ClipShape) -> None:
        """Raise an H3Error unless this conditioning suits the DiT and the clip. It may come from third-party nodes."""
        if self.text.ndim != 2 or not len(self.text) or self.text.shape[1] != dit.text_dim:
            raise H3Error(
                f"The conditioning is shaped {list(self.text.shape)}, but this transformer takes [tokens, "
                f"{dit.text_dim}]. Encode the prompt with H3's own text encoder."
            )
        if self.tags.shape != self.text.shape[:1] or not set(self.tags.tolist()) <= set(Modality):
            raise H3Error("The conditioning's token tags do not match its tokens. Use it as H3's text encoder made it.")
        for keyframe in self.keyframes:
            _check_keyframe(keyframe, dit, shape)
        for mask, tokens in ((self.video_mask, shape.video_tokens), (self.audio_mask, shape.audio_tokens)):
            if mask is not None and mask.shape != (tokens,):
                raise H3Error(f"The mask was not made for {shape}. Set it on the latent that is sampled.")
        for number, reference in enumerate(self.references, 1):
            if not _has_valid_shapes(reference, dit):
                raise H3Error(f"Reference {number} is not shaped like H3's latents. Encode it with H3's own VAEs.")
        if (tokens := self.tokens(shape)) > MAX_TOKENS:
            raise H3Error(
                f"With its conditions, this clip has {tokens:,} tokens, and the limit is {MAX_TOKENS:,}. Use fewer or "
                "smaller references."
            )

    def segments(self, shape: ClipShape) -> list[Segment]:
        """Split the packed sequence into the pieces that sparse attention keeps apart.

        A video is given as its grid of tokens, and anything else as a number of tokens. Empty pieces are left out.
        """
        keyframe_tokens = sum(
            _token_count(keyframe.video) + _token_count(keyframe.audio) for keyframe in self.keyframes
        )
        segments: list[Segment] = [len(self.text), keyframe_tokens]
        for reference in self.references:
            segments.append(_token_count(reference.audio))
            if reference.video is not None and reference.is_video:
                segments.append(token_grid(reference.video.shape[2:]))
            else:
                segments.append(_token_count(reference.video))
        return [segment for segment in segments if segment] + [shape.audio_tokens, shape.grid]

    def tokens(self, shape: ClipShape) -> int:
        """Return the length of the packed sequence."""
        return sum(segment if isinstance(segment, int) else math.prod(segment) for segment in self.segments(shape))


def _check_keyframe(keyframe: KeyframeLatent, dit: DiTConfig, shape: ClipShape) -> None:
    if not -MAX_FRAMES <= keyframe.frame < shape.frames:
        raise H3Error(
            f"A keyframe is at frame {keyframe.frame:g}, outside a clip of {shape}, whose last is frame "
            f"{shape.frames - 1}. Use the latent made with it."
        )
    name = f"The keyframe at frame {keyframe.frame:g}"
    if not _has_valid_shapes(keyframe, dit):
        raise H3Error(f"{name} is not shaped like H3's latents. Encode it with H3's own VAEs.")
    if keyframe.video is not None and token_grid(keyframe.video.shape[2:])[1:] != shape.grid[1:]:
        height, width = (side * PIXELS_PER_LATENT for side in keyframe.video.shape[3:])
        raise H3Error(f"{name} was not encoded for {shape}, but for {width}x{height}. Use the latent made with it.")


def _token_count(latents: Tensor | None) -> int:
    """Count the tokens of video latents [1, C, T, h, w] or of audio latents [1, C, 2, A]."""
    if latents is None:
        return 0
    return math.prod(token_grid(latents.shape[2:]) if latents.ndim == 5 else latents.shape[2:])


def _has_valid_shapes(latents: KeyframeLatent | ReferenceLatent, dit: DiTConfig) -> bool:
    video, audio = latents.video, latents.audio
    if video is not None and (video.ndim != 5 or video.shape[:2] != (1, dit.video_channels) or not video.numel()):
        return False
    return audio is None or (audio.ndim == 4 and audio.shape[:3] == (1, dit.audio_channels, 2))
