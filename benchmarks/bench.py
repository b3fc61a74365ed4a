"""What the parts of the benchmark share: the devices, the sizes that suit them, and the way of timing."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from h3_core import H3, cpu_kernels
from h3_core.architecture import PUBLISHED_DIT, PUBLISHED_VIDEO_VAE, DiTConfig, Part
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import PathLike, open_checkpoint
from h3_core.cli.table import table
from h3_core.engine.execution import ExecutionConfig
from h3_core.geometry import ClipShape, Latents
from h3_core.model.conditioning import Conditioning, Modality
from h3_core.pool.pool import Pool
from h3_core.runtime.accelerator import open_device
from h3_core.runtime.devices import Vendor
from h3_core.runtime.memory import GIB
from h3_core.sampling.noise import initial_noise

from . import model
from .figures import Figures
from .peers import PEERS, Peer

T = TypeVar("T")

STANDARD = ClipShape(1344, 768, 124)
PROMPT_TOKENS = 16
DTYPE = torch.bfloat16  # of the DiT
BLOCK_BYTES = PUBLISHED_DIT.block_weights(PUBLISHED_DIT.heads, PUBLISHED_DIT.ffn) * DTYPE.itemsize
SPARE_BYTES = 14 * GIB  # on a card, for the activations and a peer
MAX_ERROR = 0.05  # between engines that do the same work in 16 bits, relative


@dataclass(frozen=True)
class Sizes:
    blocks: int
    clip: ClipShape  # for a forward
    decoder_blocks: int
    decoded: ClipShape  # for a decode and a whole request; it has at least two VAE tiles


CPU_SIZES = Sizes(1, ClipShape(384, 384, 22), 1, ClipShape(448, 128, 22))


@dataclass(frozen=True)
class Timing:
    runs: Sequence[float]  # seconds

    @property
    def median(self) -> float:
        return statistics.median(self.runs)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({len(self.runs)} in {min(self.runs):.2f}-{max(self.runs):.2f})"

    def __truediv__(self, other: "Timing") -> float:
        return self.median / other.median


class Bench:
    """One run of the benchmark. An engine is timed `repeats` times, or until it has used `seconds` in all."""

    def __init__(self, devices: Sequence[str], folder: Path, figures: Figures, repeats: int, seconds: float) -> None:
        self.devices = devices
        self.folder = folder
        self.figures = figures
        self._repeats = repeats
        self._seconds = seconds
        self.device = open_device(devices[0])
        self.on_cpu = self.device.vendor is Vendor.CPU
        if self.on_cpu:
            cpu_kernels.register()  # as a worker does, so that kernels timed in this process are the same
        self.sizes = CPU_SIZES
        if memory := self.device.memory():
            fitting = (memory[0] - SPARE_BYTES) // BLOCK_BYTES
            blocks = max(1, min(PUBLISHED_DIT.blocks, fitting))
            self.sizes = Sizes(blocks, STANDARD, PUBLISHED_VIDEO_VAE.decoder_blocks, STANDARD)
        self.decoder_dtype = torch.float32 if self.on_cpu else torch.float16
        self.dit = model.dit_config(self.sizes.blocks)
        self.vae = model.vae_config(self.sizes.decoder_blocks)

    def skip(self, what: str, reason: str) -> None:
        print(f"\n{what}: skipped, since {reason}.", flush=True)
        self.figures.add(what, f"skipped, since {reason}")

    @functools.cached_property
    def peers(self) -> list[Peer]:
        """The other engines that are installed."""
        peers = []
        for peer in PEERS:
            if missing := peer.missing():
                self.skip(f"The comparison with {peer.name}", f"{missing} is not installed")
            else:
                peers.append(peer(self.device.torch))
        return peers

    @functools.cached_property
    def dit_state(self) -> model.State:
        return model.random_state(self.dit, DTYPE)

    @functools.cached_property
    def int8_state(self) -> model.State:
        return model.random_state(self.dit, DTYPE, int8=True)

    @functools.cached_property
    def vae_state(self) -> model.State:
        return model.random_state(self.vae, self.decoder_dtype)

    def engine(self, pool: Pool, name: str, state: model.State, attention: str = "auto") -> H3:
        """Return H3 Pool with this DiT and no text encoder. The DiT's file is written once for each `name`."""
        for file, tensors in ((name, state), ("vae", self.vae_state)):
            if not (self.folder / file).exists():
                model.write(self.folder / file, tensors)
        vaes: dict[Part, PathLike | None] = {
            Part.VIDEO_VAE: self.folder / "vae",
            Part.AUDIO_VAE: demo.build_random(self.folder) / "audio_vae",
        }
        return H3(open_checkpoint(self.folder / name, vaes), pool, ExecutionConfig(attention=attention), progress=False)

    def race(self, runners: Mapping[str, Callable[[], T]]) -> tuple[dict[str, Timing], dict[str, T]]:
        """Return each runner's times and result. They take turns, so that a drift in speed reaches all alike."""
        runs: dict[str, list[float]] = {name: [] for name in runners}
        results = {}
        for _ in range(self._repeats):
            for name, runner in runners.items():
                if sum(runs[name]) < self._seconds:
                    seconds, results[name] = self.device.timed(runner)
                    runs[name].append(seconds)
                    self.device.release()
        return {name: Timing(seconds) for name, seconds in runs.items()}, results


def conditioning(config: DiTConfig) -> Conditioning:
    text = torch.randn(PROMPT_TOKENS, config.text_dim, generator=torch.Generator().manual_seed(0))
    return Conditioning(text, torch.full((PROMPT_TOKENS,), Modality.TEXT))


def noise(config: DiTConfig, shape: ClipShape) -> Latents:
    return initial_noise(config, shape, 0)


def relative_error(result: Tensor | Latents, expected: Tensor | Latents) -> float:
    def flat(value: Tensor | Latents) -> Tensor:
        return value.flatten() if isinstance(value, Tensor) else torch.cat([stream.flatten() for stream in value])

    return float((flat(result) - flat(expected)).norm() / flat(expected).norm())


def show(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{table(rows)}", flush=True)
