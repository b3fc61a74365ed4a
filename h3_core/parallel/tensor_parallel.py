"""Which part of each block's weights a rank holds."""

from dataclasses import dataclass

from ..architecture import DiTConfig
from .layout import INT8_INPUT, Layout


@dataclass(frozen=True)
class TPShard:
    """A rank's heads and feed-forward channels. Without tensor parallelism, it holds all of them."""

    heads: range
    ffn: range
    projected_heads: range  # those whose q, k and v it computes; fewer where Ulysses exchanges the block's input
    int8_input: bool = False  # that input travels in int8, wherever the layer allows it

    @staticmethod
    def whole(config: DiTConfig) -> "TPShard":
        return TPShard(range(config.heads), range(config.ffn), range(config.heads))

    @staticmethod
    def of(layout: Layout, rank: int, config: DiTConfig) -> "TPShard":
        return TPShard(
            heads=layout.heads(rank, config.heads),
            ffn=layout.ffn(rank, config.ffn),
            projected_heads=layout.projected_heads(rank, config.heads),
            int8_input=layout.exchange == INT8_INPUT,
        )
