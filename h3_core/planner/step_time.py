"""An estimate of a rank's time in one step: its kernels, and the transfers that they do not hide.

docs/layouts.md compares it with published timings.
"""

from dataclasses import dataclass

from ..parallel.layout import QKV, Layout
from .hardware import Card, Hardware
from .traffic import Traffic
from .workload import Share, Workload

MERGE_FLOPS = 5000  # what Ring's memory-bound float32 merge of one value costs, in matmul operations of equal time
# Choosing the tiles, and the other fixed work of a sparse call, costs each query as much as attending to this many
# more keys. It is fitted to the published times of comfy-kitchen's Sol kernel at 38,000 and 104,000 tokens.
SPARSE_OVERHEAD_KEYS = 6000


@dataclass(frozen=True)
class StepTime:
    """Where a rank's seconds go in one step."""

    attention: float
    linear: float  # the matmuls, and the memory passes around them
    waiting: float  # for other ranks' tensors, and for streamed blocks

    @property
    def total(self) -> float:
        return self.attention + self.linear + self.waiting

    def plus(self, other: "StepTime", times: float) -> "StepTime":
        return StepTime(
            self.attention + times * other.attention,
            self.linear + times * other.linear,
            self.waiting + times * other.waiting,
        )


def step_time(
    layout: Layout, rank: int, work: Workload, hardware: Hardware, traffic: Traffic, upload_seconds: float
) -> StepTime:
    """Estimate a rank's step. `upload_seconds` is how long its streamed blocks take to arrive, in all."""
    card = hardware.cards[rank]
    share = Share.of(layout, rank, work)
    blocks = work.dit.blocks
    attention = _attention_seconds(layout, share, work, card)
    linear = _linear_seconds(layout, share, work, card)
    projection = card.matmul_seconds(2 * share.queries * work.dit.hidden * 3 * share.attended, work.int8)

    def seconds_along(axis: str, sent_bytes: int) -> float:
        group = next(group for group in layout.groups(axis) if rank in group)
        return sent_bytes / hardware.send_rate(group)

    ring = seconds_along("ring", traffic.ring)
    before = seconds_along("ulysses", traffic.before_attention)
    after = seconds_along("ulysses", traffic.after_attention)
    transfers = seconds_along("tensor", traffic.tensor) + ring + before + after

    overlapped = 0.0
    if hardware.overlaps:
        overlapped = min(ring, attention * (1 - 1 / layout.ring))  # a hop runs beside the previous chunk's attention
        overlapped += _overlapped_by_ulysses(layout, before, after, projection, attention, linear - projection)
    # Streamed blocks arrive behind compute, over the link that the overlapped transfers also use.
    stall = max(0.0, overlapped + upload_seconds / blocks - attention - linear)
    return StepTime(blocks * attention, blocks * linear, blocks * (transfers - overlapped + stall))


def _overlapped_by_ulysses(
    layout: Layout, before: float, after: float, projection: float, attention: float, rest: float
) -> float:
    """Return the seconds of a block's two exchanges that pass during its projection, its attention and the rest."""
    if layout.exchange == QKV:
        behind_projection = 0.0
        sent_by_heads = before + after
    else:  # the input hides behind all of the projection but that of the last tokens to arrive
        last_to_arrive = (1 - 1 / layout.ulysses) / layout.token_chunks
        behind_projection = min(before, projection * (1 - last_to_arrive))
        sent_by_heads = after
    behind_attention = min(sent_by_heads, attention) * (1 - 1 / layout.head_chunks)
    # The last head chunk's result returns by tokens, behind the rest of the block.
    behind_rest = min(after / layout.head_chunks, rest) * (1 - 1 / layout.token_chunks)
    return behind_projection + behind_attention + behind_rest


def _attention_seconds(layout: Layout, share: Share, work: Workload, card: Card) -> float:
    """Estimate one block's attention, as the mean over the sparse and the dense calls."""
    operations = 4 * share.queries * work.tokens * share.attended
    sparse_operations = operations * (work.sparse_density + SPARSE_OVERHEAD_KEYS / work.tokens)
    dense = (1 - work.sparse_share) * card.attention_seconds(operations)
    sparse = work.sparse_share * card.attention_seconds(sparse_operations, sparse=True)
    merges = card.matmul_seconds((layout.ring - 1) * share.queries * share.attended * MERGE_FLOPS)
    return dense + sparse + merges


def _linear_seconds(layout: Layout, share: Share, work: Workload, card: Card) -> float:
    """Estimate everything in one block but its attention."""
    weights = work.dit.block_weights(share.inner // work.dit.head_dim, share.ffn)
    matmuls = card.matmul_seconds(2 * share.tokens * weights, work.int8)
    return matmuls + card.pass_seconds(share.tokens * _values_moved(layout, share, work) * work.value_bytes)


def _values_moved(layout: Layout, share: Share, work: Workload) -> float:
    """Count the values that a block reads and writes for one token, outside its main matmuls and its attention."""
    hidden = work.dit.hidden
    swiglu = 3 * share.ffn
    layer_inputs = 2 * hidden + share.inner + share.ffn
    layer_outputs = 3 * share.inner + 2 * hidden + 2 * share.ffn

    values: float = 2 * 2 * hidden + 2 * 3 * hidden  # twice a norm with its modulation, and twice a gated residual
    values += 2 * 2 * share.inner  # the norm and RoPE of q and k
    if work.int8:  # each input is read and then written as bytes; the last quantiser reads the gate too, for SwiGLU
        values += 1.5 * layer_inputs + share.ffn
    else:
        values += swiglu
    if work.lora_bytes:  # its matmuls are so thin that memory bounds them, and it needs SwiGLU's result written out
        values += layer_inputs + 2 * layer_outputs + (swiglu if work.int8 else 0)
    if layout.ulysses > 1:
        values += 2 * share.inner  # attention's result is copied to its place
        if layout.exchange == QKV or work.int8:  # and so are q, k and v
            values += 2 * 3 * share.inner
    return values
