"""What the parts of the benchmark share: the devices, the sizes that suit them, and the way of timing."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from h3_core import H3
from h3_core.architecture import DiTConfig, Part
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import open_checkpoint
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
from .peers import PEERS

T = TypeVar("T")

OURS, FLOOR = "H3 Pool", "Floor"
STANDARD, TINY = ClipShape(1344, 768, 124), ClipShape(64, 64, 5)
PROMPT_TOKENS = 16
AGREEMENT = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}  # relative error


@dataclass(frozen=True)
class Sizes:
    blocks: int
    clip: ClipShape  # for a forward
    decoder_blocks: int
    decoded: ClipShape
    steps: int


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
    def __init__(self, devices: Sequence[str], folder: Path, repeats: int, seconds: float) -> None:
        self.devices, self.folder, self._repeats, self._seconds = devices, folder, repeats, seconds
        self.device = open_device(devices[0])
        self.on_cpu = self.device.vendor is Vendor.CPU
        self.sizes = Sizes(1, ClipShape(512, 512, 22), 2, ClipShape(448, 448, 22), 2)
        if memory := self.device.memory():  # 14 GiB stay for the activations and a peer
            self.sizes = Sizes(max(1, min(50, int((memory[0] - 14 * GIB) / 771e6))), STANDARD, 36, STANDARD, 2)
        self.dtype = torch.float32 if self.on_cpu else torch.bfloat16  # where a part does not vary it
        self.decoder_dtype = torch.float32 if self.on_cpu else torch.float16
        self.dit, self.vae = model.dit_config(self.sizes.blocks), model.vae_config(self.sizes.decoder_blocks)
        self.missed: list[str] = []

    @functools.cached_property
    def peers(self) -> list[Any]:
        for peer in (peer for peer in PEERS if not peer.present()):
            print(f"{peer.name} is not installed, so it is left out.")
        return [peer(self.device.torch) for peer in PEERS if peer.present()]

    @functools.cached_property
    def dit_state(self) -> model.State:
        return model.random_state(self.dit, self.dtype)

    @functools.cached_property
    def vae_state(self) -> model.State:
        return model.random_state(self.vae, self.decoder_dtype)

    def engine(self, pool: Pool, state: model.State | None = None, name: str = "dit", **execution: Any) -> H3:
        files = {name: state or self.dit_state, "vae": self.vae_state}
        for own, tensors in files.items():
            if not (self.folder / own).exists():
                model.write(self.folder / own, tensors)
        parts: Any = {Part.VIDEO_VAE: self.folder / "vae", Part.AUDIO_VAE: demo.build(self.folder) / "audio_vae"}
        return H3(open_checkpoint(self.folder / name, parts), pool, ExecutionConfig(**execution), progress=False)

    def race(self, runners: Mapping[str, Callable[[], T]]) -> tuple[dict[str, Timing], dict[str, T]]:
        """Times and results. They run in turn, so that a drift in the machine's speed reaches all alike."""
        seconds, results = {name: list[float]() for name in runners}, {}
        for _ in range(self._repeats):
            for name in (name for name in runners if sum(seconds[name]) < self._seconds):
                self.device.synchronize()
                start = time.perf_counter()
                results[name] = runners[name]()
                self.device.synchronize()
                seconds[name].append(time.perf_counter() - start)
                self.device.release()
        return {name: Timing(own) for name, own in seconds.items()}, results

    def target(self, what: str, met: bool) -> None:
        self.missed += [what] * (not met)


def conditioning(config: DiTConfig) -> Conditioning:
    text = torch.randn(PROMPT_TOKENS, config.text_dim, generator=torch.Generator().manual_seed(0))
    return Conditioning(text, torch.full((PROMPT_TOKENS,), Modality.TEXT))


def noise(config: DiTConfig, shape: ClipShape) -> Latents:
    return initial_noise(config, shape, 0)


def agreement(results: Mapping[str, Any], limit: float) -> dict[str, float]:
    """Each one's relative error from ours. Timing different work would mean nothing, so a large one ends the run."""

    def flat(value: Tensor | Latents) -> Tensor:
        return value.flatten() if isinstance(value, Tensor) else torch.cat([own.flatten() for own in value])

    ours = flat(results[OURS])
    errors = {name: float((flat(own) - ours).norm() / ours.norm()) for name, own in results.items() if name != FLOOR}
    if not all(error <= limit for error in errors.values()):
        raise SystemExit(f"The engines disagree by more than {limit}: {errors}")
    return errors


def show(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{table(rows)}", flush=True)


def show_race(title: str, seconds: Mapping[str, Timing], errors: Mapping[str, float]) -> None:
    rows = [
        [name, str(own), f"{own / seconds[OURS]:.2f}", f"{errors[name]:.1e}" if errors.get(name) else ""]
        for name, own in seconds.items()
    ]
    show(title, [["Engine", "Median seconds (runs in range)", "Against ours", "Error from ours"], *rows])
