"""AdaLN. Its weights are 40% of the transformer and see only the time, so they are streamed into a table."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import DiTConfig
from ..ops.linear import DenseLinear, Linear
from ..weights.loader import Weights
from .conditioning import Modality

# Times are always projected this many at once. A matrix product rounds differently at another height, and a row must
# not depend on which others happened to be missing with it.
BATCH = 16
KEPT_TIMES = 128  # beyond the current run's; a row is 10 MB of host memory at true size
DEVICE_LEVELS = 8  # a step with more, which only a soft mask has, sends them to the device block by block
TIME_LAYERS = r"adaln_proj|time_embedder"  # a LoRA that changes none of these leaves the table as it is


class Modulation(NamedTuple):
    """For each level of one step. Scales already include the 1."""

    blocks: Tensor  # [blocks, (attention, feed-forward), levels, modalities, (shift, scale, gate), hidden]
    final: Tensor  # [levels, (shift, scale), hidden]

    def of_block(self, index: int) -> Tensor:
        return self.blocks[index].to(self.final.device)


class AdaLNTable:
    """Rows by time, on the host. Only a step's own rows go to the device."""

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self._config, self._dtype = config, weights.dtype
        # A pruned transformer's projections have only 8 inputs, so nothing averages their rounding away.
        self._weights = weights.in_float32() if config.time_table else weights
        self._rows: dict[float, Tensor] = {}
        self._planned: set[float] = set()

    def time_curve(self) -> Callable[[Tensor], Tensor]:
        """Times on the host -> what the projections take, [times, time_dim].

        It is float32: every block reads it, so rounding it early would bias all of them alike.
        """
        config, weights = self._config, self._weights.in_float32()
        if config.time_table:
            return partial(_interpolated, weights.tensor("adaln_t_table", config.time_table, config.time_dim))
        first = weights.linear("time_embedder.proj_in", config.time_features, config.time_hidden, bias=True)
        second = weights.linear("time_embedder.proj_out", config.time_hidden, config.time_dim, bias=True)
        return lambda times: F.silu(second(F.silu(first(_sinusoids(times, config.time_features).to(weights.device)))))

    def unpruned(self, width: int) -> Linear | None:
        """From a pruned transformer's table to the embedding that it stands for, for a LoRA that takes this width."""
        config, weights = self._config, self._weights
        if not width or width != config.time_basis:
            return None
        return DenseLinear(weights.tensor("adaln_basis", config.time_dim, width).T, weights.tensor("adaln_mean", width))

    def projections(self) -> Iterator[Linear]:
        """Each is on the device only until the next is asked for."""
        config = self._config
        outputs = {f"blocks.{index}": len(Modality) * 6 * config.hidden for index in range(config.blocks)}
        for name, width in (outputs | {"final_layer": 2 * config.hidden}).items():
            own = self._weights.at(f"{name}.adaln_proj")
            yield own.linear("linear", config.time_dim, width, bias=True, widen=self.unpruned)
            own.forget()

    def plan(self, times: Sequence[float]) -> None:
        """Have rows for all these times, in one pass over the weights."""
        self._planned = set(times)
        self._compute(times)

    def at(self, times: Sequence[float]) -> Modulation:
        self._compute(times)
        hidden, device = self._config.hidden, self._weights.device
        rows = torch.stack([self._rows[time].to(device if len(times) <= DEVICE_LEVELS else "cpu") for time in times])
        blocks = rows[:, : -2 * hidden].unflatten(1, (-1, len(Modality), 2, 3, hidden)).permute(1, 3, 0, 2, 4, 5)
        final = rows[:, -2 * hidden :].unflatten(1, (2, hidden))
        blocks[..., 1, :] += 1
        final[:, 1] += 1
        return Modulation(blocks, final.to(device))

    def _compute(self, times: Sequence[float]) -> None:
        wanted = dict.fromkeys(times)
        for stale in [time for time in self._rows if time not in wanted and time not in self._planned][:-KEPT_TIMES]:
            del self._rows[stale]
        missing = [time for time in wanted if time not in self._rows]
        if not missing:
            return
        curve, padded = self.time_curve(), torch.tensor(missing + [0.0] * (-len(missing) % BATCH))
        batches = [curve(batch).to(self._weights.dtype) for batch in padded.split(BATCH)]

        def column(project: Linear) -> Tensor:
            return torch.cat([project(batch) for batch in batches])[: len(missing)].to("cpu", self._dtype)

        columns = list(map(column, self.projections()))
        for index, time in enumerate(missing):
            self._rows[time] = torch.cat([own[index] for own in columns])


def _sinusoids(times: Tensor, features: int) -> Tensor:
    angles = times[:, None] * torch.exp(-math.log(10_000) * torch.arange(features // 2) / (features // 2))
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def _interpolated(table: Tensor, times: Tensor) -> Tensor:
    """The table's rows are evenly spaced from time 0 to 1. No activation follows."""
    position = times.to(table.device).clamp(0, 1) * (len(table) - 1)
    below = position.long().clamp(max=len(table) - 2)
    return torch.lerp(table[below], table[below + 1], (position - below)[:, None])
