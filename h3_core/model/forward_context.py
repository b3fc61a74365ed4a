"""What a forward of the DiT knows beside its input and its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..attention.pattern import Position
from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import REFERENCE_OPS, Ops
from ..ops.rope import RoPE
from ..parallel.attention import ShardedAttention


@dataclass(frozen=True)
class ForwardContext:
    """One sequence on one rank. All but `position` is computed once, when a run begins (see `sequence_setup.py`).

    This rank's tokens are its part of `[conditions | audio | video]`, where the conditions include the text.
    """

    conditions: Tensor  # [this rank's condition tokens, hidden], already embedded
    audio_tokens: range  # which of the clip's audio tokens follow them
    video_tokens: range  # and which of its video tokens
    adaln_index: AdaLNIndex
    rope: RoPE  # of the tokens whose q and k this rank computes
    attention: ShardedAttention
    tp_all_reduce: Callable[[Tensor], Tensor]  # sums a layer's result over the tensor-parallel ranks
    ops: Ops = REFERENCE_OPS
    position: Position = field(default_factory=Position)

    def at_step(self, step: int, sigma: float) -> "ForwardContext":
        return replace(self, position=Position(step, sigma))

    def at_block(self, index: int) -> "ForwardContext":
        return replace(self, position=self.position._replace(block_index=index))
