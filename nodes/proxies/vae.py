"""The two VAEs: ComfyUI's own class, with encoding and decoding sent to the pool."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NoReturn, cast

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ...h3_core.architecture import AudioVAEConfig, Part, VideoVAEConfig
from ...h3_core.errors import H3Error
from ...h3_core.geometry import (
    AUDIO_HOP,
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    FRAMES_PER_LATENT,
    PIXELS_PER_LATENT,
    SAMPLE_RATE,
    TAIL_FRAMES,
    TAIL_LATENTS,
    frames_in,
)
from ..host.pooled_network import PooledNetwork
from .weightless import CPU, WeightlessModule, WeightlessPatcher

RGB = 3
STEREO = 2
NO_LAYERS = "This node reaches for the VAE's layers, but H3 Pool keeps them in its workers. Use ComfyUI's own Load VAE."


class _Network(WeightlessModule):
    """The stand-in for a VAE's layers."""

    output_sample_rate = SAMPLE_RATE  # LTXV Audio VAE Decode reads it here

    def forward(self, *arguments: object, **options: object) -> NoReturn:
        raise H3Error(NO_LAYERS)

    encode = decode = forward


class _PooledVAE(comfy.sd.VAE, ABC):
    """What the two have in common. The parent's constructor is not called, because it would build the layers."""

    def __init__(self, network: PooledNetwork) -> None:
        self._network = network
        self.latent_channels = len(cast(VideoVAEConfig | AudioVAEConfig, network.component.config).mean)
        self.first_stage_model = _Network({})
        self.patcher = WeightlessPatcher(self.first_stage_model, CPU, CPU)
        self.device = CPU
        self.output_device = comfy.model_management.intermediate_device()
        self.vae_dtype = torch.float32
        self.size = 0
        self.crop_input = True
        self.not_video = False

    @abstractmethod
    def encode(self, pixel_samples: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, samples_in: Tensor, vae_options: object = None) -> Tensor: ...

    def encode_tiled(self, pixel_samples: Tensor, *arguments: object, **options: object) -> Tensor:
        """Encode as usual. H3's VAEs work in tiles of the size that they were trained at, also in ComfyUI."""
        return self.encode(pixel_samples)

    def decode_tiled(self, samples: Tensor, *arguments: object, **options: object) -> Tensor:
        return self.decode(samples.unbind()[0] if samples.is_nested else samples)  # ComfyUI 0.30 passes both streams

    def clone(self) -> "_PooledVAE":
        return copy.copy(self)

    def get_sd(self) -> NoReturn:
        raise H3Error(NO_LAYERS)

    def _batch(self, results: list[Tensor]) -> Tensor:
        """Join the results for a batch. A single one is not copied, because it may be gigabytes of frames."""
        batch = results[0] if len(results) == 1 else torch.cat(results)
        return batch.to(self.output_device, self.vae_output_dtype())

    def _wrong_input(self, given: str, other: Part) -> H3Error:
        own = self._network.component
        return H3Error(f"This node gave {given} to {own.path.name}, the {own.part.title}. Connect the {other.title}.")


class _VideoVAE(_PooledVAE):
    def __init__(self, network: PooledNetwork) -> None:
        super().__init__(network)
        self.latent_dim = 3
        self.output_channels = RGB
        self.pad_channel_value = "replicate"  # a grey picture becomes RGB
        self.upscale_ratio = frames_in, PIXELS_PER_LATENT, PIXELS_PER_LATENT
        self.downscale_ratio = _latent_frames_in, PIXELS_PER_LATENT, PIXELS_PER_LATENT
        self.upscale_index_formula = FRAMES_PER_LATENT, PIXELS_PER_LATENT, PIXELS_PER_LATENT
        self.downscale_index_formula = self.upscale_index_formula

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Encode frames [T, H, W, C] in 0..1 to the posterior's mean, [1, 24, t, h, w], as ComfyUI's VAE does."""
        if pixel_samples.ndim < 4:
            raise self._wrong_input("sound", Part.AUDIO_VAE)
        clips = [pixel_samples] if pixel_samples.ndim == 4 else pixel_samples.unbind()
        with self._network.stages() as stages:
            cropped = map(self.vae_encode_crop_pixels, clips)
            return self._batch([stages.encode_video(frames, mean=True, any_length=True) for frames in cropped])

    def decode(self, samples_in: Tensor, vae_options: object = None) -> Tensor:
        """Decode latents [B, 24, t, h, w] to frames [B, T, H, W, 3] in 0..1."""
        if samples_in.ndim == 4 and samples_in.shape[2] == STEREO:
            raise self._wrong_input("an audio latent", Part.AUDIO_VAE)
        bar = comfy.utils.ProgressBar(len(samples_in) * frames_in(samples_in.shape[2]))

        def show_progress(frames: Tensor, done: int) -> None:
            bar.update(len(frames))

        with self._network.stages() as stages:
            return self._batch([stages.decode_video(clip, show_progress)[None] for clip in samples_in.split(1)])


def _latent_frames_in(frames: int) -> int:
    return max(1, (frames - TAIL_FRAMES) // CHUNK_FRAMES * CHUNK_LATENTS + TAIL_LATENTS)


class _AudioVAE(_PooledVAE):
    def __init__(self, network: PooledNetwork) -> None:
        super().__init__(network)
        self.latent_dim = 2
        self.output_channels = STEREO
        self.pad_channel_value = "replicate"  # mono becomes stereo
        self.audio_sample_rate = SAMPLE_RATE
        self.upscale_ratio = self.downscale_ratio = AUDIO_HOP
        self.upscale_index_formula = self.downscale_index_formula = None

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Encode sound [B, N, channels] to [B, 32, 2, A]. ComfyUI crops it to whole latents, evenly at both ends."""
        if pixel_samples.ndim != 3:
            raise self._wrong_input("pictures", Part.VIDEO_VAE)
        if pixel_samples.shape[1] < AUDIO_HOP:
            raise H3Error(f"The sound has {pixel_samples.shape[1]} samples. Give at least {AUDIO_HOP}, which is 25 ms.")
        with self._network.stages() as stages:
            return self._batch([stages.encode_audio(sound.T) for sound in self.vae_encode_crop_pixels(pixel_samples)])

    def decode(self, samples_in: Tensor, vae_options: object = None) -> Tensor:
        """Decode latents [B, 32, 2, A] to sound [B, N, 2]."""
        if samples_in.ndim == 5:
            raise self._wrong_input("a video latent", Part.VIDEO_VAE)
        with self._network.stages() as stages:
            return self._batch([stages.decode_audio(clip).T[None].clone() for clip in samples_in.split(1)])


def build_vae(network: PooledNetwork) -> Any:
    return _VideoVAE(network) if network.component.part is Part.VIDEO_VAE else _AudioVAE(network)
