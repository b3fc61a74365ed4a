"""Choosing a layout from device memory, link speed, head count and clip size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import H3Error, positive_number, whole_number
from ..parallel.layout import INPUT, INT8_INPUT, QKV, Layout
from ..runtime.devices import MAX_DEVICES
from ..runtime.memory import GIB, size_text
from .cost_model import Estimate, Hardware, Workload, estimate

MARGIN = 1.05  # how much faster a layout must look to displace a simpler one, so that noise does not decide
SLACK = 1.25  # the most by which the memory estimate is too high
MIN_CHUNK_HEADS, MAX_HEAD_CHUNKS, MIN_OVERLAP_TOKENS = 7, 4, 4096  # a head chunk must still fill the card


@dataclass(frozen=True)
class ParallelConfig:
    """What the user fixed. None is left to the planner."""

    tensor: int | None = None
    ulysses: int | None = None
    ring: int | None = None
    shares: tuple[float, ...] | None = None
    exchange: str | None = None
    head_chunks: int | None = None

    @staticmethod
    def checked(
        tensor: int | None, ulysses: int | None, ring: int | None, shares: str | Sequence[float] | None
    ) -> "ParallelConfig":
        def degree(name: str, value: int | None) -> int | None:
            return None if value is None else whole_number(name, value, 1, MAX_DEVICES)

        try:
            given = [float(part) for part in shares.split(",")] if isinstance(shares, str) else shares
            parts = None if given is None else tuple(positive_number("A share", part) for part in given)
        except (ValueError, TypeError):
            raise H3Error(f"shares is {shares!r}. Give one number per device, like 3,2.") from None
        return ParallelConfig(degree("tensor", tensor), degree("ulysses", ulysses), degree("ring", ring), parts)


def layouts(devices: int, heads: int, parallel: ParallelConfig, ring_allowed: bool = True) -> list[Layout]:
    """Every layout that honours the wishes, the simplest first."""
    shares = (1.0,) * devices if parallel.shares is None else parallel.shares
    if len(shares) != devices:
        raise H3Error(f"shares has {len(shares)} numbers for {devices} device(s). Give one per device, or none.")
    wished = {"tensor": parallel.tensor, "ulysses": parallel.ulysses, "ring": parallel.ring}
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


def survey(work: Workload, hardware: Hardware, parallel: ParallelConfig, ring_allowed: bool) -> list[Estimate]:
    """An estimate for every possible layout. Unequal cards get shares by speed, unless memory rules that out."""
    cards = hardware.cards
    found = layouts(len(cards), work.dit.heads, parallel, ring_allowed)
    if len(cards) > work.tokens:
        raise H3Error(
            f"This clip has {work.tokens} tokens, fewer than there are devices. Make it larger, or use fewer devices."
        )
    estimates = [estimate(_tuned(layout, work, hardware, parallel), work, hardware) for layout in found]
    if (
        parallel.shares is not None
        or len({(card.model, card.memory and round(card.memory / GIB / 4)) for card in cards}) == 1
    ):
        return estimates
    # Cards of one model share one figure, and tenths absorb the noise of measuring.
    fastest = {card.model: max(other.tflops for other in cards if other.model == card.model) for card in cards}
    options = [_in_tenths([fastest[card.model] for card in cards]), _in_tenths([card.memory or 1 for card in cards])]
    for index, even in enumerate(estimates):
        tried = [even, *(estimate(replace(even.layout, shares=shares), work, hardware) for shares in options)]
        estimates[index] = min(tried, key=lambda found: (max(found.load, 1.0), found.seconds))
    return estimates


def _tuned(layout: Layout, work: Workload, hardware: Hardware, parallel: ParallelConfig) -> Layout:
    """With the exchange that sends fewer bytes, in head chunks where transfers overlap with compute."""
    if layout.ulysses == 1:
        return layout
    dit, int8 = work.dit, work.int8 and all(card.int8 for card in hardware.cards)
    heads = dit.heads / (layout.tensor * layout.ulysses)
    narrower = dit.hidden * (1 if int8 else work.value_bytes) < 3 * heads * dit.head_dim * work.value_bytes
    # Ring has transfers of its own under way, and two of NCCL's groups at once can deadlock.
    overlaps = hardware.overlaps and layout.ring == 1 and work.tokens >= MIN_OVERLAP_TOKENS
    return replace(
        layout,
        exchange=parallel.exchange or (QKV if not narrower else INT8_INPUT if int8 else INPUT),
        head_chunks=parallel.head_chunks
        or (max(1, min(int(heads / MIN_CHUNK_HEADS), MAX_HEAD_CHUNKS)) if overlaps else 1),
    )


def _in_tenths(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(0.1, round(value / max(values), 1)) for value in values)


def best(estimates: Sequence[Estimate]) -> Estimate:
    """The simplest of the fastest layouts that fit; failing that, the one nearest to fitting.

    Changing the tensor parallelism reloads weights, so no more of it is taken than ends the streaming.
    """
    fitting = [found for found in estimates if found.load <= 1]
    if not fitting:
        least = min(found.load for found in estimates)
        return next(found for found in estimates if found.load <= least * MARGIN)
    whole = [found.layout.tensor for found in fitting if not found.from_host]
    fitting = [found for found in fitting if found.layout.tensor <= min(whole, default=found.layout.tensor)]
    quickest = min(found.seconds for found in fitting)
    return next(found for found in fitting if found.seconds <= quickest * MARGIN)


def plan(work: Workload, hardware: Hardware, parallel: ParallelConfig, ring_allowed: bool) -> Estimate:
    chosen = best(survey(work, hardware, parallel, ring_allowed))
    warnings = []
    for cost, card in zip(chosen.ranks, hardware.cards, strict=True):
        needs = f"Even with its blocks streamed, this clip needs about {size_text(cost.memory)} on each {card.model}"
        if card.free is not None and cost.memory > card.room and cost.memory > card.free * SLACK:
            raise H3Error(
                f"{needs}, which has {size_text(card.free)} free. Make the clip smaller, add devices, or close what "
                "else uses them."
            )
        if card.memory is not None and cost.memory > card.room:
            limit = "memory is set to" if card.memory == card.budget else "it may run out: what is free is"
            warnings.append(f"{needs}, and a reserve. But {limit} {size_text(card.memory)}.")
        if card.ram is not None and chosen.from_host > card.ram:
            warnings.append(
                f"Each step streams {size_text(chosen.from_host)} of weights, but only {size_text(card.ram)} of RAM is "
                "available, so they will come from the disk. Use a smaller file, or close other programs."
            )
    alone = estimate(Layout(1, 1, 1, (1.0,)), work, hardware)
    if alone.load <= 1 and chosen.seconds > max(alone.seconds, 1.0):
        warnings.append(
            f"The link between the devices is too slow to help: about {chosen.seconds:.1f} s a step, against "
            f"{alone.seconds:.1f} s on the first device alone."
        )
    return replace(chosen, warnings=tuple(dict.fromkeys(warnings)))
