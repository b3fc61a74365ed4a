"""The caller's side of one run: conditioning goes out once, then each rank gets and returns only its own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..attention.sparse.vsa_tiles import Sparsity
from ..cache.block_cache import Decision
from ..cache.config import CacheConfig
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..parallel.layout import Layout
from ..pool.worker_group import WorkerGroup
from ..weights.component import Address
from ..weights.lora.adapter import LoraAddress


@dataclass(frozen=True)
class Work:
    """All that is fixed for a run."""

    model: Address
    loras: Sequence[LoraAddress]
    dtype: torch.dtype
    layout: Layout
    times: Sequence[float]  # that the planned steps will ask for
    mix: tuple[torch.Tensor, torch.Tensor] | None  # of a PDD model's heads
    cache: CacheConfig | None
    sparsity: Sparsity | None

    def fields(self, *names: str) -> dict[str, object]:
        return {name: vars(self)[name] for name in names}


class DiTRun:
    """On one generation of workers. Each slot holds a sequence of its own, such as a prompt and its negative."""

    def __init__(self, group: WorkerGroup, work: Work) -> None:
        self.group, self.work = group, work
        self.shards: dict[int, list[tuple[int, int, int, int]]] = {}  # by slot
        self.streamed_blocks: list[int] = []  # by rank
        self._velocity: Latents | None = None  # fresh memory for each step would cost more than the transfer

    def make_room(self, activations: Sequence[int]) -> None:
        """Load the transformer the first time, leaving that many bytes free on each rank."""
        job, loading = "reserve", {}
        if not self.streamed_blocks:
            job, loading = "load", self.work.fields("model", "loras", "dtype", "layout", "times", "mix")
        orders = {rank: loading | {"activations": own} for rank, own in enumerate(activations)}
        self.streamed_blocks = self.group.wait(self.group.ask(job, orders))

    def begin(self, slot: int, conditioning: Conditioning, shape: ClipShape, step: int) -> None:
        own = {"slot": slot, "conditioning": conditioning, "shape": shape, "step": step}
        request = self.group.ask_all("begin", collective=True, **own, **self.work.fields("layout", "cache", "sparsity"))
        self.shards[slot] = self.group.wait(request)

    def predict(
        self, slot: int, x: Latents, times: Sequence[float], head: int, expected_seconds: float
    ) -> tuple[Latents, Decision, float]:
        """Tokens -> their velocities, until the next call, and the seconds that the slowest rank computed."""
        video, audio = x
        common = {"slot": slot, "times": times, "head": head}
        arguments = {
            rank: {"video": video[video_start:video_stop], "audio": audio[audio_start:audio_stop]} | common
            for rank, (video_start, video_stop, audio_start, audio_stop) in enumerate(self.shards[slot])
        }
        results = self.group.wait(self.group.ask("predict", arguments, collective=True), expected=expected_seconds)
        videos, audios, decisions, seconds = zip(*results, strict=True)
        if self._velocity is None or any(a.shape != b.shape for a, b in zip(self._velocity, x, strict=True)):
            self._velocity = Latents(video.new_empty(video.shape), audio.new_empty(audio.shape))
        for tokens, joined in zip((videos, audios), self._velocity, strict=True):
            finite(torch.cat(tokens, out=joined), "transformer")
        return self._velocity, decisions[0], max(seconds)

    def end(self) -> None:
        """Does not wait: after a cancel the workers may still be inside a step."""
        self.group.ask_all("end")


def finite(x: torch.Tensor, network: str) -> torch.Tensor:
    if not x.sum(dtype=torch.float32).isfinite():
        raise H3Error(
            f"The {network} produced NaN or infinity. Try dtype=float32 and attention=sdpa; if it remains, the file "
            "is damaged."
        )
    return x
