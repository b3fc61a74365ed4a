"""The packed sequence, `[text | keyframes | references | audio | video]`, which the DiT attends over as a whole.

This module turns latents into tokens and back, and gives every token its RoPE position, modality and timestep index.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..geometry import CHUNK_LATENTS, PATCH, ClipShape, Latents, token_grid
from ..ops.adaln_index import AdaLNRun
from ..runtime.memory import chunks
from .conditioning import Conditioning, Modality, ReferenceLatent, TimestepIndex

# RoPE's time axis counts in "ticks", one for each audio latent: 40 a second, against 24 video frames.
TICKS_PER_FRAME = 5 / 3
SPATIAL_SPAN = 32  # RoPE positions along one side of a square that has the frame's area


def _as_pairs(x: Tensor) -> Tensor:
    """View every two float32 neighbours along the last dimension as one int64.

    A patch is two latents wide, so they never part, and moving them as one 8-byte value takes a sixth of the time.
    """
    flat = x.to("cpu", torch.float32).reshape(-1)
    if flat.storage_offset() % 2:  # an int64 must start at a multiple of 8 bytes
        flat = flat.clone()
    return flat.view(torch.int64).view(*x.shape[:-1], -1)


def _from_pairs(pairs: Tensor) -> Tensor:
    return pairs.reshape(-1).view(torch.float32).view(*pairs.shape[:-1], -1)


def _pad_to_patches(x: Tensor, circular: bool) -> Tensor:
    """Give an odd height or width of [..., h, w] one more row or column: a copy of the first, or else of the last."""
    for dim in (-2, -1):
        if x.shape[dim] % PATCH:
            x = torch.cat((x, x.narrow(dim, 0 if circular else -1, 1)), dim)
    return x


def pad_mask(mask: Tensor) -> Tensor:
    """Extend a mask over video latents, [..., h, w], to whole patches by repeating its edge."""
    return _pad_to_patches(mask, circular=False)


def video_to_tokens(video: Tensor) -> Tensor:
    """Patchify video latents: [1, C, T, h, w] -> [T × h/2 × w/2, 4C], in float32 on the host.

    An odd side is padded circularly, as in ComfyUI.
    """
    pairs = _as_pairs(_pad_to_patches(video, circular=True))
    return _from_pairs(rearrange(pairs, "1 c t (h p) w -> (t h w) (c p)", p=PATCH))


def tokens_to_video(tokens: Tensor, height: int, width: int) -> Tensor:
    """Undo `video_to_tokens`, also in float32 on the host. `height` and `width` count latents."""
    _, down, across = token_grid((1, height, width))
    pairs = rearrange(_as_pairs(tokens), "(t h w) (c p) -> 1 c t (h p) w", h=down, w=across, p=PATCH)
    return _from_pairs(pairs)[..., :height, :width].contiguous()


def with_fresh_padding(tokens: Latents, shape: ClipShape) -> Latents:
    """Pad the tokens of a clip with an odd side again. A sampler that steps on tokens has moved their padding too."""
    _, height, width = shape.latent_size
    if height % PATCH == 0 and width % PATCH == 0:
        return tokens
    return Latents(video_to_tokens(tokens_to_video(tokens.video, height, width)), tokens.audio)


def audio_to_tokens(audio: Tensor) -> Tensor:
    """Flatten audio latents: [1, C, 2, A] -> [2A, C], with the whole left channel before the right."""
    return rearrange(audio, "1 c side t -> (side t) c")


def tokens_to_audio(tokens: Tensor) -> Tensor:
    return rearrange(tokens, "(side t) c -> 1 c side t", side=2)


def latents_to_tokens(latents: Latents) -> Latents:
    return Latents(video_to_tokens(latents.video), audio_to_tokens(latents.audio))


def tokens_to_latents(video: Tensor, audio: Tensor, shape: ClipShape) -> Latents:
    """Undo `latents_to_tokens`. The result is a copy, so the tokens may be overwritten afterwards."""
    return Latents(
        tokens_to_video(video, *shape.latent_size[1:]),
        tokens_to_audio(audio).clone(memory_format=torch.contiguous_format),
    )


def overlap(segment: range, tokens: range) -> range:
    """Return the part of `segment` that lies within `tokens`, counted from the segment's start."""
    start, stop = (min(max(edge - segment.start, 0), len(segment)) for edge in (tokens.start, tokens.stop))
    return range(start, stop)


class PackedCondition(NamedTuple):
    """The video or the audio of one keyframe or reference."""

    tokens: range  # its place in the packed sequence
    modality: Modality
    values: Tensor  # [tokens, channels]


class Packing:
    """The layout of one run's packed sequence.

    `text`, `audio` and `video` are ranges of its tokens. `positions` holds every token's RoPE position; they are
    float64, as in the official pipeline, and stay on the host.
    """

    def __init__(self, conditioning: Conditioning, shape: ClipShape) -> None:
        self._positions: list[Tensor] = []
        self._adaln_keys: list[tuple[int, int]] = []  # each token's timestep index and modality
        self._timestep_indices = conditioning.timestep_indices()
        self.conditions: list[PackedCondition] = []
        self.segments = conditioning.segments(shape)
        clip_size = shape.latent_size

        # On RoPE's time axis, each text token takes one tick. The references follow one another, each for as long as
        # it lasts, and then the clip starts. A keyframe shares the time of the frame that it stands for.
        text_positions = torch.zeros(len(conditioning.tags), 3, dtype=torch.float64)
        text_positions[:, 0] = torch.arange(len(text_positions))
        self.text = self._add(text_positions, TimestepIndex.VIDEO, conditioning.tags.tolist())
        durations = map(_duration_in_ticks, conditioning.references)
        *reference_starts, clip_start = accumulate(durations, initial=float(len(self.text)))
        for keyframe in conditioning.keyframes:
            start = clip_start + TICKS_PER_FRAME * keyframe.frame
            self._add_video_condition(start, keyframe.video)
            self._add_audio_condition(start, keyframe.audio, clip_size)
        for start, reference in zip(reference_starts, conditioning.references, strict=True):
            video_size = clip_size if reference.video is None else reference.video.shape[2:]
            self._add_audio_condition(start, reference.audio, video_size)
            self._add_video_condition(start, reference.video)
        self.audio = self._add_audio(clip_start, shape.audio_frames, clip_size, TimestepIndex.AUDIO)
        self.video = self._add_video(clip_start, clip_size, TimestepIndex.VIDEO)
        self.positions = torch.cat(self._positions)  # [tokens, (t, h, w)]

    def __len__(self) -> int:
        return len(self._adaln_keys)

    def runs(self, tokens: range) -> list[AdaLNRun]:
        """Group `tokens` into runs that share their AdaLN modulation. The runs count from the first of `tokens`."""
        runs = []
        start = 0
        text_and_conditions = self._adaln_keys[tokens.start : min(tokens.stop, self.audio.start)]
        for key, members in groupby(text_and_conditions):
            stop = start + len(list(members))
            runs.append(AdaLNRun(slice(start, stop), *key))
            start = stop
        for segment, modality in ((self.audio, Modality.AUDIO), (self.video, Modality.VIDEO)):
            local = overlap(segment, tokens)
            if not local:
                continue
            indices = self._timestep_indices[modality]
            for chunk in chunks(len(local)):
                index = indices if isinstance(indices, int) else indices[local.start : local.stop][chunk]
                runs.append(AdaLNRun(slice(start + chunk.start, start + chunk.stop), index, int(modality)))
            start += len(local)
        return runs

    def _add(self, positions: Tensor, timestep_index: TimestepIndex, modalities: Sequence[int]) -> range:
        """Append tokens to the sequence, and return their range."""
        self._positions.append(positions)
        self._adaln_keys += [(int(timestep_index), int(modality)) for modality in modalities]
        return range(len(self) - len(positions), len(self))

    def _add_video_condition(self, start: float, latents: Tensor | None) -> None:
        if latents is not None:
            tokens = self._add_video(start, latents.shape[2:], TimestepIndex.VIDEO_CONDITION)
            self.conditions.append(PackedCondition(tokens, Modality.VIDEO, video_to_tokens(latents)))

    def _add_audio_condition(self, start: float, latents: Tensor | None, video_size: Sequence[int]) -> None:
        if latents is not None:
            tokens = self._add_audio(start, latents.shape[3], video_size, TimestepIndex.AUDIO_CONDITION)
            self.conditions.append(PackedCondition(tokens, Modality.AUDIO, audio_to_tokens(latents)))

    def _add_video(self, start: float, size: Sequence[int], timestep_index: TimestepIndex) -> range:
        """Append video latents of `size`, (T, h, w), that begin at the tick `start`."""
        covered = _frames_covered(size[0])
        first_frames = covered.cumsum(0) - covered
        positions = torch.cartesian_prod(start + TICKS_PER_FRAME * first_frames, *_spatial_positions(size))
        return self._add(positions, timestep_index, [Modality.VIDEO] * len(positions))

    def _add_audio(self, start: float, frames: int, video_size: Sequence[int], timestep_index: TimestepIndex) -> range:
        """Append the left channel and then the right, placed at the left and right edges of the video."""
        _, across = _spatial_positions(video_size)
        positions = torch.zeros(2, frames, 3, dtype=torch.float64)
        positions[..., 0] = start + torch.arange(frames, dtype=torch.float64)
        positions[0, :, 2] = across[0]
        positions[1, :, 2] = across[-1]
        return self._add(positions.flatten(0, 1), timestep_index, [Modality.AUDIO] * 2 * frames)


def _frames_covered(latent_frames: int) -> Tensor:
    """Return how many video frames each latent frame stands for: one for the first of a VAE chunk, else four."""
    return torch.tensor([4 if index % CHUNK_LATENTS else 1 for index in range(latent_frames)], dtype=torch.float64)


def _duration_in_ticks(reference: ReferenceLatent) -> float:
    audio_ticks = 0 if reference.audio is None else reference.audio.shape[3]
    if reference.video is None:
        return audio_ticks
    if not reference.is_video:  # a picture lasts one tick
        return max(audio_ticks, 1)
    return max(audio_ticks, TICKS_PER_FRAME * float(_frames_covered(reference.video.shape[2]).sum()))


def _spatial_positions(size: Sequence[int]) -> list[Tensor]:
    """Return the RoPE positions of a frame's patches, down and across. The frame is centred on a square of its area."""
    _, down, across = token_grid(size)
    axes = []
    for patches in (down, across):
        extent = patches / math.sqrt(down * across)  # in sides of that square
        offsets = torch.arange(patches, dtype=torch.float64) * (extent / patches)
        axes.append(((1 - extent) / 2 + offsets) * SPATIAL_SPAN)
    return axes
