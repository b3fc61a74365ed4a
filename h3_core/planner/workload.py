"""What the planner knows about a forward of the DiT, and each rank's share of it."""

from dataclasses import dataclass, replace

from ..architecture import DiTConfig
from ..attention.pattern import DENSE, Pattern, Segment
from ..parallel.layout import Layout


@dataclass(frozen=True)
class ControlNetWork:
    """One ControlNet's file in a forward."""

    blocks: "Workload"  # its blocks, as if they were a short DiT
    skip_bytes: int  # of the layer that follows each block, which tensor parallelism does not divide
    streams: int  # the controls that use it, each with hidden states of its own
    passes: float  # through its blocks in the mean step: a control may act in only some steps
    sequences: int  # of the run; each keeps its hints on the device


@dataclass(frozen=True)
class Workload:
    """A forward of the DiT."""

    dit: DiTConfig
    tokens: int
    value_bytes: int  # of an activation
    weight_bytes: float | None = None  # of a weight in the blocks, where quantisation makes it less than a value's
    int8: bool = False  # the blocks' layers multiply in int8, on a device with the kernel
    lora_bytes: int = 0  # over all blocks
    # The low-rank activations that travel beside a token's int8 codes. None if a LoRA needs the unrounded input.
    qkv_lora_rank: int | None = 0
    gated: bool = False  # the model or a LoRA has gates for VSA's coarse result
    kept_states: int = 0  # copies of a rank's hidden states that the step cache holds
    pattern: Pattern = DENSE
    segments: tuple[Segment, ...] = ()  # of the packed sequence, for a sparse pattern
    sparse_share: float = 0.0  # of the attention calls
    sparse_density: float = 1.0  # the work of such a call, as a share of a dense call's
    controlnets: tuple[ControlNetWork, ...] = ()

    def at_sparse_share(self, share: float) -> "Workload":
        """Return the work of a step in which this share of the blocks is sparse."""
        controlnets = (
            replace(net, blocks=net.blocks.at_sparse_share(share)) if net.blocks.sparse_share else net
            for net in self.controlnets
        )
        return replace(self, sparse_share=share, controlnets=tuple(controlnets))

    def block_bytes(self, heads: int, ffn: int, unprojected: int = 0) -> int:
        """Return the size of a rank's shard of a block. Other ranks project `unprojected` of its heads."""
        weights = self.dit.block_weights(heads, ffn) - 3 * unprojected * self.dit.head_dim * self.dit.hidden
        base = weights * (self.weight_bytes or self.value_bytes)
        return int(base + self.lora_bytes / self.dit.blocks)

    @property
    def whole_block_bytes(self) -> int:
        return self.block_bytes(self.dit.heads, self.dit.ffn)


@dataclass(frozen=True)
class Share:
    """A rank's part of one block."""

    tokens: int  # that it carries through the block
    ffn: int  # feed-forward channels whose weights it holds
    inner: int  # attention channels whose weights it holds
    queries: int  # tokens that it attends with, after Ulysses' exchange
    attended: int  # and their channels

    @staticmethod
    def of(layout: Layout, rank: int, work: Workload) -> "Share":
        dit = work.dit
        place = layout.place(rank)
        return Share(
            tokens=len(layout.tokens(rank, work.tokens)),
            ffn=len(layout.ffn(rank, dit.ffn)),
            inner=len(layout.heads(rank, dit.heads)) * dit.head_dim,
            queries=layout.ring_tokens(work.tokens)[place.ring],
            attended=layout.ulysses_heads(rank, dit.heads)[place.ulysses] * dit.head_dim,
        )
