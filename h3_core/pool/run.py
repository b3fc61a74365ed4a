"""The caller's side of one run: conditioning goes out once, then each rank gets and returns only its own rows."""

from collections.abc import Iterable, Sequence

import torch

from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.packing import Conditioning, audio_to_rows, rows_to_latents, video_to_rows
from ..parallel.layout import Layout
from ..sampling.cache_config import CacheConfig
from ..sampling.step_cache import Decision
from ..weights.component import Address
from ..weights.lora import LoraAddress
from .crew import Crew


class Run:
    def __init__(
        self, crew: Crew, layout: Layout, conditioning: Conditioning, shape: ClipShape, cache: CacheConfig | None
    ) -> None:
        self._crew, self._layout, self._conditioning, self._shape = crew, layout, conditioning, shape
        self._shards: list[tuple[int, int, int, int]] = []
        self._cache, self._planned = cache, list[tuple[float, float]]()
        self.decisions: list[Decision] = []  # one for each forward
        self.streamed_blocks: list[int] = []  # by rank

    def _times(self, video_sigma: float, audio_sigma: float) -> tuple[float, ...]:
        """In the order of `Level`. An anchor is never noisier than its stream."""
        video, audio = 1 - video_sigma, 1 - audio_sigma
        return (
            video,
            audio,
            max(video, self._conditioning.video_anchor_time),
            max(audio, self._conditioning.audio_anchor_time),
        )

    def begin(
        self,
        model: Address,
        loras: Sequence[LoraAddress],
        dtype: torch.dtype,
        planned_sigmas: Iterable[tuple[float, float]],
        activations: Sequence[int],
    ) -> None:
        """Each rank leaves that many bytes free of weights."""
        self._planned = list(planned_sigmas)
        crew, times = self._crew, [time for sigmas in self._planned for time in self._times(*sigmas)]
        common = {"model": model, "loras": loras, "dtype": dtype, "layout": self._layout, "times": times}
        orders = {rank: common | {"activations": own} for rank, own in enumerate(activations)}
        self.streamed_blocks = crew.wait(crew.ask("load", orders))
        run = {"layout": self._layout, "conditioning": self._conditioning, "shape": self._shape, "cache": self._cache}
        self._shards = crew.wait(crew.ask("begin", dict.fromkeys(orders, run), collective=True))

    def predict(self, x: Latents, video_sigma: float, audio_sigma: float) -> Latents:
        """Velocities, `clean − noise`, at any pair of sigmas, planned or not, unless there is a cache."""
        if self._cache and self._planned[len(self.decisions) :][:1] != [(video_sigma, audio_sigma)]:
            raise H3Error(
                "The cache needs the model to be called once a step, and this sampler calls it more often or between "
                "steps. Use euler or res_multistep, or remove the cache."
            )
        video, audio, times = video_to_rows(x.video), audio_to_rows(x.audio), self._times(video_sigma, audio_sigma)
        arguments = {
            rank: {"video": video[video_start:video_stop], "audio": audio[audio_start:audio_stop], "times": times}
            for rank, (video_start, video_stop, audio_start, audio_stop) in enumerate(self._shards)
        }
        results = self._crew.wait(self._crew.ask("predict", arguments, collective=True))
        videos, audios, decisions = zip(*results[:: self._layout.tensor], strict=True)
        video, audio = torch.cat(videos), torch.cat(audios)
        self.decisions.append(decisions[0])
        return rows_to_latents(finite(video, "transformer"), finite(audio, "transformer"), self._shape)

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
