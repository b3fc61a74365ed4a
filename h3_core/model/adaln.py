"""AdaLN modulation, precomputed as a table with one row for each timestep.

The AdaLN projections are 40% of the DiT's weights, and their only input is the timestep. So they never stay on the
device: they pass through it once to fill the table.
"""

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

# Timesteps are always projected in batches of this size. A matmul rounds differently at another batch size, and a
# timestep's modulation must not depend on which others happened to be computed with it.
BATCH = 16
# Rows that are kept beyond those of the current run. Each takes 10 MB of host memory at true size.
MAX_SPARE_ROWS = 128
# A step with more timesteps than this, which only a soft mask has, sends its modulation to the device block by block.
MAX_TIMESTEPS_ON_DEVICE = 8
TIME_LAYERS = r"adaln_proj|time_embedder"  # a LoRA that changes none of these layers leaves the table valid


class Modulation(NamedTuple):
    """The shifts, scales and gates for all the timesteps of one step. A scale is stored as `1 + scale`."""

    blocks: Tensor  # [blocks, (attention, feed-forward), timesteps, modalities, (shift, scale, gate), hidden]
    final: Tensor  # [timesteps, (shift, scale), hidden]

    def of_block(self, index: int) -> Tensor:
        """Return one block's part, on the device."""
        return self.blocks[index].to(self.final.device)


class AdaLNTable:
    """Holds the whole DiT's modulation for each timestep, on the host. Only one step's rows go to the device.

    A "pruned" DiT has a small lookup table in place of the timestep embedder, and narrow projections to match.
    """

    FINAL_VECTORS = 2  # the final layer's shift and scale

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self._config = config
        self._dtype = weights.dtype
        # A pruned DiT's projections have only 8 inputs, so nothing averages their rounding away.
        self._weights = weights.in_float32() if config.time_table else weights
        self._rows: dict[float, Tensor] = {}  # by timestep, oldest first
        self._planned: set[float] = set()  # the current run's timesteps, which are never evicted

    def time_curve(self) -> Callable[[Tensor], Tensor]:
        """Load the function from timesteps on the host to the projections' input, [timesteps, time_dim].

        It computes in float32: every block reads its result, so rounding early would bias all of them alike.
        """
        config = self._config
        weights = self._weights.in_float32()
        if config.time_table:
            return partial(_interpolate, weights.tensor("adaln_t_table", config.time_table, config.time_dim))
        proj_in = weights.linear("time_embedder.proj_in", config.time_features, config.time_hidden, bias=True)
        proj_out = weights.linear("time_embedder.proj_out", config.time_hidden, config.time_dim, bias=True)

        def embed(timesteps: Tensor) -> Tensor:
            features = _sinusoids(timesteps, config.time_features).to(weights.device)
            return F.silu(proj_out(F.silu(proj_in(features))))

        return embed

    def unpruned(self, width: int) -> Linear | None:
        """Load the layer that widens a pruned DiT's timestep embedding to the original one, if that is `width` wide.

        A LoRA that was trained on the unpruned DiT needs it for its input.
        """
        if not width or width != self._config.time_basis:
            return None
        basis = self._weights.tensor("adaln_basis", self._config.time_dim, width)
        return DenseLinear(basis.T, self._weights.tensor("adaln_mean", width))

    def projections(self) -> Iterator[Linear]:
        """Load each block's AdaLN projection in turn, then the final layer's. Drop each before asking for the next."""
        config = self._config
        widths = {f"blocks.{index}": len(Modality) * 6 * config.hidden for index in range(config.blocks)}
        widths["final_layer"] = 2 * config.hidden
        for name, width in widths.items():
            layer_weights = self._weights.at(f"{name}.adaln_proj")
            yield layer_weights.linear("linear", config.time_dim, width, bias=True, widen=self.unpruned)
            layer_weights.forget()

    def plan(self, timesteps: Sequence[float]) -> None:
        """Compute the rows for a whole run in one pass over the weights, and keep them until the next run's plan."""
        self._planned = set(timesteps)
        self._compute_missing(timesteps)

    def at(self, timesteps: Sequence[float]) -> Modulation:
        """Return one step's modulation. A timestep that the table lacks costs a pass over the weights."""
        self._compute_missing(timesteps)
        hidden = self._config.hidden
        device = self._weights.device
        rows_device = device if len(timesteps) <= MAX_TIMESTEPS_ON_DEVICE else "cpu"
        rows = torch.stack([self._rows[timestep].to(rows_device) for timestep in timesteps])
        # A row is [blocks, modalities, (attention, feed-forward), (shift, scale, gate), hidden], then the final layer.
        blocks, final = rows.tensor_split([rows.shape[1] - self.FINAL_VECTORS * hidden], dim=1)
        blocks = blocks.unflatten(1, (-1, len(Modality), 2, 3, hidden)).permute(1, 3, 0, 2, 4, 5)
        final = final.unflatten(1, (self.FINAL_VECTORS, hidden))
        blocks[..., 1, :] += 1
        final[:, 1:] += 1
        return Modulation(blocks, final.to(device))

    def _compute_missing(self, timesteps: Sequence[float]) -> None:
        wanted = dict.fromkeys(timesteps)  # without repeats, in order
        spare = [timestep for timestep in self._rows if timestep not in wanted and timestep not in self._planned]
        for timestep in spare[:-MAX_SPARE_ROWS]:
            del self._rows[timestep]
        missing = [timestep for timestep in wanted if timestep not in self._rows]
        if not missing:
            return
        embed = self.time_curve()
        padded = torch.tensor(missing + [0.0] * (-len(missing) % BATCH))
        embeddings = [embed(batch).to(self._weights.dtype) for batch in padded.split(BATCH)]

        def project(layer: Linear) -> Tensor:
            return torch.cat([layer(batch) for batch in embeddings])[: len(missing)].to("cpu", self._dtype)

        # A loop variable would keep one layer on the device while the next is loaded. `map` does not.
        outputs = list(map(project, self.projections()))
        for index, timestep in enumerate(missing):
            self._rows[timestep] = torch.cat([output[index] for output in outputs])


def _sinusoids(timesteps: Tensor, features: int) -> Tensor:
    frequencies = torch.exp(-math.log(10_000) * torch.arange(features // 2) / (features // 2))
    angles = timesteps[:, None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def _interpolate(table: Tensor, timesteps: Tensor) -> Tensor:
    """Look timesteps up in a pruned DiT's table, whose rows are evenly spaced from 0 to 1. No activation follows."""
    position = timesteps.to(table.device).clamp(0, 1) * (len(table) - 1)
    below = position.long().clamp(max=len(table) - 2)
    return torch.lerp(table[below], table[below + 1], (position - below)[:, None])
