"""A worker's side of a run's ControlNets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ..architecture import DiTConfig
from ..attention.kernel import Attend
from ..attention.pattern import Position
from ..model.adaln import AdaLNTable
from ..model.controlnet import (
    ControlAdaLNTable,
    ControlBlock,
    ControlNet,
    ControlStream,
    Hint,
    offloaded_control_blocks,
)
from ..model.dit import OpenControl
from ..model.forward_context import ForwardContext
from ..model.packing import Packing
from ..parallel.attention import ShardedAttention
from ..parallel.mesh import Mesh
from ..parallel.tensor_parallel import TPShard
from ..rpc.run_config import RunConfig
from ..weights.component import Component
from ..weights.loader import Weights
from ..weights.offload import OffloadedBlocks
from .model_cache import ModelCache

# Memory that is freed goes to the next copy on the same lane. On the DiT's lane, that could be a copy that is already
# under way, while a ControlNet's block is still being computed with.
LANE = "control weights"


@dataclass(frozen=True)
class ControlSequence:
    """What the ControlNets need of one sequence."""

    hints: Sequence[Hint]  # one for each of the run's controls
    ctx: ForwardContext


class ControlRunner:
    """The ControlNets of one run, of which there may be none. Controls that name the same file share its weights."""

    def __init__(self, config: RunConfig, models: ModelCache, dit: DiTConfig, shard: TPShard) -> None:
        self._config = config
        self._entries = models.controlnets([control.model for control in config.controls], dit)
        self._networks: dict[str, tuple[ControlNet, AdaLNTable]] = {}  # by digest, like the entries and the blocks
        self._blocks: dict[str, OffloadedBlocks[ControlBlock]] = {}
        for digest, entry in self._entries.items():
            build = partial(offloaded_control_blocks, *entry.read(config.dtype, LANE), shard)
            self._blocks[digest] = entry.keep("blocks", (config.dtype, shard), build)

    @property
    def blocks(self) -> list[OffloadedBlocks[ControlBlock]]:
        return list(self._blocks.values())

    @property
    def files(self) -> list[Component]:
        return [entry.component for entry in self._entries.values()]

    def load(self, times: Sequence[float], dit: DiTConfig, dit_weights: Weights, dit_table: AdaLNTable) -> None:
        """Load the layers around the blocks, and compute the modulation for the planned timesteps."""
        for digest, entry in self._entries.items():
            config, weights = entry.read(self._config.dtype, LANE)
            # The DiT's table is replaced whenever its timestep embedding may have changed.
            table = entry.keep("modulation", dit_table, partial(ControlAdaLNTable, config, weights, dit, dit_weights))
            table.plan(times)
            self._networks[digest] = ControlNet(config, weights, self._blocks[digest]), table

    def begin(
        self, hints: Sequence[Tensor], packing: Packing, mesh: Mesh, dense: Attend, ctx: ForwardContext, heads: int
    ) -> ControlSequence:
        """Take this rank's part of each hint, [the clip's video tokens, 196]. `ctx` is the DiT's."""
        tokens = mesh.layout.tokens(mesh.rank, len(packing))
        local = slice(ctx.video_tokens.start, ctx.video_tokens.stop)
        placed = [Hint.of(hint[local].to(ctx.conditions.device, copy=True), packing, tokens) for hint in hints]
        if hints and not self._config.attention.pattern.covers_controlnets:
            ctx = replace(ctx, attention=ShardedAttention(mesh, dense, len(packing), heads))
        return ControlSequence(placed, ctx)

    def active_at(self, sigma: float) -> list[int]:
        """Return the numbers of the controls that act at this sigma."""
        return [number for number, control in enumerate(self._config.controls) if control.is_active_at(sigma)]

    def streams(self, sequence: ControlSequence, at: Position, times: Sequence[float]) -> list[OpenControl]:
        """Return what the DiT opens each active control's stream with."""
        ctx = sequence.ctx.at_step(at.step, at.sigma)
        streams: list[OpenControl] = []
        for number in self.active_at(at.sigma):
            control = self._config.controls[number]
            network, table = self._networks[control.model.digest]
            settings = network, control.places, control.strength, sequence.hints[number], table.at(times), ctx
            streams.append(partial(ControlStream, *settings))
        return streams
