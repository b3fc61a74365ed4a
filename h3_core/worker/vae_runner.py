"""A worker's side of the video VAE, whose tiles all ranks share, and of the audio VAE."""

import torch
from torch import Tensor

from ..geometry import AUDIO_HOP, PIXELS_PER_LATENT
from ..model.audio_vae import AudioDecoder, AudioEncoder
from ..model.vae_tiling import TILE_BATCH, WINDOW_FRAMES, TileGrid, real_frames
from ..model.video_vae import FRAMES_PER_LATENT, VideoDecoder, VideoEncoder, offloaded_decoder_blocks
from ..parallel.comm.communicator import Communicator
from ..parallel.vae_tiles import spread
from ..planner import footprints
from ..rpc import requests
from ..runtime.devices import Device
from ..weights.component import Address
from .model_cache import ModelCache


class VAERunner:
    def __init__(self, device: Device, models: ModelCache, world: Communicator) -> None:
        self._device = device
        self._models = models
        self._world = world

    def encode_video(self, request: requests.EncodeVideo) -> Tensor | None:
        model, pixels, turn = request.model, request.pixels, request.turn
        (config, weights), models = self._models[model].read(), self._models
        models.make_room(footprints.video_encoder(config, pixels.shape[1]))
        encoder, pixels = models.retry_on_oom(lambda: VideoEncoder(config, weights)), pixels.to(self._device.torch)
        grid = TileGrid(config, *(side // PIXELS_PER_LATENT for side in pixels.shape[2:]))
        frames = -(-pixels.shape[1] // FRAMES_PER_LATENT)
        like = torch.empty(2 * len(config.mean), frames, *grid.tile_size(1), device=pixels.device)

        def tile(indices: range) -> Tensor:
            return models.retry_on_oom(lambda: encoder(grid.cut(pixels, indices[0], PIXELS_PER_LATENT)))

        tiles = spread(self._world, turn, len(grid), tile, like)
        return None if tiles is None else grid.join(tiles, 1).cpu()

    def decode_video(self, request: requests.DecodeVideo) -> Tensor | None:
        model, dtype, latents, turn = request.model, request.dtype, request.latents, request.turn
        entry, models = self._models[model], self._models
        config, weights = entry.read(dtype)
        blocks = entry.keep("blocks", dtype, lambda: offloaded_decoder_blocks(config, weights))
        if turn == 0:  # only then, so that what a shortage has unloaded stays away for the whole clip
            working = footprints.video_decoder(config, dtype.itemsize, latents[0, 0].numel() * PIXELS_PER_LATENT**2)
            models.retry_on_oom(lambda: models.make_room(working, blocks))
        decoder = entry.keep("decoder", dtype, lambda: VideoDecoder(config, weights, blocks))
        latents, grid = latents.to(self._device.torch), TileGrid(config, *latents.shape[2:])
        like = latents.new_empty(3, WINDOW_FRAMES, *grid.tile_size(PIXELS_PER_LATENT), dtype=dtype)

        def decoded(indices: range) -> Tensor:
            batch = torch.stack([grid.cut(latents, index, 1) for index in indices])
            return models.retry_on_oom(lambda: real_frames(decoder(batch)), blocks)

        batch = 1 if weights.in_place else TILE_BATCH
        if (tiles := spread(self._world, turn, len(grid), decoded, like, batch)) is None:
            return None
        return models.retry_on_oom(
            lambda: grid.join(tiles, PIXELS_PER_LATENT).permute(1, 2, 3, 0).contiguous().cpu(), blocks
        )

    def encode_audio(self, request: requests.EncodeAudio) -> Tensor:
        return self._through_audio_vae(AudioEncoder, request.model, request.waveform, request.waveform.shape[-1])

    def decode_audio(self, request: requests.DecodeAudio) -> Tensor:
        return self._through_audio_vae(
            AudioDecoder, request.model, request.latents, request.latents.shape[-1] * AUDIO_HOP
        )

    def _through_audio_vae(
        self, network: type[AudioEncoder | AudioDecoder], model: Address, x: Tensor, samples: int
    ) -> Tensor:
        entry = self._models[model]
        self._models.make_room(footprints.audio_vae(entry.component.bytes_in(), samples))
        return self._models.retry_on_oom(lambda: network(*entry.read())(x.to(self._device.torch)).cpu())
