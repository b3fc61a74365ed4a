"""From a prompt and its conditions to what the transformer is conditioned on."""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from ..architecture import Part
from ..checkpoint.checkpoint import Checkpoint
from ..geometry import CHUNK_FRAMES, FPS, TAIL_FRAMES
from ..inputs.references import PreparedReference
from ..model.conditioning import Conditioning, KeyframeLatent, ReferenceLatent
from ..model.text_encoder.tokenizer import check_prompt
from ..model.text_encoder.vision_inputs import SHOWN_FPS
from ..pool.pool import Pool, Workers
from ..rpc import requests
from . import vae_calls
from .dit_run import finite
from .execution import ExecutionConfig

REMEMBERED_PROMPTS = 8
REMEMBERED_LATENTS = 16  # so that a new prompt does not encode its references again


class Encoder:
    """Recent results are remembered, so none may be modified."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, execution: ExecutionConfig) -> None:
        self._checkpoint, self._pool, self._execution = checkpoint, pool, execution
        self._prompts: dict[tuple[object, ...], Conditioning] = {}
        self._latents: dict[object, Tensor] = {}

    def __call__(
        self, prompt: str, keyframes: dict[int, Tensor], references: Sequence[PreparedReference] = ()
    ) -> Conditioning:
        with self._pool.stage("encode"):
            return self._conditioning(prompt, keyframes, references)

    def _conditioning(
        self, prompt: str, keyframes: dict[int, Tensor], references: Sequence[PreparedReference]
    ) -> Conditioning:
        media = [*keyframes.values(), *(x for own in references for x in (own.pixels, own.sound))]
        digests = {id(x): _digest(x) for x in media}
        key = check_prompt(prompt), *keyframes, *(digests[id(x)] for x in media)
        for part in (Part.TEXT_ENCODER, *{_vae_of(x) for x in media if x is not None}):
            self._checkpoint.need(part)
        if (conditioning := self._prompts.pop(key, None)) is None:
            # Ref2VA knows only references by label, so beside them keyframes are pinned but not shown.
            text, tags = self._text(prompt, _shown(references) if references else [*keyframes.values()])
            latents = {id(x): self._encoded(x, digests[id(x)]) for x in media if x is not None}
            keyframe_latents = tuple(KeyframeLatent(frame, latents[id(pixels)]) for frame, pixels in keyframes.items())
            cited = tuple(
                ReferenceLatent(latents.get(id(own.pixels)), latents.get(id(own.sound))) for own in references
            )
            conditioning = Conditioning(text, tags, keyframe_latents, references=cited)
        self._prompts = dict([*self._prompts.items(), (key, conditioning)][-REMEMBERED_PROMPTS:])
        return conditioning

    def _text(self, prompt: str, shown: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        encoder = self._checkpoint.need(Part.TEXT_ENCODER)

        def encode(workers: Workers) -> tuple[Tensor, Tensor]:
            self._execution.allot(workers)
            dtype = self._execution.precision(workers, encoder.dtype)
            tokenizer = str(self._checkpoint.tokenizer)
            return workers.group.call_first(
                requests.EncodeText(encoder.address, tokenizer, dtype, prompt, tuple(shown))
            )

        text, tags = self._pool.run_with_restarts(encode)
        return finite(text, "text encoder"), tags

    def _encoded(self, x: Tensor, digest: object) -> Tensor:
        if (latents := self._latents.pop(digest, None)) is None:
            vae = self._checkpoint.need(_vae_of(x))

            def encode(workers: Workers) -> Tensor:
                self._execution.allot(workers)
                if vae.part is Part.AUDIO_VAE:
                    return vae_calls.encode_audio(workers.group, vae.address, x)
                frames = x[None] if x.ndim == 3 else _whole_chunks(x)
                return vae_calls.encode_video(workers.group, vae, self._execution.decoder_precision(workers), frames)

            latents = self._pool.run_with_restarts(encode)
        self._latents = dict([*self._latents.items(), (digest, latents)][-REMEMBERED_LATENTS:])
        return latents


def _vae_of(x: Tensor) -> Part:
    return Part.AUDIO_VAE if x.ndim == 2 else Part.VIDEO_VAE


def _digest(x: Tensor | None) -> object:
    return None if x is None else (x.shape, hashlib.sha256(x.contiguous().numpy().data).digest())


def _shown(references: Sequence[PreparedReference]) -> list[Tensor | None]:
    shown: list[Tensor | None] = []
    for own in references:
        shown += [None] * (own.sound is not None)
        if own.pixels is not None:
            shown.append(own.pixels if own.pixels.ndim == 3 else own.pixels[:: FPS // SHOWN_FPS])
    return shown


def _whole_chunks(frames: Tensor) -> Tensor:
    """Cut to 17k+5 frames. As in the official pipeline, a video shorter than 22 is padded by the VAE instead."""
    return frames[: max(1, (len(frames) - TAIL_FRAMES) // CHUNK_FRAMES) * CHUNK_FRAMES + TAIL_FRAMES]
