"""The caller's side of a run of the DiT: conditioning goes out once, then each rank gets only its own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache.decision import Decision
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..pool.pool import Workers
from ..rpc import requests
from ..rpc.run_config import RunConfig
from .execution import AttentionKernels


@dataclass(frozen=True)
class Timestep:
    """Where in the schedule a forward is."""

    step: int
    sigma: float  # the video's
    times: tuple[float, ...]  # of each kind of token


@dataclass(frozen=True)
class Outcome:
    """What the ranks answered to one forward."""

    velocity: Latents  # of the tokens; the next forward overwrites it
    decision: Decision  # of the cache
    seconds: float  # that the slowest rank computed
    changed_files: tuple[str, ...]  # weights that were overwritten since the last forward


class DiTRun:
    """A run on one generation of workers. Each slot holds a sequence of its own, such as a prompt or its negative."""

    def __init__(self, workers: Workers, config: RunConfig, kernels: AttentionKernels) -> None:
        self.workers = workers
        self.config = config
        self.kernels = kernels
        self.loaded: list[requests.LoadedDiT] = []  # by rank
        self.shards: dict[int, list[requests.Shard]] = {}  # by slot, then by rank
        self._velocity: Latents | None = None  # fresh memory for each step would cost more than the transfer

    def load(
        self, times: tuple[float, ...], pdd_mix: tuple[Tensor, Tensor] | None, activation_bytes: Sequence[int]
    ) -> None:
        """Load the DiT, leaving that many bytes free on each rank."""
        ranks = zip(self.kernels.dense_by_rank, activation_bytes, strict=True)
        self.loaded = self.workers.group.call(
            [requests.LoadDiT(self.config, kernel, times, pdd_mix, free) for kernel, free in ranks]
        )

    def reserve(self, activation_bytes: Sequence[int]) -> None:
        self.loaded = self.workers.group.call([requests.ReserveMemory(free) for free in activation_bytes])

    def begin(self, slot: int, conditioning: Conditioning, shape: ClipShape, hints: tuple[Tensor, ...]) -> None:
        self.shards[slot] = self.workers.group.call(requests.BeginSequence(slot, conditioning, shape, hints))

    def predict(self, slot: int, x: Latents, at: Timestep, expected_seconds: float) -> Outcome:
        group = self.workers.group
        by_rank = [
            requests.Predict(
                slot, x.video[slice(*shard.video)], x.audio[slice(*shard.audio)], at.step, at.sigma, at.times
            )
            for shard in self.shards[slot]
        ]
        replies = group.wait(group.submit(by_rank), expected=expected_seconds)
        if self._velocity is None or any(old.shape != new.shape for old, new in zip(self._velocity, x, strict=True)):
            self._velocity = Latents(x.video.new_empty(x.video.shape), x.audio.new_empty(x.audio.shape))
        finite(torch.cat([reply.video for reply in replies], out=self._velocity.video), "transformer")
        finite(torch.cat([reply.audio for reply in replies], out=self._velocity.audio), "transformer")
        changed_files = tuple(file for reply in replies for file in reply.changed_files)
        return Outcome(self._velocity, replies[0].decision, max(reply.seconds for reply in replies), changed_files)

    def end(self) -> None:
        """End the run without waiting: after a cancel, the workers may still be inside a step."""
        self.workers.group.submit(requests.EndRun())


def finite(x: Tensor, network: str) -> Tensor:
    """Return a network's result, or raise if it is not finite."""
    if not x.sum(dtype=torch.float32).isfinite():
        raise H3Error(
            f"The {network} produced NaN or infinity. Try dtype=float32 and attention=sdpa; if it remains, the file "
            "is damaged."
        )
    return x
