"""The text encoder and the two VAEs, one call for each direction. Each needs only its own network's file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import Tensor

from ..architecture import AudioVAEConfig, Part, TextEncoderConfig, VideoVAEConfig
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.parts import open_parts
from ..errors import H3Error, PathLike
from ..geometry import CHUNK_FRAMES, PIXELS_PER_LATENT, TAIL_FRAMES, frames_in, nearest_side
from ..inputs.embeddings import with_embeddings
from ..model.text_encoder.tokenizer import check_prompt
from ..pool.pool import Pool, Workers
from ..rpc import requests
from ..weights.component import Component
from . import vae_calls
from .dit_run import finite
from .execution import ExecutionConfig

T = TypeVar("T")


class Stages:
    """The stages around sampling. Each starts the pool if need be, and survives the loss of a worker."""

    def __init__(
        self, checkpoint: Checkpoint, pool: Pool, execution: ExecutionConfig, embeddings: Sequence[Path] = ()
    ) -> None:
        self.checkpoint = checkpoint
        self.pool = pool
        self.execution = execution
        self.embeddings = tuple(embeddings)  # the folders in which a prompt's `embedding:NAME` is looked up

    @staticmethod
    def of_files(
        pool: Pool,
        paths: Mapping[Part, PathLike],
        execution: ExecutionConfig,
        spare_tokenizer: Path | None = None,
        embeddings: Sequence[Path] = (),
    ) -> "Stages":
        """Open a text encoder or VAEs with no transformer. `spare_tokenizer` serves an encoder that has none."""
        return Stages(open_parts(paths, spare_tokenizer), pool, execution, embeddings)

    def read_prompt(self, prompt: str) -> tuple[str | Tensor, ...]:
        """Check a prompt, and return its pieces: text, and the vectors of each `embedding:NAME`. No worker starts."""
        config = cast(TextEncoderConfig, self.checkpoint.need(Part.TEXT_ENCODER).config)
        return with_embeddings(check_prompt(prompt), self.embeddings, config.hidden)

    def encode_prompt(self, prompt: str, shown: Sequence[Tensor | None] = ()) -> tuple[Tensor, Tensor]:
        """Return the text encoder's states [tokens, 5120], and each token's modality.

        `shown` precedes the prompt: uint8 pictures [H, W, 3], videos [T, H, W, 3] at two frames a second, and None for
        a sound, of which the encoder sees only the label.
        """
        pieces = self.read_prompt(prompt)
        for pixels in shown:
            if pixels is not None and not (_is_rgb(pixels, axes=3) or _is_rgb(pixels, axes=4)):
                raise _wrong("What the prompt is shown", pixels, "uint8 [H, W, 3] or [T, H, W, 3], or None")
        encoder = self.checkpoint.need(Part.TEXT_ENCODER)

        def encode(workers: Workers) -> tuple[Tensor, Tensor]:
            dtype = self.execution.precision(workers, encoder.dtype)
            request = requests.EncodeText(encoder.address, str(self.checkpoint.tokenizer), dtype, pieces, tuple(shown))
            return workers.group.call_first(request)

        states, modalities = self._run("encode", encode)
        return finite(states, "text encoder"), modalities

    def encode_video(self, frames: Tensor, *, mean: bool = False, any_length: bool = False) -> Tensor:
        """Encode frames [T, H, W, 3], uint8 or floating-point in 0..1, to latents [1, 24, t, H/16, W/16].

        The latents are the official pipeline's fixed sample of the posterior. With `mean` they are its mean, as in
        ComfyUI. T is 1 or 17k+5. With `any_length` it is ComfyUI's rule instead: the last chunk of 17 frames, padded
        if need be, keeps only its first five.
        """
        _check_frames(frames, any_length)
        pixels = _on_host(frames) if frames.is_floating_point() else frames.cpu()
        vae = self.checkpoint.need(Part.VIDEO_VAE)

        def encode(workers: Workers) -> Tensor:
            return vae_calls.encode_video(workers.group, vae, self.execution.decoder_precision(workers), pixels, mean)

        return self._run("encode", encode)

    def encode_audio(self, waveform: Tensor) -> Tensor:
        """Encode stereo [2, N] in -1..1 at 32 kHz to latents [1, 32, 2, A]."""
        if not (_is_float(waveform, axes=2) and len(waveform) == 2):
            raise _wrong("The waveform", waveform, "floating-point [2, samples]")
        vae = self.checkpoint.need(Part.AUDIO_VAE).address
        return self._run("encode", lambda workers: vae_calls.encode_audio(workers.group, vae, _on_host(waveform)))

    def decode_video(self, latents: Tensor, on_frames: Callable[[Tensor, int], object] | None = None) -> Tensor:
        """Decode latents [1, 24, t, h, w] to frames [T, H, W, 3] in 0..1. One latent frame gives a still.

        `on_frames` gets each batch of finished frames, once, and the number that are finished so far.
        """
        self._video_vae_for(latents)
        latent_frames, height, width = latents.shape[2:]
        size = frames_in(latent_frames), height * PIXELS_PER_LATENT, width * PIXELS_PER_LATENT, 3
        video = torch.empty(size, dtype=torch.float32)

        def keep(frames: Tensor, done: int) -> None:
            finished = video[done - len(frames) : done].copy_(frames).clamp_(0, 1)
            if on_frames is not None:
                on_frames(finished, done)

        self._decode_in_batches(latents, keep)
        return video

    def stream_video(self, latents: Tensor, on_frames: Callable[[Tensor, int], object]) -> None:
        """Decode as `decode_video` does, but keep no frames, so that memory does not grow with the clip's length."""

        def pass_on(frames: Tensor, done: int) -> None:
            on_frames(frames.to(torch.float32, copy=True).clamp_(0, 1), done)

        self._decode_in_batches(latents, pass_on)

    def _video_vae_for(self, latents: Tensor) -> Component:
        """Return the video VAE, or raise if it cannot decode `latents`."""
        vae = self.checkpoint.need(Part.VIDEO_VAE)
        channels = len(cast(VideoVAEConfig, vae.config).mean)
        if not (_is_float(latents, axes=5) and latents.shape[:2] == (1, channels)):
            raise _wrong("The video latent", latents, f"floating-point [1, {channels}, t, h, w]")
        return vae

    def _decode_in_batches(self, latents: Tensor, on_frames: Callable[[Tensor, int], None]) -> None:
        """Give `on_frames` each batch once, as it came from the workers: in their precision, and not clamped."""
        vae = self._video_vae_for(latents)
        delivered = 0

        def decode(workers: Workers) -> None:
            nonlocal delivered
            dtype = self.execution.decoder_precision(workers)
            int8 = self.execution.decodes_with_int8_attention(vae)
            done = 0
            for frames in vae_calls.decode_video(workers.group, vae.address, dtype, int8, _on_host(latents)):
                done += len(frames)
                if done > delivered:  # after a restart, decoding begins again
                    delivered = done
                    self.pool.activity.advance(done)
                    on_frames(frames, done)

        self._run("decode", decode, total=frames_in(latents.shape[2]))

    def decode_audio(self, latents: Tensor) -> Tensor:
        """Decode latents [1, 32, 2, A] to stereo [2, N] in -1..1 at 32 kHz."""
        vae = self.checkpoint.need(Part.AUDIO_VAE)
        channels = len(cast(AudioVAEConfig, vae.config).mean)
        if not (_is_float(latents, axes=4) and latents.shape[:3] == (1, channels, 2)):
            raise _wrong("The audio latent", latents, f"floating-point [1, {channels}, 2, A]")
        return self._run("decode", lambda workers: vae_calls.decode_audio(workers.group, vae, _on_host(latents)))

    def _run(self, stage: str, work: Callable[[Workers], T], total: int = 0) -> T:
        def attempt(workers: Workers) -> T:
            self.execution.allot(workers)
            return work(workers)

        with self.pool.stage(stage, total):
            return self.pool.run_with_restarts(attempt)


def _check_frames(frames: Tensor, any_length: bool) -> None:
    if not (_is_rgb(frames, axes=4) or (_is_float(frames, axes=4) and frames.shape[-1] == 3)):
        raise _wrong("The video", frames, "[T, H, W, 3], either uint8 or floating-point in 0..1")
    length, height, width, _ = frames.shape
    if height % PIXELS_PER_LATENT or width % PIXELS_PER_LATENT:
        size = "x".join(str(nearest_side(side, PIXELS_PER_LATENT)) for side in (width, height))
        raise H3Error(f"The video is {width}x{height}, but its sides must divide by 16. Resize it to {size}.")
    # As in the official pipeline, the VAE pads a video that is shorter than one chunk with its tail.
    extra = (length - TAIL_FRAMES) % CHUNK_FRAMES
    if extra and length > CHUNK_FRAMES + TAIL_FRAMES and not any_length:
        raise H3Error(
            f"The video has {length} frames, but the VAE takes 17k+5 frames. Cut it to {length - extra}, or extend it "
            f"to {length - extra + CHUNK_FRAMES}."
        )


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
