"""A worker's side of the video VAE, whose tiles all ranks share, and of the audio VAE."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ..geometry import AUDIO_HOP, FRAMES_PER_LATENT, PIXELS_PER_LATENT
from ..model.audio_vae import AudioDecoder, AudioEncoder
from ..model.vae_tiling import TILE_BATCH, WINDOW_FRAMES, TileGrid, real_frames, still_window
from ..model.video_vae.attention import TileAttention, exact_attention, int8_attention_if_working
from ..model.video_vae.decoder import VideoDecoder, choose_decoder_ops, offloaded_decoder_blocks
from ..model.video_vae.encoder import VideoEncoder
from ..ops.norm_pad import choose_norm_pad
from ..parallel.comm.communicator import Communicator
from ..parallel.vae_tiles import spread
from ..planner import footprints
from ..rpc import requests
from ..runtime.devices import Device
from ..weights.component import Address
from ..weights.resident import Resident
from .model_cache import ModelCache


class VAERunner:
    def __init__(self, device: Device, models: ModelCache, world: Communicator) -> None:
        self._device = device
        self._models = models
        self._world = world
        self._downloads = ThreadPoolExecutor(1)

    def encode_video(self, request: requests.EncodeVideo) -> Tensor | None:
        models = self._models
        entry = models[request.model]
        config, weights = entry.read(request.dtype)
        _, frames, height, width = request.pixels.shape
        norm_pad = choose_norm_pad(self._device, request.dtype)
        encoder = entry.keep(
            "encoder", request.dtype, lambda: Resident(weights, lambda source: VideoEncoder(config, source, norm_pad))
        )
        working = footprints.video_encoder(config, request.dtype.itemsize, frames) + request.pixels.nbytes
        models.evict_for(working, in_use=[encoder])
        network = models.retry_on_oom(encoder.get)
        pixels = request.pixels.to(self._device.torch)
        grid = TileGrid(config, height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT)
        latent_frames = -(-frames // FRAMES_PER_LATENT)
        like = torch.empty(2 * len(config.mean), latent_frames, *grid.tile_size(1), device=pixels.device)

        def encode_tile(indices: range) -> Tensor:
            return models.retry_on_oom(lambda: network(grid.cut(pixels, indices[0], PIXELS_PER_LATENT)))

        tiles = spread(self._world, request.turn, len(grid), encode_tile, like)
        return None if tiles is None else grid.join(tiles, 1).cpu()

    def decode_video(self, request: requests.DecodeVideo) -> Future[Tensor | None] | None:
        models = self._models
        dtype = request.dtype
        entry = models[request.model]
        config, weights = entry.read(dtype)
        _, _, height, width = request.latents.shape
        blocks = entry.keep("blocks", dtype, lambda: offloaded_decoder_blocks(config, weights))
        if request.turn == 0:  # only then, so that what a shortage has unloaded stays away for the whole clip
            working = footprints.video_decoder(config, dtype.itemsize, height * width * PIXELS_PER_LATENT**2)
            models.retry_on_oom(lambda: models.make_room(working, blocks))
        ops = choose_decoder_ops(self._device, dtype, config)
        decoder = entry.keep("decoder", dtype, lambda: VideoDecoder(config, weights, blocks, ops))
        attention: TileAttention = exact_attention
        if request.int8_attention:
            attention = int8_attention_if_working(self._device, dtype, config.head_dim)
        window, still_frame = request.latents, None
        if window.shape[1] == 1:
            window, still_frame = still_window(window, entry.component.metadata)
        latents = window.to(self._device.torch)
        grid = TileGrid(config, height, width)
        frames = WINDOW_FRAMES if still_frame is None else 1
        like = latents.new_empty(3, frames, *grid.tile_size(PIXELS_PER_LATENT), dtype=dtype)

        def wanted_frames(decoded: Tensor) -> Tensor:
            return real_frames(decoded) if still_frame is None else decoded.narrow(-3, still_frame, 1)

        def decode_tiles(indices: range) -> Tensor:
            batch = torch.stack([grid.cut(latents, index, 1) for index in indices])
            return models.retry_on_oom(lambda: wanted_frames(decoder(batch, attention)), blocks)

        batch_size = 1 if weights.in_place else TILE_BATCH
        tiles = spread(self._world, request.turn, len(grid), decode_tiles, like, batch_size)
        if tiles is None:
            return None
        return self._download(
            models.retry_on_oom(lambda: grid.join(tiles, PIXELS_PER_LATENT).permute(1, 2, 3, 0).contiguous(), blocks)
        )

    def _download(self, frames: Tensor) -> Future[Tensor | None]:
        """Copy frames to the host on another thread and stream, so that the next window can start at once."""
        side_stream = self._device.side_stream("frames")

        def copy() -> Tensor | None:
            with side_stream():
                return frames.cpu()

        return self._downloads.submit(copy)

    def encode_audio(self, request: requests.EncodeAudio) -> Tensor:
        return self._through_audio_vae(AudioEncoder, request.model, request.waveform, request.waveform.shape[-1])

    def decode_audio(self, request: requests.DecodeAudio) -> Tensor:
        samples = request.latents.shape[-1] * AUDIO_HOP
        return self._through_audio_vae(AudioDecoder, request.model, request.latents, samples)

    def _through_audio_vae(
        self, network: type[AudioEncoder | AudioDecoder], model: Address, x: Tensor, samples: int
    ) -> Tensor:
        entry = self._models[model]
        self._models.evict_for(footprints.audio_vae(entry.component.bytes_in(), samples))
        return self._models.retry_on_oom(lambda: network(*entry.read())(x.to(self._device.torch)).cpu())
