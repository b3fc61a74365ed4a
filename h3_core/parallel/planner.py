"""Choosing a layout from device memory, link speed, head count and clip size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..architecture import DiTConfig
from ..devices import MAX_DEVICES
from ..errors import H3Error, positive_number, whole_number
from .layout import Layout

GIB = 2**30
EFFICIENCY = 0.8  # of the bare matrix-product rate that a whole forward reaches
RESERVE = 5 * GIB // 2  # for the libraries' buffers, fragmentation, and the layers that are streamed through
MERGE_FLOPS = 5000  # what Ring's memory-bound float32 merge of one value costs, in matrix operations of equal time
MARGIN = 1.05  # how much faster Ring must look to displace Ulysses, so that noise in the timings does not decide


@dataclass(frozen=True)
class Card:
    model: str
    memory: int | None  # bytes that one rank may use; None for no limit
    tflops: float
    machine: int = 0


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Card, ...]
    link: float  # bytes a second that a rank can send within a machine
    network: float  # and between machines
    overlaps: bool = True  # transfers proceed during compute; on CPUs they take the same cores


@dataclass(frozen=True)
class Workload:
    dit: DiTConfig
    rows: int
    value_bytes: int
    decoder_bytes: int = 0  # the video decoder stays loaded beside the transformer
    weight_bytes: float | None = None  # per weight of a quantised transformer


@dataclass(frozen=True)
class Wishes:
    """What the user fixed. None is left to the planner."""

    tensor: int | None = None
    ulysses: int | None = None
    ring: int | None = None
    shares: tuple[float, ...] | None = None

    @staticmethod
    def checked(
        tensor: int | None, ulysses: int | None, ring: int | None, shares: str | Sequence[float] | None
    ) -> "Wishes":
        def degree(name: str, value: int | None) -> int | None:
            return None if value is None else whole_number(name, value, 1, MAX_DEVICES)

        try:
            given = [float(part) for part in shares.split(",")] if isinstance(shares, str) else shares
            parts = None if given is None else tuple(positive_number("A share", part) for part in given)
        except (ValueError, TypeError):
            raise H3Error(f"shares is {shares!r}. Give one number per device, like 3,2.") from None
        return Wishes(degree("tensor", tensor), degree("ulysses", ulysses), degree("ring", ring), parts)


@dataclass(frozen=True)
class RankCost:
    """Of one forward."""

    weights: int
    activations: int
    sent: int
    seconds: float

    @property
    def memory(self) -> int:
        return self.weights + self.activations + RESERVE


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    ranks: tuple[RankCost, ...]
    load: float  # of the fullest device: above 1 does not fit
    warnings: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return max(rank.seconds for rank in self.ranks)


def layouts(devices: int, heads: int, wishes: Wishes, ring_allowed: bool = True) -> list[Layout]:
    """Every layout that honours the wishes, the simplest first."""
    shares = (1.0,) * devices if wishes.shares is None else wishes.shares
    if len(shares) != devices:
        raise H3Error(f"shares has {len(shares)} numbers for {devices} device(s). Give one per device, or none.")
    wished = {"tensor": wishes.tensor, "ulysses": wishes.ulysses, "ring": wishes.ring}
    degrees = range(1, devices + 1)
    found = [Layout(t, devices // (t * r), r, shares) for t in degrees for r in degrees if devices % (t * r) == 0]
    found = [
        layout
        for layout in found
        if all(
            wish in (None, got)
            for wish, got in zip(wished.values(), (layout.tensor, layout.ulysses, layout.ring), strict=True)
        )
    ]
    if not found:
        given = ", ".join(f"{name}={value}" for name, value in wished.items() if value)
        raise H3Error(
            f"{given} does not fit {devices} device(s): tensor x ulysses x ring must equal the device count. "
            "Change the degrees or the devices, or leave the degrees unset."
        )
    found = [layout for layout in found if layout.tensor * layout.ulysses <= heads]
    if not found:
        raise H3Error(
            f"tensor x ulysses exceeds the model's {heads} attention heads. Move devices to ring, or use fewer."
        )
    found = [layout for layout in found if ring_allowed or layout.ring == 1]
    if not found:
        raise H3Error(
            "These degrees need Ring, but the attention backend gives no log-sum-exp. Use attention=auto, or ring=1."
        )
    return found


def estimate(layout: Layout, work: Workload, hardware: Hardware) -> Estimate:
    costs = tuple(_rank_cost(layout, rank, work, hardware) for rank in range(layout.size))
    loads = [cost.memory / card.memory for cost, card in zip(costs, hardware.cards, strict=False) if card.memory]
    return Estimate(layout, costs, max(loads, default=0.0))


def _rank_cost(layout: Layout, rank: int, work: Workload, hardware: Hardware) -> RankCost:
    dit, place = work.dit, layout.place(rank)
    rows, ffn = len(layout.rows(rank, work.rows)), len(layout.ffn(rank, dit.ffn))
    heads = len(layout.heads(rank, dit.heads))
    inner = heads * dit.head_dim
    chunks = layout.ring_rows(work.rows)
    queries = chunks[place.ring]
    attended = layout.ulysses_heads(rank, dit.heads)[place.ulysses] * dit.head_dim
    block_weights = dit.block_weights(heads, ffn)

    sent = {  # values per block
        "tensor": 2 * rows * dit.hidden * 2 * (layout.tensor - 1) // layout.tensor,
        "ulysses": 3 * rows * (inner - attended) + (queries - rows) * attended,
        "ring": 2 * attended * (work.rows - chunks[(place.ring + 1) % layout.ring]),
    }
    transfer = {}
    for axis, values in sent.items():
        group = next(group for group in layout.groups(axis) if rank in group)
        one_machine = len({hardware.cards[member].machine for member in group}) == 1
        transfer[axis] = values * work.value_bytes / (hardware.link if one_machine else hardware.network)
    rate = hardware.cards[rank].tflops * 1e12 * EFFICIENCY
    attention = 4 * queries * work.rows * attended / rate
    hidden_ring = min(transfer["ring"], attention * (1 - 1 / layout.ring)) if hardware.overlaps else 0.0
    merges = (layout.ring - 1) * queries * attended * MERGE_FLOPS
    seconds = (2 * rows * block_weights + merges) / rate + attention + sum(transfer.values()) - hidden_ring

    in_attention = 6 * rows * inner  # the projection's three, normalised q and k, and the result
    if layout.ulysses > 1:
        in_attention += 2 * rows * inner + 3 * queries * attended
    if layout.ring > 1:
        in_attention += 4 * max(chunks) * attended + queries * attended * 4 // work.value_bytes
    activations = 3 * rows * dit.hidden + max(in_attention, 2 * rows * ffn)
    return RankCost(
        weights=int(dit.blocks * block_weights * (work.weight_bytes or work.value_bytes)) + work.decoder_bytes,
        activations=activations * work.value_bytes,
        sent=dit.blocks * sum(sent.values()) * work.value_bytes,
        seconds=dit.blocks * seconds,
    )


def survey(work: Workload, hardware: Hardware, wishes: Wishes, ring_allowed: bool) -> list[Estimate]:
    """An estimate for every possible layout. Unequal cards get shares by speed, unless memory rules that out."""
    cards = hardware.cards
    found = layouts(len(cards), work.dit.heads, wishes, ring_allowed)
    if len(cards) > work.rows:
        raise H3Error(
            f"This clip has {work.rows} tokens, fewer than there are devices. Make it larger, or use fewer devices."
        )
    estimates = [estimate(layout, work, hardware) for layout in found]
    if (
        wishes.shares is not None
        or len({(card.model, card.memory and round(card.memory / GIB / 4)) for card in cards}) == 1
    ):
        return estimates
    # Cards of one model share one figure, and tenths absorb the noise of measuring.
    fastest = {card.model: max(other.tflops for other in cards if other.model == card.model) for card in cards}
    room = [max(1, (card.memory or 0) - work.decoder_bytes - RESERVE) for card in cards]
    options = [_in_tenths([fastest[card.model] for card in cards]), _in_tenths(room)]
    for index, even in enumerate(estimates):
        degrees = even.layout.tensor, even.layout.ulysses, even.layout.ring
        tried = [even, *(estimate(Layout(*degrees, shares), work, hardware) for shares in options)]
        estimates[index] = min(tried, key=lambda found: (max(found.load, 1.0), found.seconds))
    return estimates


def _in_tenths(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(0.1, round(value / max(values), 1)) for value in values)


def best(estimates: Sequence[Estimate]) -> Estimate:
    """The fastest layout with the least tensor parallelism that fits; failing that, the one nearest to fitting.

    Tensor parallelism moves more bytes than the other axes and changing it reloads weights, so it serves memory only.
    """
    fitting = [found for found in estimates if found.load <= 1]
    if not fitting:
        return min(estimates, key=lambda found: found.load)
    fitting = [found for found in fitting if found.layout.tensor == min(other.layout.tensor for other in fitting)]
    quickest = min(found.seconds for found in fitting)
    return next(found for found in fitting if found.seconds <= quickest * MARGIN)


def plan(work: Workload, hardware: Hardware, wishes: Wishes, ring_allowed: bool) -> Estimate:
    chosen = best(survey(work, hardware, wishes, ring_allowed))
    for cost, card in zip(chosen.ranks, hardware.cards, strict=True):
        if card.memory is not None and cost.weights > card.memory:
            raise H3Error(
                f"The weights take {cost.weights / GIB:.1f} GiB a device under {chosen.layout}, but a {card.model} has "
                f"{card.memory / GIB:.1f} GiB free. Add devices, leave tensor unset, or close what else uses them."
            )
    warnings = []
    if chosen.load > 1:
        warnings.append(f"This clip may run out of memory: it needs about {chosen.load:.0%} of what is free.")
    alone = estimate(Layout(1, 1, 1, (1.0,)), work, hardware)
    if alone.load <= 1 and chosen.seconds > max(alone.seconds, 1.0):
        warnings.append(
            f"The link between the devices is too slow to help: about {chosen.seconds:.1f} s a step, against "
            f"{alone.seconds:.1f} s on the first device alone."
        )
    return replace(chosen, warnings=tuple(warnings))
