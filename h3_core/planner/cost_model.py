"""What one forward costs each rank of a layout, in memory, bytes sent and time. Every figure is an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from ..architecture import DiTConfig
from ..attention.sparse.vsa import GATHERED_ON_DEVICE
from ..attention.sparse.vsa_tiles import Tiling
from ..parallel.layout import INT8_INPUT, QKV, Layout
from ..runtime.memory import CHUNK_TOKENS, SPARSE_HEADS, STREAM_SLOTS, resident_count, usable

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
    tiling: Tiling | None = None  # under sparse attention
    int8: bool = False  # q, k and v round their input

    def block_bytes(self, heads: int, ffn: int, unprojected: int = 0) -> int:
        """`unprojected` of the heads have their q, k and v on other ranks."""
        weights = self.dit.block_weights(heads, ffn) - 3 * unprojected * self.dit.head_dim * self.dit.hidden
        own = weights * (self.weight_bytes or self.value_bytes)
        return int(own + self.lora_bytes / self.dit.blocks)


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

    tokens: int
    ffn: int
    inner: int  # channels of the heads that it holds
    queries: int  # tokens after Ulysses' exchange
    attended: int  # and their channels


def _rank_cost(layout: Layout, rank: int, work: Workload, hardware: Hardware) -> RankCost:
    dit, place, card = work.dit, layout.place(rank), hardware.cards[rank]
    heads, ring_tokens = len(layout.heads(rank, dit.heads)), layout.ring_tokens(work.tokens)
    own = _Share(
        tokens=len(layout.tokens(rank, work.tokens)),
        ffn=len(layout.ffn(rank, dit.ffn)),
        inner=heads * dit.head_dim,
        queries=ring_tokens[place.ring],
        attended=layout.ulysses_heads(rank, dit.heads)[place.ulysses] * dit.head_dim,
    )
    unprojected = heads - len(layout.projected_heads(rank, dit.heads))
    activations, block = _activations(layout, own, work), work.block_bytes(heads, own.ffn, unprojected)
    streamed = dit.blocks - resident_count([block] * dit.blocks, card.room - activations)

    size, token = work.value_bytes, dit.hidden + 4 if layout.exchange == INT8_INPUT else dit.hidden * work.value_bytes
    there = 3 * (own.inner - own.attended) * size if layout.exchange == QKV else (layout.ulysses - 1) * token
    there, back = own.tokens * there, (own.queries - own.tokens) * own.attended * size
    sent = {  # bytes per block
        "tensor": 2 * own.tokens * dit.hidden * 2 * (layout.tensor - 1) // layout.tensor * size,
        "ulysses": there + back,
        "ring": 2 * own.attended * (work.tokens - ring_tokens[(place.ring + 1) % layout.ring]) * size,
    }
    transfer = {}
    for axis, count in sent.items():
        group = next(group for group in layout.groups(axis) if rank in group)
        one_machine = len({hardware.cards[member].machine for member in group}) == 1
        transfer[axis] = count / (hardware.link if one_machine else hardware.network)
    rate = card.tflops * 1e12 * EFFICIENCY
    attention = 4 * own.queries * work.tokens * own.attended / rate * (work.tiling.density if work.tiling else 1)
    merges = (layout.ring - 1) * own.queries * own.attended * MERGE_FLOPS
    compute = (2 * own.tokens * dit.block_weights(heads, own.ffn) + merges) / rate + attention
    # A transfer hides behind the compute beside it: Ring's hops and all head chunks but one have attention,
    # and a gathered input has the projection of the rank's own tokens.
    gathering = 0.0 if layout.exchange == QKV else transfer["ulysses"] * there / max(1, there + back)
    hidden = min(transfer["ring"], attention * (1 - 1 / layout.ring))
    hidden += min(transfer["ulysses"] - gathering, attention) * (1 - 1 / layout.head_chunks)
    hidden += min(gathering, 6 * own.tokens * dit.hidden * own.attended / rate)
    hidden *= hardware.overlaps
    upload = streamed * block / card.upload if card.upload else 0.0
    if card.ram is not None and (from_host := streamed * work.block_bytes(dit.heads, dit.ffn)) > card.ram:
        upload = max(upload, from_host / DISK_RATE)
    # Streamed blocks arrive behind compute, over the link that the hidden transfers also use.
    seconds = max(compute, hidden + upload / dit.blocks) + sum(transfer.values()) - hidden
    return RankCost(
        weights=block * (dit.blocks - streamed + STREAM_SLOTS * bool(streamed)),
        activations=activations,
        streamed_blocks=streamed,
        streamed=streamed * block,
        sent=dit.blocks * sum(sent.values()),
        seconds=dit.blocks * seconds,
    )


def _activations(layout: Layout, own: _Share, work: Workload) -> int:
    """The peak over a block's stages, in bytes."""
    dit, chunk = work.dit, min(own.tokens, CHUNK_TOKENS)
    state, one, gathered = own.tokens * dit.hidden, own.tokens * own.inner, own.queries * own.attended
    head_chunks, gathers = layout.head_chunks, layout.exchange != QKV
    tokens, inner = (chunk, own.attended) if gathers else (own.tokens, own.inner)  # projected at once
    projecting = state + 3 * (gathered if gathers else one) + 3 * chunk * inner // 2
    if gathers:  # the copies that are sent, the tokens that arrive, and a quantised product before it takes its place
        projecting += state * (layout.ulysses - 1) * (layout.ulysses > 2) + (own.queries - own.tokens) * dit.hidden
        projecting += chunk * (dit.hidden * (layout.exchange == INT8_INPUT) + 3 * inner * bool(work.weight_bytes))
    feeding = state + chunk * (2 * own.ffn + dit.hidden)
    if work.weight_bytes:  # a widened matrix or a kernel's 32-bit sums, and a rotated or rounded input
        matrix = dit.hidden * max(own.ffn, 3 * inner)
        projecting += tokens * dit.hidden + max(matrix, 2 * tokens * inner)
        feeding += chunk * own.ffn + max(matrix, 2 * chunk * own.ffn)
    attending = 4 * gathered + one * (layout.ulysses > 1)  # with the results that arrive meanwhile
    if layout.ring > 1:  # the chunk in use, the one arriving, and the float32 result
        attending += 4 * max(layout.ring_tokens(work.tokens)) * own.attended + gathered * 4 // work.value_bytes
    if work.tiling:  # a few heads' tiles and result, their float32 scores, and the copied keys and values
        heads, tiles = min(own.attended // dit.head_dim, SPARSE_HEADS), len(work.tiling.slots)
        attending += heads * (5 * work.tiling.slots.numel() * dit.head_dim + 8 * tiles**2 // work.value_bytes)
        attending += min(4 * GATHERED_ON_DEVICE, 2 * heads * tiles * work.tiling.slots.numel() * dit.head_dim)
    exchanging = 0
    if layout.ulysses > 1 and not gathers:  # all q, k and v, and each head chunk under way both as sent and as received
        exchanging = (
            3 * one
            + (3 * one + 3 * gathered) * min(head_chunks, 2) // head_chunks
            + (one + gathered) * max(0, head_chunks - 2) // head_chunks
        )
    summing = 2 * state if layout.tensor > 1 else 0  # a block's result, and the other slices' as they arrive
    modulation = 2 * 4 * 18 * dit.blocks * dit.hidden  # four levels of one step, and their stacked copy
    small = (
        own.queries if gathers else own.tokens
    ) * 2 * dit.head_dim + own.tokens * 24 * dit.video_channels  # rotary angles, latents and velocities
    peak = max(projecting, feeding, attending, exchanging, summing)
    return (state * (1 + work.kept_states) + peak + modulation + small) * work.value_bytes
