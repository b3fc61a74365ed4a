"""Choosing a layout from device memory, link speed, head count and clip size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import H3Error, one_of, positive_number, whole_number
from ..parallel.layout import EXCHANGES, INPUT, INT8_INPUT, QKV, Layout
from ..runtime.devices import MAX_DEVICES
from ..runtime.memory import GIB, size_text
from .cost_model import Estimate, estimate
from .hardware import Card, Hardware
from .workload import Workload

MARGIN = 1.05  # how much faster a layout must look to displace a simpler one, so that noise does not decide
SLACK = 1.25  # the most by which the memory estimate is too high
MIN_CHUNK_HEADS = 7  # a head chunk must still fill the card
PLANNED_HEAD_CHUNKS = 4  # the most that the planner takes by itself
MAX_HEAD_CHUNKS = 28  # the heads of one rank in two
MIN_OVERLAP_TOKENS = 4096  # a shorter sequence is not worth sending in chunks
EXCHANGE_CHOICES = ("auto", *EXCHANGES)


@dataclass(frozen=True)
class ParallelConfig:
    """The parts of a layout that the user fixed. None is left to the planner."""

    tensor: int | None = None
    ulysses: int | None = None
    ring: int | None = None
    shares: tuple[float, ...] | None = None
    exchange: str | None = None
    head_chunks: int | None = None

    @staticmethod
    def checked(
        tensor: int | None = None,
        ulysses: int | None = None,
        ring: int | None = None,
        shares: str | Sequence[float] | None = None,
        exchange: str = "auto",
        head_chunks: int | None = None,
    ) -> "ParallelConfig":
        """Make the settings from the user's values, or raise an H3Error."""
        config = ParallelConfig(
            tensor=_count("tensor", tensor, MAX_DEVICES),
            ulysses=_count("ulysses", ulysses, MAX_DEVICES),
            ring=_count("ring", ring, MAX_DEVICES),
            shares=None if shares is None else _parse_shares(shares),
            exchange=None if one_of("exchange", exchange, EXCHANGE_CHOICES) == "auto" else exchange,
            head_chunks=_count("head_chunks", head_chunks, MAX_HEAD_CHUNKS),
        )
        if config.head_chunks in (None, 1):
            return config
        if config.ring not in (None, 1):
            raise H3Error(
                f"head_chunks is {head_chunks} and ring is {ring}, but their transfers can deadlock together. Leave "
                "one of them at its default (0 on the node)."
            )
        return replace(config, ring=1)

    def allows(self, layout: Layout) -> bool:
        """Return whether a layout has the degrees that are fixed."""
        return (
            self.tensor in (None, layout.tensor)
            and self.ulysses in (None, layout.ulysses)
            and self.ring in (None, layout.ring)
        )


def _count(name: str, value: int | None, most: int) -> int | None:
    return None if value is None else whole_number(name, value, 1, most)


def _parse_shares(shares: str | Sequence[float]) -> tuple[float, ...]:
    try:
        parts = [float(part) for part in shares.split(",")] if isinstance(shares, str) else shares
        return tuple(positive_number("A share", part) for part in parts)
    except (ValueError, TypeError):
        raise H3Error(f"shares is {shares!r}. Give one number per device, like 3,2.") from None


def layouts(devices: int, heads: int, parallel: ParallelConfig, ring_allowed: bool = True) -> list[Layout]:
    """Return every layout that has the user's degrees, the simplest first. Raise if there is none."""
    shares = (1.0,) * devices if parallel.shares is None else parallel.shares
    if len(shares) != devices:
        raise H3Error(f"shares has {len(shares)} numbers for {devices} device(s). Give one per device, or none.")
    degrees = range(1, devices + 1)
    meshes = (
        Layout(tensor, devices // (tensor * ring), ring, shares)
        for tensor in degrees
        for ring in degrees
        if devices % (tensor * ring) == 0
    )
    candidates = [layout for layout in meshes if parallel.allows(layout)]
    if not candidates:
        fixed = {"tensor": parallel.tensor, "ulysses": parallel.ulysses, "ring": parallel.ring}
        given = ", ".join(f"{name}={value}" for name, value in fixed.items() if value)
        raise H3Error(
            f"{given} does not fit {devices} device(s): tensor x ulysses x ring must equal the device count. "
            "Change the degrees or the devices, or leave the degrees at their defaults (0 on the node)."
        )
    candidates = [layout for layout in candidates if layout.tensor * layout.ulysses <= heads]
    if not candidates:
        raise H3Error(
            f"tensor x ulysses exceeds the model's {heads} attention heads. Move devices to ring, or use fewer."
        )
    candidates = [layout for layout in candidates if ring_allowed or layout.ring == 1]
    if not candidates:
        raise H3Error(
            "These degrees need Ring, but the attention backend gives no log-sum-exp. Use attention=auto, or ring=1."
        )
    return candidates


def survey(work: Workload, hardware: Hardware, parallel: ParallelConfig, ring_allowed: bool) -> list[Estimate]:
    """Estimate every possible layout. Unequal cards get shares by speed, unless memory rules that out."""
    cards = hardware.cards
    candidates = layouts(len(cards), work.dit.heads, parallel, ring_allowed)
    if len(cards) > work.tokens:
        raise H3Error(
            f"This clip has {work.tokens} tokens, fewer than there are devices. Make it larger, or use fewer devices."
        )
    estimates = []
    for candidate in candidates:
        layout = _with_exchange(candidate, work, hardware, parallel)
        options = [layout]
        if parallel.shares is None:
            options += [replace(layout, shares=shares) for shares in _unequal_shares(cards)]
        tried = [estimate(option, work, hardware) for option in options]
        estimates.append(min(tried, key=lambda option: (max(option.load, 1.0), option.seconds)))
    return estimates


def _unequal_shares(cards: Sequence[Card]) -> list[tuple[float, ...]]:
    """Return shares by speed and shares by memory, or nothing if the cards are alike."""
    kinds = {(card.model, card.memory and round(card.memory / (4 * GIB))) for card in cards}
    if len(kinds) == 1:
        return []
    # Cards of one model share one figure, and tenths absorb the noise of measuring.
    speeds = [max(other.tflops for other in cards if other.model == card.model) for card in cards]
    return [_in_tenths(speeds), _in_tenths([card.memory or 1 for card in cards])]


def _in_tenths(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(0.1, round(value / max(values), 1)) for value in values)


def int8_exchange_obstacle(work: Workload, hardware: Hardware) -> str | None:
    """Return why Ulysses cannot send a block's input in int8, if it cannot."""
    if not work.int8:
        return "the transformer is not an int8 file"
    if work.qkv_lora_rank is None:
        return "a LoRA adds a full matrix to the QKV projection"
    if not all(card.int8 for card in hardware.cards):
        return "a device lacks comfy-kitchen's int8 kernel"
    return None


def _with_exchange(layout: Layout, work: Workload, hardware: Hardware, parallel: ParallelConfig) -> Layout:
    """Give a layout the exchange that sends the fewest bytes, in head chunks where transfers overlap with compute."""
    if layout.ulysses == 1:
        return layout
    dit = work.dit
    heads = dit.heads / (layout.tensor * layout.ulysses)
    obstacle = int8_exchange_obstacle(work, hardware)
    if parallel.exchange == INT8_INPUT and obstacle:
        raise H3Error(f"exchange={INT8_INPUT} cannot be used: {obstacle}. Use exchange=auto.")

    sent_bytes = {QKV: 3 * heads * dit.head_dim * work.value_bytes, INPUT: dit.hidden * work.value_bytes}
    if not obstacle:
        sent_bytes[INT8_INPUT] = dit.hidden
    exchange = min(sent_bytes, key=lambda name: sent_bytes[name])

    head_chunks = 1
    # Ring has transfers of its own under way, and two of NCCL's groups at once can deadlock.
    if hardware.overlaps and layout.ring == 1 and work.tokens >= MIN_OVERLAP_TOKENS:
        head_chunks = max(1, min(int(heads / MIN_CHUNK_HEADS), PLANNED_HEAD_CHUNKS))
    return replace(layout, exchange=parallel.exchange or exchange, head_chunks=parallel.head_chunks or head_chunks)


def best(estimates: Sequence[Estimate]) -> Estimate:
    """Return the simplest of the fastest layouts that fit, or failing that, the one nearest to fitting."""
    fitting = [candidate for candidate in estimates if candidate.fits]
    if not fitting:
        least_load = min(candidate.load for candidate in estimates)
        return next(candidate for candidate in estimates if candidate.load <= least_load * MARGIN)
    # Changing the tensor parallelism reloads weights, so no more of it is taken than ends the streaming.
    resident_degrees = [candidate.layout.tensor for candidate in fitting if not candidate.from_host]
    if resident_degrees:
        fitting = [candidate for candidate in fitting if candidate.layout.tensor <= min(resident_degrees)]
    least_seconds = min(candidate.seconds for candidate in fitting)
    return next(candidate for candidate in fitting if candidate.seconds <= least_seconds * MARGIN)


def plan(work: Workload, hardware: Hardware, parallel: ParallelConfig, ring_allowed: bool) -> Estimate:
    """Choose a run's layout, with what the user should be warned of. Raise if the clip is far from fitting."""
    chosen = best(survey(work, hardware, parallel, ring_allowed))
    warnings = _memory_warnings(chosen, hardware) + _idle_setting_warnings(chosen.layout, parallel, work)
    alone = estimate(Layout(1, 1, 1, (1.0,)), work, hardware)
    if alone.fits and chosen.seconds > max(alone.seconds, 1.0):
        warnings.append(
            f"The link between the devices is too slow to help: about {chosen.seconds:.1f} s a step, against "
            f"{alone.seconds:.1f} s on the first device alone."
        )
    return replace(chosen, warnings=tuple(dict.fromkeys(warnings)))


def _memory_warnings(chosen: Estimate, hardware: Hardware) -> list[str]:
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
    return warnings


def _idle_setting_warnings(layout: Layout, parallel: ParallelConfig, work: Workload) -> list[str]:
    """Warn where the layout cannot honour the user's `exchange` or `head_chunks`."""
    if layout.ulysses == 1:
        if parallel.exchange in (None, QKV) and parallel.head_chunks in (None, 1):
            return []
        return [f"exchange and head_chunks have no effect, because the layout is {layout}, without Ulysses."]
    fewest_heads = min(min(layout.ulysses_heads(rank, work.dit.heads)) for rank in range(layout.size))
    if layout.head_chunks > fewest_heads:
        return [f"head_chunks is {layout.head_chunks}, but a rank has only {fewest_heads} head(s) to cut into chunks."]
    return []
