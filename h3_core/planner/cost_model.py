"""What one forward costs each rank of a layout, in memory, bytes sent and time. Every figure is an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

from ..architecture import DiTConfig
from ..attention.config import AttentionConfig
from ..attention.pattern import Dense, Segment
from ..parallel.layout import INT8_INPUT, QKV, Layout, int8_packet_sections
from ..runtime.memory import CHUNK_TOKENS, STREAM_SLOTS, resident_count, usable

EFFICIENCY = 0.8  # of the bare matrix-product rate that a whole forward reaches
MERGE_FLOPS = 5000  # what Ring's memory-bound float32 merge of one value costs, in matrix operations of equal time
DISK_RATE = 1.5e9  # bytes a second, for streamed blocks that the page cache cannot hold


@dataclass(frozen=True)
class Card:
    model: str
    free: int | None  # bytes that one rank could use; None for no limit
    tflops: float
    machine: int = 0
    upload: float | None = None  # bytes a second from the host; None where weights are used in place
    ram: int | None = None  # available on its machine
    budget: int | None = None  # the user's
    int8: bool = False  # it multiplies int8 layers in int8

    @property
    def memory(self) -> int | None:
        return min((limit for limit in (self.free, self.budget) if limit is not None), default=None)

    @property
    def room(self) -> float:
        """For weights and activations."""
        return math.inf if self.memory is None else max(1, usable(self.memory))


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Card, ...]
    link: float  # bytes a second that a rank can send within a machine
    network: float  # and between machines
    overlaps: bool = True  # transfers proceed during compute; on CPUs they take the same cores

    def within(self, budgets: Sequence[int]) -> "Hardware":
        """One budget for all cards, one for each, or none."""
        cards = tuple(replace(card, budget=budget) for card, budget in zip(self.cards, cycle(budgets), strict=False))
        return replace(self, cards=cards or self.cards)


@dataclass(frozen=True)
class Workload:
    dit: DiTConfig
    tokens: int
    value_bytes: int
    weight_bytes: float | None = None  # per weight of the blocks, where they are held in less than a value's
    lora_bytes: int = 0  # over all blocks
    kept_states: int = 0  # copies of a rank's tokens that the step cache holds
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    segments: tuple[Segment, ...] = ()  # of the packed sequence, for a sparse pattern
    int8: bool = False  # the QKV projections can take their input in int8
    qkv_lora_rank: int = 0  # low-rank activations that then travel with each token

    def block_bytes(self, heads: int, ffn: int, unprojected: int = 0) -> int:
        """Return the size of a rank's shard of a block. Other ranks project `unprojected` of its heads."""
        weights = self.dit.block_weights(heads, ffn) - 3 * unprojected * self.dit.head_dim * self.dit.hidden
        base = weights * (self.weight_bytes or self.value_bytes)
        return int(base + self.lora_bytes / self.dit.blocks)


@dataclass(frozen=True)
class RankCost:
    weights: int  # on the device, with those that are passing through
    activations: int
    streamed_blocks: int
    streamed: int
    sent: int
    seconds: float

    @property
    def memory(self) -> int:
        return self.weights + self.activations


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    ranks: tuple[RankCost, ...]
    load: float  # of the fullest device: above 1 does not fit
    from_host: int  # bytes of the files that every step reads
    warnings: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return max(rank.seconds for rank in self.ranks)


def estimate(layout: Layout, work: Workload, hardware: Hardware) -> Estimate:
    costs = tuple(_rank_cost(layout, rank, work, hardware) for rank in range(layout.size))
    load = max(cost.memory / card.room for cost, card in zip(costs, hardware.cards, strict=False))
    from_host = max(cost.streamed_blocks for cost in costs) * work.block_bytes(work.dit.heads, work.dit.ffn)
    return Estimate(layout, costs, load, from_host)


@dataclass(frozen=True)
class _Share:
    """A rank's part of one block."""

    tokens: int  # that it carries through the block
    ffn: int  # feed-forward channels whose weights it holds
    inner: int  # attention channels whose weights it holds
    queries: int  # tokens that it attends with, after Ulysses' exchange
    attended: int  # and their channels

    @staticmethod
    def of(layout: Layout, rank: int, work: Workload) -> "_Share":
        dit, place = work.dit, layout.place(rank)
        return _Share(
            tokens=len(layout.tokens(rank, work.tokens)),
            ffn=len(layout.ffn(rank, dit.ffn)),
            inner=len(layout.heads(rank, dit.heads)) * dit.head_dim,
            queries=layout.ring_tokens(work.tokens)[place.ring],
            attended=layout.ulysses_heads(rank, dit.heads)[place.ulysses] * dit.head_dim,
        )


@dataclass(frozen=True)
class _Traffic:
    """The bytes that a rank sends in one block."""

    tensor: int
    ring: int
    before_attention: int  # under Ulysses: q, k and v, or the block's input
    after_attention: int

    @property
    def total(self) -> int:
        return self.tensor + self.ring + self.before_attention + self.after_attention


def _rank_cost(layout: Layout, rank: int, work: Workload, hardware: Hardware) -> RankCost:
    dit, card = work.dit, hardware.cards[rank]
    share = _Share.of(layout, rank, work)
    heads = len(layout.heads(rank, dit.heads))
    block_bytes = work.block_bytes(heads, share.ffn, heads - len(layout.projected_heads(rank, dit.heads)))
    activations = _activation_bytes(layout, share, work, card)
    streamed = dit.blocks - resident_count([block_bytes] * dit.blocks, card.room - activations)
    upload_seconds = streamed * block_bytes / card.upload if card.upload else 0.0
    read_from_host = streamed * work.block_bytes(dit.heads, dit.ffn)
    if card.ram is not None and read_from_host > card.ram:
        upload_seconds = max(upload_seconds, read_from_host / DISK_RATE)
    traffic = _traffic(layout, rank, share, work)
    return RankCost(
        weights=block_bytes * (dit.blocks - streamed + (STREAM_SLOTS if streamed else 0)),
        activations=activations,
        streamed_blocks=streamed,
        streamed=streamed * block_bytes,
        sent=dit.blocks * traffic.total,
        seconds=dit.blocks * _block_seconds(layout, rank, work, hardware, traffic, upload_seconds / dit.blocks),
    )


def _traffic(layout: Layout, rank: int, share: _Share, work: Workload) -> _Traffic:
    hidden, value_bytes = work.dit.hidden, work.value_bytes
    if layout.exchange == QKV:
        before_attention = 3 * share.tokens * (share.inner - share.attended) * value_bytes
    else:
        before_attention = (layout.ulysses - 1) * _input_bytes(layout, share.tokens, work)
    next_in_ring = layout.ring_tokens(work.tokens)[(layout.place(rank).ring + 1) % layout.ring]
    return _Traffic(
        tensor=2 * share.tokens * hidden * 2 * (layout.tensor - 1) // layout.tensor * value_bytes,  # two all-reduces
        ring=2 * share.attended * (work.tokens - next_in_ring) * value_bytes,
        before_attention=before_attention,
        after_attention=(share.queries - share.tokens) * share.attended * value_bytes,
    )


def _input_bytes(layout: Layout, tokens: int, work: Workload) -> int:
    """Return the size of that many tokens of a block's input, in the form in which they travel."""
    if layout.exchange == INT8_INPUT:
        return sum(int8_packet_sections(tokens, work.dit.hidden, work.qkv_lora_rank, work.value_bytes))
    return tokens * work.dit.hidden * work.value_bytes


def _block_seconds(
    layout: Layout, rank: int, work: Workload, hardware: Hardware, traffic: _Traffic, upload: float
) -> float:
    """Return a block's compute, plus the part of each transfer that it does not hide."""
    dit, share = work.dit, _Share.of(layout, rank, work)
    flops = hardware.cards[rank].tflops * 1e12 * EFFICIENCY
    attention = 4 * share.queries * work.tokens * share.attended / flops * work.attention.pattern.density(work.segments)
    matmuls = 2 * share.tokens * dit.block_weights(share.inner // dit.head_dim, share.ffn) / flops
    projection = 2 * share.queries * dit.hidden * 3 * share.attended / flops
    merges = (layout.ring - 1) * share.queries * share.attended * MERGE_FLOPS / flops

    def seconds_along(axis: str, count: int) -> float:
        group = next(group for group in layout.groups(axis) if rank in group)
        one_machine = len({hardware.cards[member].machine for member in group}) == 1
        return count / (hardware.link if one_machine else hardware.network)

    ring = seconds_along("ring", traffic.ring)
    before = seconds_along("ulysses", traffic.before_attention)
    after = seconds_along("ulysses", traffic.after_attention)
    transfers = seconds_along("tensor", traffic.tensor) + ring + before + after

    hidden = min(ring, attention * (1 - 1 / layout.ring))  # every hop runs beside the previous chunk's attention
    by_heads = after
    if layout.exchange == QKV:
        by_heads += before
    else:  # the input hides behind all of the projection but that of the last tokens to arrive
        hidden += min(before, projection * (1 - (1 - 1 / layout.ulysses) / layout.token_chunks))
    behind_attention = min(by_heads, attention) * (1 - 1 / layout.head_chunks)
    # The last head chunk's result returns by tokens, behind the rest of the block.
    behind_feed_forward = min(after / layout.head_chunks, matmuls - projection) * (1 - 1 / layout.token_chunks)
    hidden = hidden + behind_attention + behind_feed_forward if hardware.overlaps else 0.0
    # Streamed blocks arrive behind compute, over the link that the hidden transfers also use.
    return max(matmuls + attention + merges, hidden + upload) + transfers - hidden


def _activation_bytes(layout: Layout, share: _Share, work: Workload, card: Card) -> int:
    """Return the peak of a forward: what lives throughout, plus the most that one stage of a block adds."""
    dit = work.dit
    # Otherwise a quantised layer dequantises its matrix for each call. Older cards, in float32, keep 32-bit sums.
    dequantises = work.weight_bytes is not None and not (work.int8 and card.int8 and work.value_bytes == 2)
    rope_tokens = share.tokens if layout.exchange == QKV else share.queries
    throughout = (
        share.tokens * dit.hidden * (1 + work.kept_states)  # the hidden states, and the cache's copies
        + 2 * 4 * 18 * dit.blocks * dit.hidden  # AdaLN's modulation for four timesteps, and its stacked copy
        + rope_tokens * 2 * dit.head_dim
        + share.tokens * 24 * dit.video_channels  # latents and velocities, in float32
    )
    stages = (
        _projection_values(layout, share, work, dequantises),
        _attention_values(layout, share, work),
        _feed_forward_values(layout, share, work, dequantises),
    )
    return (throughout + max(stages)) * work.value_bytes


def _projection_values(layout: Layout, share: _Share, work: Workload, dequantises: bool) -> int:
    """Count the values alive while q, k and v are computed."""
    hidden = work.dit.hidden
    values = share.tokens * hidden  # the modulated input
    if layout.exchange == QKV:
        at_once, outputs = share.tokens, 3 * share.inner
        values += share.tokens * outputs
    else:
        at_once, outputs = min(share.tokens, CHUNK_TOKENS), 3 * share.attended
        sent_copies = (layout.ulysses - 1 if layout.ulysses > 2 else 0) + (layout.exchange == INT8_INPUT)
        travelling = sent_copies * share.tokens + share.queries - share.tokens
        values += share.queries * outputs + _input_bytes(layout, travelling, work) // work.value_bytes
        if work.weight_bytes is not None:  # a quantised matmul's result, before it is copied to its place
            values += at_once * outputs
    norm_and_rope = min(at_once, CHUNK_TOKENS) * outputs // 2
    if dequantises:  # the rotated input, and the matrix or the 32-bit sums
        sums = 2 * at_once * outputs if work.value_bytes > 2 else 0
        return values + max(norm_and_rope, at_once * hidden + max(hidden * outputs, sums))
    return values + max(norm_and_rope, at_once * hidden // 2)


def _attention_values(layout: Layout, share: _Share, work: Workload) -> int:
    """Count the values alive during attention."""
    dit = work.dit
    local = share.tokens * share.inner  # one of q, k and v for the rank's own tokens
    gathered = share.queries * share.attended  # and for its own heads
    values = 4 * gathered  # q, k, v and the result
    if layout.ulysses > 1:
        values += local - share.tokens * share.attended  # the other ranks' results, as they arrive
        if layout.ulysses > 2:  # and the packets for them
            values += gathered - share.tokens * share.attended
    if layout.ulysses > 1 and layout.exchange == QKV:
        # The projected q, k and v stay. Of those that travel, two head chunks are alive at once, as sent and received.
        in_flight = min(layout.head_chunks, 2) / layout.head_chunks
        results = (values - 3 * gathered) * (1 - 1 / layout.head_chunks)
        values = max(values if layout.head_chunks == 1 else 0, int(3 * (local + gathered) * in_flight + results))
        values += 3 * local
    if layout.ring > 1:  # the keys and values in use, those arriving, and the float32 result
        values += 4 * max(layout.ring_tokens(work.tokens)) * share.attended + gathered * 4 // work.value_bytes
    if dit.has_vsa_gates or not isinstance(work.attention.pattern, Dense):
        # The input of the coarse gate, which a LoRA may add.
        values += share.tokens * dit.hidden
    heads = share.attended // dit.head_dim
    workspace = work.attention.pattern.workspace_bytes(work.segments, heads, dit.head_dim, work.value_bytes)
    return values + workspace // work.value_bytes


def _feed_forward_values(layout: Layout, share: _Share, work: Workload, dequantises: bool) -> int:
    """Count the values alive during the feed-forward, which takes a chunk of tokens at a time."""
    hidden = work.dit.hidden
    at_once = min(share.tokens, CHUNK_TOKENS)
    values = share.tokens * share.inner  # attention's result for all tokens
    if layout.token_chunks > 1:  # the last head chunk, as it is sent and as it arrives
        values += 2 * share.queries * share.attended // layout.head_chunks
    values += at_once * (hidden + 3 * share.ffn)
    if dequantises:
        sums = 4 * at_once * share.ffn if work.value_bytes > 2 else 0
        values += max(2 * hidden * share.ffn, sums)
    return values
