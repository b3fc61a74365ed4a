"""Fun ControlNet-Union: a short stack of the DiT's own kind of block, which runs beside it on a stream of its own.

The stream starts from the DiT's first hidden states, with the hint in place of the video. After some of the DiT's
blocks it goes through its own next block, and adds a projection of itself, a "skip", to the DiT's hidden states.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..architecture import ControlNetConfig, DiTConfig
from ..geometry import PATCH
from ..ops.linear import Linear
from ..parallel.tensor_parallel import TPShard
from ..runtime.memory import chunks
from ..weights.loader import Weights
from ..weights.offload import OffloadedBlocks
from .adaln import AdaLNTable, Modulation
from .conditioning import Modality
from .dit import Block
from .forward_context import ForwardContext
from .packing import Packing, overlap


class ControlBlock:
    """One of the DiT's blocks, and the layer that turns its result into a skip."""

    def __init__(self, config: DiTConfig, weights: Weights, shard: TPShard) -> None:
        self.block = Block(config, weights, shard)
        self.after_proj = weights.linear("after_proj", config.hidden, config.hidden, bias=True)


def offloaded_control_blocks(
    config: ControlNetConfig, weights: Weights, shard: TPShard
) -> OffloadedBlocks[ControlBlock]:
    build = partial(ControlBlock, config.sizes, shard=shard)
    return OffloadedBlocks(weights.at("control_blocks"), config.sizes.blocks, build)


class ControlNet:
    """The whole network. As with the DiT, its blocks outlast a run, and its two other layers are read for each."""

    def __init__(self, config: ControlNetConfig, weights: Weights, blocks: OffloadedBlocks[ControlBlock]) -> None:
        hidden = config.sizes.hidden
        hint_values = config.hint_channels * PATCH**2
        self.hint_in = weights.in_float32().linear("control_proj_in", hint_values, hidden, bias=True)
        self.before_proj = weights.linear("control_blocks.0.before_proj", hidden, hidden, bias=True)
        self.blocks = blocks


@dataclass(frozen=True)
class Hint:
    """One rank's part of a hint, and which of that rank's tokens a ControlNet treats in which way."""

    values: Tensor  # [this rank's video tokens, 196]; those are its last tokens
    pictures: Sequence[slice]  # the tokens of keyframes' and references' pictures, whose hint is all zeros
    steered: Sequence[slice]  # the tokens that get the skips: all but sound

    @staticmethod
    def of(values: Tensor, packing: Packing, tokens: range) -> "Hint":
        """`tokens` are the rank's, in the packed sequence."""

        def local_spans(segments: Sequence[range]) -> list[slice]:
            spans = filter(None, (overlap(tokens, segment) for segment in segments))
            return [slice(span[part][0], span[part][-1] + 1) for span in spans for part in chunks(len(span))]

        pictures = [condition.tokens for condition in packing.conditions if condition.modality is Modality.VIDEO]
        return Hint(values, local_spans(pictures), local_spans([packing.text, *pictures, packing.video]))


class ControlStream:
    """A ControlNet's hidden states during one forward. They never read the DiT's again after the start."""

    def __init__(
        self,
        network: ControlNet,
        places: Sequence[int],
        strength: float,
        hint: Hint,
        modulation: Modulation,
        ctx: ForwardContext,
        x: Tensor,
    ) -> None:
        """`x` is what enters the DiT's first block. `places` are the DiT's blocks that the ControlNet's follow."""
        self._blocks = network.blocks
        self._places = places
        self._strength = strength
        self._steered = hint.steered
        self._modulation = modulation
        self._ctx = ctx
        self._blocks_done = 0

        c = self._c = x.clone()
        for tokens in hint.pictures:
            c[tokens] = network.hint_in(hint.values.new_zeros(1, hint.values.shape[1]))
        video = c[len(c) - len(hint.values) :]
        for tokens in chunks(len(video)):
            video[tokens] = network.hint_in(hint.values[tokens])
        for tokens in chunks(len(c)):
            c[tokens] = network.before_proj(c[tokens]).add_(x[tokens])

    def add_skip_(self, x: Tensor, dit_block: int) -> None:
        """Add to `x` the skip that follows this block of the DiT, if one does."""
        if dit_block not in self._places:
            return
        index = self._places.index(dit_block)
        # If the step cache has stood in for earlier skips, the stream must still go through their blocks.
        for passed in range(self._blocks_done, index):
            self._advance(passed, skip_to=None)
        self._advance(index, skip_to=x)

    def _advance(self, index: int, skip_to: Tensor | None) -> None:
        # An offloaded block is fetched only now, and dropped at once. That way all ControlNets need room for just one.
        for _ in self._blocks.prefetched([index]):
            control = self._blocks[index]
            control.block(self._c, self._modulation.of_block(index), self._ctx.at_block(self._places[index]))
            if skip_to is not None:
                for tokens in self._steered:
                    skip_to[tokens].add_(control.after_proj(self._c[tokens]), alpha=self._strength)
        self._blocks_done = index + 1


class ControlAdaLNTable(AdaLNTable):
    """A ControlNet's modulation. It has AdaLN projections of its own, which read the DiT's timestep embedding."""

    FINAL_VECTORS = 0

    def __init__(self, config: ControlNetConfig, weights: Weights, dit: DiTConfig, dit_weights: Weights) -> None:
        super().__init__(dit, dit_weights)
        self._sizes = config.sizes
        self._control_weights = weights.in_float32() if dit.time_table else weights

    def time_curve(self) -> Callable[[Tensor], Tensor]:
        """Load the DiT's, and widen it if the DiT is pruned and the ControlNet is not."""
        embed = super().time_curve()
        widen = self.unpruned(self._sizes.time_dim)
        return embed if widen is None else lambda timesteps: widen(embed(timesteps))

    def projections(self) -> Iterator[Linear]:
        sizes = self._sizes
        for index in range(sizes.blocks):
            weights = self._control_weights.at(f"control_blocks.{index}.adaln_proj")
            yield weights.linear("linear", sizes.time_dim, len(Modality) * 6 * sizes.hidden, bias=True)
            weights.forget()
