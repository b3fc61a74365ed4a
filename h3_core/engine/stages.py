"""The text encoder and the two VAEs, one call for each direction. Each needs only its own network's file."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from ..architecture import AudioVAEConfig, Part, VideoVAEConfig
from ..checkpoint.checkpoint import Checkpoint
from ..errors import H3Error
from ..geometry import CHUNK_FRAMES, CHUNK_LATENTS, PIXELS_PER_LATENT, TAIL_FRAMES, TAIL_LATENTS, ClipShape
from ..model.text_encoder.tokenizer import check_prompt
from ..pool.pool import Pool, Workers
from ..rpc import requests
from . import vae_calls
from .dit_run import finite
from .execution import ExecutionConfig

T = TypeVar("T")


class Stages:
    """The stages around sampling. Each starts the pool if need be, and survives the loss of a worker."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, execution: ExecutionConfig) -> None:
        self.checkpoint = checkpoint
        self.pool = pool
        self.execution = execution

    def encode_prompt(self, prompt: str, shown: Sequence[Tensor | None] = ()) -> tuple[Tensor, Tensor]:
        """Return the text encoder's states [tokens, 5120], and each token's modality.

        `shown` precedes the prompt: uint8 pictures [H, W, 3], videos [T, H, W, 3] at two frames a second, and None for
        a sound, of which the encoder sees only the label.
        """
        check_prompt(prompt)
        for pixels in shown:
            if pixels is not None and not (_is_rgb(pixels, axes=3) or _is_rgb(pixels, axes=4)):
                raise _wrong("What the prompt is shown", pixels, "uint8 [H, W, 3] or [T, H, W, 3], or None")
        encoder = self.checkpoint.need(Part.TEXT_ENCODER)

        def encode(workers: Workers) -> tuple[Tensor, Tensor]:
            dtype = self.execution.precision(workers, encoder.dtype)
            request = requests.EncodeText(encoder.address, str(self.checkpoint.tokenizer), dtype, prompt, tuple(shown))
            return workers.group.call_first(request)

        states, modalities = self._run("encode", encode)
        return finite(states, "text encoder"), modalities

    def encode_video(self, frames: Tensor) -> Tensor:
        """Encode uint8 frames [T, H, W, 3] to latents [1, 24, t, H/16, W/16]. T is 1 or 17k+5."""
        fits = _is_rgb(frames, axes=4) and not any(side % PIXELS_PER_LATENT for side in frames.shape[1:3])
        # As in the official pipeline, the VAE pads a video that is shorter than one chunk with its tail.
        if not fits or (len(frames) > CHUNK_FRAMES + TAIL_FRAMES and len(frames) % CHUNK_FRAMES != TAIL_FRAMES):
            raise _wrong("The video", frames, "uint8 [T, H, W, 3] with 1 or 17k+5 frames and sides that divide by 16")
        vae = self.checkpoint.need(Part.VIDEO_VAE)

        def encode(workers: Workers) -> Tensor:
            return vae_calls.encode_video(workers.group, vae, self.execution.decoder_precision(workers), frames.cpu())

        return self._run("encode", encode)

    def encode_audio(self, waveform: Tensor) -> Tensor:
        """Encode stereo [2, N] in -1..1 at 32 kHz to latents [1, 32, 2, A]."""
        if not (_is_float(waveform, axes=2) and len(waveform) == 2):
            raise _wrong("The waveform", waveform, "floating-point [2, samples]")
        vae = self.checkpoint.need(Part.AUDIO_VAE).address
        return self._run("encode", lambda workers: vae_calls.encode_audio(workers.group, vae, _on_host(waveform)))

    def decode_video(self, latents: Tensor, on_frames: Callable[[Tensor, int], object] | None = None) -> Tensor:
        """Decode latents [1, 24, 5k+2, h, w] to frames [T, H, W, 3] in 0..1.

        `on_frames` gets each batch of finished frames, once, and the number that are finished so far.
        """
        vae = self.checkpoint.need(Part.VIDEO_VAE)
        channels = len(cast(VideoVAEConfig, vae.config).mean)
        fits = _is_float(latents, axes=5) and latents.shape[:2] == (1, channels)
        if not fits or latents.shape[2] % CHUNK_LATENTS != TAIL_LATENTS:
            raise _wrong("The video latent", latents, f"floating-point [1, {channels}, 5k+2, h, w]")
        latent_frames, height, width = latents.shape[2:]
        frames = latent_frames // CHUNK_LATENTS * CHUNK_FRAMES + TAIL_FRAMES
        shape = ClipShape(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, frames)
        delivered = 0

        def deliver(finished: Tensor, done: int) -> None:
            nonlocal delivered
            if done > delivered:  # after a restart, decoding begins again
                delivered = done
                self.pool.activity.advance(done)
                if on_frames is not None:
                    on_frames(finished, done)

        def decode(workers: Workers) -> Tensor:
            dtype = self.execution.decoder_precision(workers)
            int8 = self.execution.decodes_with_int8_attention(vae)
            return vae_calls.decode_video(workers.group, vae.address, dtype, int8, _on_host(latents), shape, deliver)

        return self._run("decode", decode, total=frames)

    def decode_audio(self, latents: Tensor) -> Tensor:
        """Decode latents [1, 32, 2, A] to stereo [2, N] in -1..1 at 32 kHz."""
        vae = self.checkpoint.need(Part.AUDIO_VAE)
        channels = len(cast(AudioVAEConfig, vae.config).mean)
        if not (_is_float(latents, axes=4) and latents.shape[:3] == (1, channels, 2)):
            raise _wrong("The audio latent", latents, f"floating-point [1, {channels}, 2, A]")
        return self._run(
            "decode", lambda workers: vae_calls.decode_audio(workers.group, vae.address, _on_host(latents))
        )

    def _run(self, stage: str, work: Callable[[Workers], T], total: int = 0) -> T:
        def attempt(workers: Workers) -> T:
            self.execution.allot(workers)
            return work(workers)

        with self.pool.stage(stage, total):
            return self.pool.run_with_restarts(attempt)


def _has_axes(x: object, axes: int) -> bool:
    return isinstance(x, Tensor) and x.ndim == axes and x.numel() > 0


def _is_rgb(x: Tensor, axes: int) -> bool:
    return _has_axes(x, axes) and x.dtype == torch.uint8 and x.shape[-1] == 3


def _is_float(x: Tensor, axes: int) -> bool:
    return _has_axes(x, axes) and x.is_floating_point()


def _wrong(name: str, x: object, wanted: str) -> H3Error:
    given = (
        f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
    )
    return H3Error(f"{name} is {given}. Give a tensor that is {wanted}.")


def _on_host(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32)
