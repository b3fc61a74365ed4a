"""The caller's side of one run: conditioning goes out once, then each rank gets and returns only its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..attention.vsa_tiles import Sparsity
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.packing import Conditioning, audio_to_rows, rows_to_latents, video_to_rows
from ..parallel.layout import Layout
from ..sampling.cache_config import CacheConfig
from ..sampling.step_cache import Decision
from ..weights.component import Address
from ..weights.lora import LoraAddress
from .crew import Crew


@dataclass(frozen=True)
class Work:
    """All that is fixed for a run."""

    model: Address
    loras: Sequence[LoraAddress]
    dtype: torch.dtype
    layout: Layout
    activations: Sequence[int]  # the bytes that each rank leaves free of weights
    conditioning: Conditioning
    shape: ClipShape
    sigmas: Sequence[tuple[float, float]]  # of the video and the audio, at each planned step
    mix: tuple[torch.Tensor, torch.Tensor] | None  # of a PDD model's heads
    cache: CacheConfig | None
    sparsity: Sparsity | None


class Run:
    def __init__(self, crew: Crew, work: Work) -> None:
        self._crew, self._work = crew, work
        self._shards: list[tuple[int, int, int, int]] = []
        self.decisions: list[Decision] = []  # one for each forward
        self.streamed_blocks: list[int] = []  # by rank

    def _times(self, video_sigma: float, audio_sigma: float) -> tuple[float, ...]:
        """In the order of `Level`. An anchor is never noisier than its stream."""
        video, audio = 1 - video_sigma, 1 - audio_sigma
        return (
            video,
            audio,
            max(video, self._work.conditioning.video_anchor_time),
            max(audio, self._work.conditioning.audio_anchor_time),
        )

    def begin(self) -> None:
        crew, work = self._crew, self._work
        times = [time for sigmas in work.sigmas for time in self._times(*sigmas)]
        loading = {name: vars(work)[name] for name in ("model", "loras", "dtype", "layout", "mix")} | {"times": times}
        orders = {rank: loading | {"activations": own} for rank, own in enumerate(work.activations)}
        self.streamed_blocks = crew.wait(crew.ask("load", orders))
        run = {name: vars(work)[name] for name in ("layout", "conditioning", "shape", "cache", "sparsity")}
        self._shards = crew.wait(crew.ask("begin", dict.fromkeys(orders, run), collective=True))

    def predict(self, x: Latents, video_sigma: float, audio_sigma: float) -> Latents:
        """Velocities, `clean − noise`, at any pair of sigmas. A cache and PDD heads allow only the next planned one."""
        work, step = self._work, len(self.decisions)
        if (work.cache or work.mix) and (video_sigma, audio_sigma) not in work.sigmas[step : step + 1]:
            raise H3Error(
                f"{'A PDD model' if work.mix else 'The cache'} needs the model to be called once a step, and this "
                "sampler calls it more often or between steps. Use euler."
            )
        video, audio, times = video_to_rows(x.video), audio_to_rows(x.audio), self._times(video_sigma, audio_sigma)
        common = {"times": times, "head": step if work.mix else 0}
        arguments = {
            rank: {"video": video[video_start:video_stop], "audio": audio[audio_start:audio_stop]} | common
            for rank, (video_start, video_stop, audio_start, audio_stop) in enumerate(self._shards)
        }
        results = self._crew.wait(self._crew.ask("predict", arguments, collective=True))
        videos, audios, decisions = zip(*results[:: work.layout.tensor], strict=True)
        video, audio = torch.cat(videos), torch.cat(audios)
        self.decisions.append(decisions[0])
        return rows_to_latents(finite(video, "transformer"), finite(audio, "transformer"), work.shape)

    def end(self) -> None:
        """Does not wait: after a cancel the workers may still be inside a step."""
        self._crew.ask_all("end")


def finite(x: torch.Tensor, network: str) -> torch.Tensor:
    if not x.sum(dtype=torch.float32).isfinite():
        raise H3Error(
            f"The {network} produced NaN or infinity. Try dtype=float32 and attention=sdpa; if it remains, the file "
            "is damaged."
        )
    return x
