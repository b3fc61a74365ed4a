"""The bytes that a rank sends to the others. These are exact counts."""

from dataclasses import dataclass, replace

from ..parallel.layout import INPUT, INT8_INPUT, QKV, Layout, int8_packet_sections
from .workload import ControlNetWork, Share, Workload


@dataclass(frozen=True)
class Traffic:
    """The bytes that a rank sends in one block."""

    tensor: int
    ring: int
    before_attention: int  # under Ulysses: q, k and v, or the block's input
    after_attention: int

    @property
    def total(self) -> int:
        return self.tensor + self.ring + self.before_attention + self.after_attention


def block_traffic(layout: Layout, rank: int, share: Share, work: Workload) -> Traffic:
    """Count the bytes that a rank sends in one block."""
    hidden = work.dit.hidden
    value_bytes = work.value_bytes
    if layout.exchange == QKV:
        before_attention = 3 * share.tokens * (share.inner - share.attended) * value_bytes
    else:
        before_attention = (layout.ulysses - 1) * input_bytes(layout, share.tokens, work)
    next_in_ring = layout.ring_tokens(work.tokens)[(layout.place(rank).ring + 1) % layout.ring]
    return Traffic(
        tensor=2 * share.tokens * hidden * 2 * (layout.tensor - 1) // layout.tensor * value_bytes,  # two all-reduces
        ring=2 * share.attended * (work.tokens - next_in_ring) * value_bytes,
        before_attention=before_attention,
        after_attention=(share.queries - share.tokens) * share.attended * value_bytes,
    )


def layout_for(controlnet: ControlNetWork, layout: Layout) -> Layout:
    """Return the layout that a ControlNet's blocks run in. Their input travels in int8 only if they are int8 too."""
    return replace(layout, exchange=INPUT) if layout.exchange == INT8_INPUT and not controlnet.blocks.int8 else layout


def input_bytes(layout: Layout, tokens: int, work: Workload) -> int:
    """Return the size of that many tokens of a block's input, in the form in which they travel."""
    if layout.exchange == INT8_INPUT:
        return sum(int8_packet_sections(tokens, work.dit.hidden, work.qkv_lora_rank or 0, work.value_bytes))
    return tokens * work.dit.hidden * work.value_bytes
