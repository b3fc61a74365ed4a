"""Encoding a prompt and its conditions on the workers, with the text encoder and the VAEs."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..architecture import Part
from ..geometry import CHUNK_FRAMES, FPS, TAIL_FRAMES, ClipShape
from ..inputs.clips import FittedClip
from ..inputs.references import PreparedReference
from ..inputs.source import held
from ..media.images import cropped, rgb
from ..model.conditioning import Conditioning, KeyframeLatent, ReferenceLatent
from ..model.text_encoder.vision_inputs import SHOWN_FPS
from .stages import Stages

REMEMBERED_PROMPTS = 8
REMEMBERED_LATENTS = 16  # so that a new prompt does not encode its references again


class Encoder:
    """Turns a prompt and its conditions into a `Conditioning`. Recent results are cached, so do not modify one."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        # In both caches, the entry that was used last comes last.
        self._prompts: dict[tuple[object, ...], Conditioning] = {}
        self._latents: dict[object, Tensor] = {}

    def __call__(
        self,
        prompt: str,
        keyframes: dict[int, Tensor],
        references: Sequence[PreparedReference] = (),
        continuation: FittedClip | None = None,
    ) -> Conditioning:
        with self._stages.pool.stage("encode"):
            conditioning = self._conditioning(prompt, keyframes, references)
            if continuation is None:
                return conditioning
            # This is the guide that ComfyUI's Add Guide makes. As there, the text encoder does not see it.
            guide = KeyframeLatent(0, self.video_of(continuation), self.audio_of(continuation))
            return replace(conditioning, keyframes=(*conditioning.keyframes, guide))

    def video_of(self, clip: FittedClip) -> Tensor:
        """Return a clip's video latents at its new shape. Those that it has already are kept if they fit."""
        if clip.latents is None:
            assert clip.pixels is not None
            return self.media(clip.pixels if len(clip.pixels) > 1 else clip.pixels[0])
        if clip.first == 0 and clip.latents.video.shape[2:] == clip.shape.latent_size:
            return clip.latents.video
        return self.resized(clip.latents.video, clip.shape, clip.first)

    def audio_of(self, clip: FittedClip) -> Tensor | None:
        """Return a clip's audio latents, or None if it has no sound."""
        if clip.latents is not None:
            return clip.latents.audio if clip.latents.audio.numel() else None
        return None if clip.sound is None else self.media(clip.sound)

    def resized(self, video: Tensor, shape: ClipShape, first: int = 0) -> Tensor:
        """Decode video latents, fit their frames from `first` on to `shape`, and encode those."""

        def encode() -> Tensor:
            frames: list[Tensor] = []
            size = shape.width, shape.height
            self._stages.stream_video(video, lambda batch, done: frames.extend(cropped(rgb(x), size) for x in batch))
            return self._stages.encode_video(held(torch.stack(frames[first:]), shape.frames), any_length=True)

        return self._cached((_digest(video), shape.latent_size, first), encode)

    def video_mean(self, frames: Tensor) -> Tensor:
        """Return the mean of the posterior for frames [T, H, W, 3], which is what a ControlNet's hint is made of."""
        return self._cached((_digest(frames), "mean"), lambda: self._stages.encode_video(frames, mean=True))

    def media(self, x: Tensor) -> Tensor:
        """Return the latents of a waveform [2, N], a picture [H, W, 3] or a video [T, H, W, 3]."""
        return self._encode_media(x, _digest(x))

    def _conditioning(
        self, prompt: str, keyframes: dict[int, Tensor], references: Sequence[PreparedReference]
    ) -> Conditioning:
        media: list[Tensor | None] = [*keyframes.values()]
        for reference in references:
            media += [reference.pixels, reference.sound]
        digests = {id(x): _digest(x) for x in media}
        pieces = (x if isinstance(x, str) else _digest(x) for x in self._stages.read_prompt(prompt))
        key = tuple(pieces), *keyframes, *(digests[id(x)] for x in media)
        for part in (Part.TEXT_ENCODER, *{_vae_of(x) for x in media if x is not None}):
            self._stages.checkpoint.need(part)  # so that a missing file is reported before any work is done

        def latents_of(x: Tensor | None) -> Tensor | None:
            return None if x is None else self._encode_media(x, digests[id(x)])

        conditioning = self._prompts.pop(key, None)
        if conditioning is None:
            text, tags = self._stages.encode_prompt(prompt, shown_to_text_encoder(keyframes, references))
            conditioning = Conditioning(
                text,
                tags,
                keyframes=tuple(KeyframeLatent(frame, latents_of(pixels)) for frame, pixels in keyframes.items()),
                references=tuple(
                    ReferenceLatent(latents_of(reference.pixels), latents_of(reference.sound))
                    for reference in references
                ),
            )
        _remember(self._prompts, key, conditioning, REMEMBERED_PROMPTS)
        return conditioning

    def _encode_media(self, x: Tensor, digest: object) -> Tensor:
        if _vae_of(x) is Part.AUDIO_VAE:
            return self._cached(digest, lambda: self._stages.encode_audio(x))
        return self._cached(digest, lambda: self._stages.encode_video(x[None] if x.ndim == 3 else whole_chunks(x)))

    def _cached(self, key: object, encode: Callable[[], Tensor]) -> Tensor:
        if (latents := self._latents.pop(key, None)) is None:
            latents = encode()
        _remember(self._latents, key, latents, REMEMBERED_LATENTS)
        return latents


def _remember(cache: dict[Any, Any], key: object, value: object, limit: int) -> None:
    """Add an entry to a cache, and drop the oldest one if that takes it over `limit`."""
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _vae_of(x: Tensor) -> Part:
    return Part.AUDIO_VAE if x.ndim == 2 else Part.VIDEO_VAE


def _digest(x: Tensor | None) -> object:
    if x is None:
        return None
    return x.shape, hashlib.sha256(x.detach().cpu().contiguous().view(torch.uint8).numpy().data).digest()


def shown_to_text_encoder(keyframes: dict[int, Tensor], references: Sequence[PreparedReference]) -> list[Tensor | None]:
    """List what the text encoder sees, in the order of the labels. Audio gets only a label, and is listed as None."""
    # The Ref2VA model knows labels only for references. So when there are any, the text encoder does not see the
    # keyframes, which then condition the clip through their latents alone.
    if not references:
        return list(keyframes.values())
    shown: list[Tensor | None] = []
    for reference in references:
        if reference.sound is not None:
            shown.append(None)
        if (pixels := reference.pixels) is not None:
            shown.append(pixels if pixels.ndim == 3 else pixels[:: FPS // SHOWN_FPS])
    return shown


def whole_chunks(frames: Tensor) -> Tensor:
    """Cut a video to 17k+5 frames. As in the official pipeline, the VAE pads one of under 22 frames instead."""
    chunks = max(1, (len(frames) - TAIL_FRAMES) // CHUNK_FRAMES)
    return frames[: chunks * CHUNK_FRAMES + TAIL_FRAMES]
