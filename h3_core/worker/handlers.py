"""What a worker can be asked to do. Arguments and results are on the host."""

from __future__ import annotations  # some builds of torch have no distributed classes

import hashlib
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ..attention import registry
from ..attention.kernel import Attend, Kernel
from ..attention.sparse import vsa
from ..attention.sparse.vsa_tiles import Sparsity
from ..cache.block_cache import Decision, StepCache
from ..cache.config import CacheConfig
from ..geometry import AUDIO_HOP, PIXELS_PER_LATENT, ClipShape
from ..model.adaln import TIME_LAYERS, AdaLNTable
from ..model.audio_vae import AudioDecoder, AudioEncoder
from ..model.conditioning import Conditioning
from ..model.dit import DiT, Plan, TPShard, every_block, offloaded_blocks
from ..model.forward_context import plan_run
from ..model.packing import Packing
from ..model.text_encoder.qwen3_vl import TextEncoder
from ..model.text_encoder.tokenizer import Tokenizer
from ..model.vae_tiling import TILE_BATCH, WINDOW_FRAMES, TileGrid, real_frames
from ..model.video_vae import FRAMES_PER_LATENT, VideoDecoder, VideoEncoder, offloaded_decoder_blocks
from ..ops import registry as fused
from ..ops.reference import Ops
from ..parallel.layout import Layout
from ..parallel.mesh import TIMEOUT, Groups, Membership, ProcessGroups
from ..parallel.vae_tiles import spread
from ..planner import footprints
from ..rpc.auth import interface_of
from ..rpc.worker_args import WorkerArgs
from ..runtime.devices import Device, DeviceFacts, network_environment, open_device, vendor_of
from ..weights.component import Address
from ..weights.loader import Weights
from ..weights.lora.adapter import LoraAddress
from ..weights.lora.sharding import Patches
from .model_cache import ModelCache

STORE_OPTIONS: dict[str, Any] = {"timeout": TIMEOUT, "use_libuv": sys.platform != "win32"}  # Windows builds lack libuv


@dataclass(frozen=True)
class _Loaded:
    digests: tuple[str, ...]
    dit: DiT
    table: AdaLNTable
    weights: Weights
    ops: Ops
    layout: Layout


class Jobs:
    process_groups: ProcessGroups  # from `join` on
    kernel: tuple[Kernel, Attend]  # from `choose_kernel` on
    sparse_kernel: vsa.AttendTiles  # from `choose_sparse_kernel` on

    def __init__(self, args: WorkerArgs, address: str) -> None:
        self._args, self._address = args, address
        self._store: dist.Store | None = None
        self._loaded: _Loaded | None = None
        self._slots: dict[int, tuple[Plan, StepCache | None]] = {}
        self.held, self.current = 0, ""
        jobs: list[Callable[..., Any]] = [self.describe, self.open_store, self.join, self.probe]
        jobs += [self.choose_kernel, self.choose_sparse_kernel, self.memory, self.allow, self.unload]
        jobs += [self.load, self.reserve, self.begin, self.predict, self.end]
        jobs += [self.encode_text, self.encode_video, self.decode_video, self.encode_audio, self.decode_audio]
        self.table = {job.__name__: job for job in jobs}

    @cached_property
    def device(self) -> Device:
        registry.import_early(vendor_of(self._args.device))
        return open_device(self._args.device)

    @cached_property
    def models(self) -> ModelCache:
        return ModelCache(self.device, self._args.library)

    def take_stock(self) -> None:
        """Update `held`, the bytes of weights on the device."""
        self.held = self.models.held if "models" in vars(self) else 0

    @property
    def used(self) -> int:
        """Any thread may ask."""
        return self.device.used() if "device" in vars(self) else 0

    # Starting up

    def describe(self) -> DeviceFacts:
        return self.device.describe()

    def open_store(self) -> tuple[str, int]:
        """For several machines. The socket is ours because TCPStore's own would listen on every interface."""
        listener = socket.create_server((self._address, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            **STORE_OPTIONS,
        )
        return self._address, port

    def join(self, member: Membership, store: tuple[str, int] | None) -> None:
        scratch = Path(self._args.scratch)
        for variable, value in network_environment(interface_of(self._address)).items():
            if store is None or variable not in os.environ:  # between machines, the user may know a faster network
                os.environ[variable] = value

        def open_store() -> dist.Store:
            if store is None:
                return dist.FileStore(str(scratch / member.name), len(member.machines))
            return self._store or dist.TCPStore(*store, **STORE_OPTIONS)

        self.process_groups = ProcessGroups(member, self.device, open_store, scratch)

    def probe(self, groups: Groups) -> float | None:
        return self.process_groups.probe(groups)

    def choose_kernel(
        self, backend: str, dtype: torch.dtype, head_dim: int, need_lse: bool, earlier: str | None
    ) -> tuple[str, bool]:
        self.kernel = registry.choose(backend, self.device, dtype, head_dim, need_lse, earlier)
        return self.kernel[0].label, self.kernel[0].lse

    def choose_sparse_kernel(self, dtype: torch.dtype, head_dim: int, tile: int) -> str:
        label, self.sparse_kernel = vsa.choose(self.device, dtype, head_dim, tile)
        return label

    # Memory

    def memory(self) -> tuple[tuple[int, int] | None, int]:
        return self.device.memory(), psutil.virtual_memory().available

    def allow(self, room: float | None) -> None:
        self.models.room = math.inf if room is None else room

    def unload(self) -> None:
        self._loaded, self._slots = None, {}
        self.models.clear()

    # A run

    def load(
        self,
        model: Address,
        loras: Sequence[LoraAddress],
        dtype: torch.dtype,
        layout: Layout,
        times: Sequence[float],
        activations: int,
        mix: tuple[Tensor, Tensor] | None = None,
    ) -> int:
        """The slow part of starting a run. It has no collective, so ranks may take very different times.

        Returns how many blocks stream.
        """
        self._loaded, self._slots = None, {}
        entry = self.models[model]
        config, weights = entry.read(dtype)
        weights = replace(weights, patches=Patches([self.models.adapter(address, config) for address in loras]))
        held = TPShard.of(layout, self.process_groups.rank, config)
        blocks = entry.keep("blocks", (dtype, held), lambda: offloaded_blocks(config, weights, held))
        blocks.patch(weights.patches)
        self.models.retry_on_oom(lambda: self.models.make_room(activations, blocks))
        key = dtype, weights.patches.identity(TIME_LAYERS)
        table = entry.keep("modulation", key, lambda: AdaLNTable(config, weights))
        self.models.retry_on_oom(lambda: table.plan(times), blocks)
        ops = self.models.retry_on_oom(lambda: fused.choose(self.device, dtype, config), blocks)
        digests = model.digest, *(address.digest for address in loras)
        self._loaded = _Loaded(digests, DiT(config, weights, blocks, mix), table, weights, ops, layout)
        return blocks.streamed

    def reserve(self, activations: int) -> int:
        """For a run that turns out to need more room than it was loaded with."""
        assert self._loaded is not None
        blocks = self._loaded.dit.blocks
        self.models.retry_on_oom(lambda: self.models.make_room(activations, blocks))
        return blocks.streamed

    def begin(
        self,
        slot: int,
        step: int,
        layout: Layout,
        conditioning: Conditioning,
        shape: ClipShape,
        cache: CacheConfig | None = None,
        sparsity: Sparsity | None = None,
    ) -> tuple[int, int, int, int]:
        """Returns which of the clip's video tokens and audio tokens this rank wants at each step."""
        assert self._loaded is not None
        loaded, packing = self._loaded, Packing(conditioning, shape)
        self._slots.pop(slot, None)
        premises = (
            layout,
            shape,
            cache,
            sparsity,
            packing.segments,
            packing.runs(range(len(packing))),
            loaded.digests,
            loaded.dit.dtype,
        )
        self.process_groups.agree(hashlib.sha256(repr(premises).encode()).digest())
        mesh, attend = self.process_groups.mesh(layout), self.kernel[1]
        sparse = (sparsity, self.sparse_kernel) if sparsity else None
        plan = self.models.retry_on_oom(
            lambda: plan_run(
                loaded.dit,
                loaded.weights,
                conditioning.text,
                packing,
                mesh,
                attend,
                sparse,
                loaded.ops,
            ),
            loaded.dit.blocks,
        )
        streams = len(plan.fixed), len(plan.audio), len(plan.video)
        self._slots[slot] = (
            plan,
            StepCache(cache, streams, self.process_groups.world.all_reduce, step) if cache else None,
        )
        return plan.video.start, plan.video.stop, plan.audio.start, plan.audio.stop

    def predict(
        self, slot: int, video: Tensor, audio: Tensor, times: Sequence[float], head: int
    ) -> tuple[Tensor, Tensor, Decision, float]:
        """With the seconds that the transformer took."""
        assert self._loaded is not None
        device, modulation, (plan, cache) = self.device.torch, self._loaded.table.at(times), self._slots[slot]
        video, audio, started = video.to(device), audio.to(device), time.perf_counter()
        video, audio = self._loaded.dit(video, audio, modulation, plan, cache or every_block, head)
        self.device.synchronize()
        seconds = time.perf_counter() - started
        if self.process_groups.rank % self._loaded.layout.tensor:  # its first neighbour returns the same tokens
            video, audio = video[:0], audio[:0]
        return video.cpu(), audio.cpu(), cache.decision if cache else Decision(False), seconds

    def end(self) -> None:
        self._loaded, self._slots = None, {}
        self.device.release()

    # The other networks

    def encode_text(
        self, model: Address, tokenizer: str, dtype: torch.dtype, prompt: str, shown: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        entry = self.models[model]
        config, weights = entry.read(dtype)
        conditioner = entry.keep(
            "conditioner", (tokenizer, dtype), lambda: TextEncoder(config, weights, Tokenizer(Path(tokenizer)))
        )
        pixels = sum(own[..., 0].numel() for own in shown if own is not None)
        self.models.make_room(footprints.text_encoder(config, dtype.itemsize, len(prompt), pixels))
        return self.models.retry_on_oom(lambda: conditioner(prompt, shown))

    def encode_video(self, model: Address, pixels: Tensor, turn: int) -> Tensor | None:
        """One chunk, uint8 [3, T, H, W]. All ranks share its tiles, and one returns the posterior's moments."""
        (config, weights), models = self.models[model].read(), self.models
        models.make_room(footprints.video_encoder(config, pixels.shape[1]))
        encoder, pixels = models.retry_on_oom(lambda: VideoEncoder(config, weights)), pixels.to(self.device.torch)
        grid = TileGrid(config, *(side // PIXELS_PER_LATENT for side in pixels.shape[2:]))
        frames = -(-pixels.shape[1] // FRAMES_PER_LATENT)
        like = torch.empty(2 * len(config.mean), frames, *grid.tile_size(1), device=pixels.device)

        def tile(indices: range) -> Tensor:
            return models.retry_on_oom(lambda: encoder(grid.cut(pixels, indices[0], PIXELS_PER_LATENT)))

        tiles = spread(self.process_groups.world, turn, len(grid), tile, like)
        return None if tiles is None else grid.join(tiles, 1).cpu()

    def decode_video(self, model: Address, dtype: torch.dtype, latents: Tensor, turn: int) -> Tensor | None:
        """One window, [24, 7, h, w]. All ranks share its tiles, and one returns its frames, [22, H, W, 3]."""
        entry, models = self.models[model], self.models
        config, weights = entry.read(dtype)
        blocks = entry.keep("blocks", dtype, lambda: offloaded_decoder_blocks(config, weights))
        if turn == 0:  # only then, so that what a shortage has unloaded stays away for the whole clip
            working = footprints.video_decoder(config, dtype.itemsize, latents[0, 0].numel() * PIXELS_PER_LATENT**2)
            models.retry_on_oom(lambda: models.make_room(working, blocks))
        decoder = entry.keep("decoder", dtype, lambda: VideoDecoder(config, weights, blocks))
        latents, grid = latents.to(self.device.torch), TileGrid(config, *latents.shape[2:])
        like = latents.new_empty(3, WINDOW_FRAMES, *grid.tile_size(PIXELS_PER_LATENT), dtype=dtype)

        def decoded(indices: range) -> Tensor:
            batch = torch.stack([grid.cut(latents, index, 1) for index in indices])
            return models.retry_on_oom(lambda: real_frames(decoder(batch)), blocks)

        batch = 1 if weights.in_place else TILE_BATCH
        if (tiles := spread(self.process_groups.world, turn, len(grid), decoded, like, batch)) is None:
            return None
        return models.retry_on_oom(
            lambda: grid.join(tiles, PIXELS_PER_LATENT).permute(1, 2, 3, 0).contiguous().cpu(), blocks
        )

    def encode_audio(self, model: Address, waveform: Tensor) -> Tensor:
        return self._through_audio_vae(AudioEncoder, model, waveform, waveform.shape[-1])

    def decode_audio(self, model: Address, latents: Tensor) -> Tensor:
        return self._through_audio_vae(AudioDecoder, model, latents, latents.shape[-1] * AUDIO_HOP)

    def _through_audio_vae(
        self, network: type[AudioEncoder | AudioDecoder], model: Address, x: Tensor, samples: int
    ) -> Tensor:
        entry = self.models[model]
        self.models.make_room(footprints.audio_vae(entry.component.bytes_in(), samples))
        return self.models.retry_on_oom(lambda: network(*entry.read())(x.to(self.device.torch)).cpu())
