"""`h3-pool plan`: the planner's choice and its rivals, for this machine or for one that is only described."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from .. import demo
from ..architecture import PUBLISHED_DECODER_VALUES, PUBLISHED_DIT, Part
from ..attention.choice import KERNELS
from ..checkpoint import open_checkpoint
from ..devices import MAX_DEVICES
from ..errors import H3Error, positive_number, whole_number
from ..geometry import resolve_shape
from ..parallel import planner
from ..parallel.planner import GIB, Card, Estimate, Hardware, Wishes
from ..pool.supervisor import Pool
from ..strategy import Model, Strategy
from .table import table

LINK_GB, NETWORK_GB = 12.0, 1.25
PROMPT_TOKENS = 256
PUBLISHED = Model(PUBLISHED_DIT, torch.bfloat16, PUBLISHED_DECODER_VALUES)


def advise(
    model: str | None,
    video_vae: str | None,
    size: dict[str, Any],
    layout: dict[str, Any],
    devices: dict[str, Any],
    described: dict[str, Any],
) -> str:
    shape, sizes = resolve_shape(**size), _sizes(model, video_vae)
    rows = PROMPT_TOKENS + shape.audio_rows + shape.video_rows
    wishes = Wishes.checked(*(layout.get(name) for name in ("tensor", "ulysses", "ring", "shares")))
    strategy = Strategy(wishes, layout.get("attention", "auto"), layout.get("dtype", "auto"))
    if described:
        if devices or "transport" in layout or "cards" not in described:
            raise H3Error(
                "Describe hardware with --cards and its --link, or measure real --devices and their --transport; not "
                "both."
            )
        hardware, value_bytes = describe(**described), 4 if strategy.dtype == "float32" else 2
        work = sizes.workload(rows, value_bytes, value_bytes)
        ring_allowed = any(kernel.lse for kernel in KERNELS if strategy.attention in ("auto", kernel.backend))
    else:
        with Pool(transport=layout.get("transport", "auto"), **devices) as pool:
            strategy.check(pool.devices, sizes.dit)
            with pool.use() as workers:
                hardware, work = workers.hardware(), strategy.workload(workers, sizes, rows)
                ring_allowed = strategy.choose_kernels(workers, sizes).lse

    chosen = planner.plan(work, hardware, wishes, ring_allowed)
    link = (
        ""
        if len(hardware.cards) == 1
        else f" Each device sends {min(hardware.link, hardware.network) / 1e9:.3g} GB/s on its slowest link."
    )
    return "\n\n".join(
        [
            f"{shape}: {rows:,} tokens with a prompt of {PROMPT_TOKENS}.{link}",
            f"Chosen: {chosen.layout}, about {chosen.seconds:.3g} s a step. Every figure is an estimate, and memory "
            f"includes {_gib(planner.RESERVE)} in reserve.",
            _ranks(chosen, hardware),
            _rivals(planner.survey(work, hardware, wishes, ring_allowed)),
            *chosen.warnings,
        ]
    )


def _sizes(model: str | None, video_vae: str | None) -> Model:
    if model is None:
        if video_vae is not None:
            raise H3Error("--video-vae goes with --model. Give both, or neither for H3 in bfloat16.")
        return PUBLISHED
    with tempfile.TemporaryDirectory(prefix="h3-pool-") as scratch:
        return Model.of(
            open_checkpoint(demo.build(Path(scratch)) if model == demo.NAME else model, {Part.VIDEO_VAE: video_vae})
        )


def describe(cards: str, link: float = LINK_GB, machines: int = 1, network: float = NETWORK_GB) -> Hardware:
    kinds = []
    for entry in cards.split(","):
        if not (
            match := re.fullmatch(r"\s*(\d{1,3})x(\d{1,4}(?:\.\d+)?)(?:gi?b)?@(\d{1,6}(?:\.\d+)?)\s*", entry.lower())
        ):
            raise H3Error(
                f"--cards has {entry!r}. Write COUNTxGIB@TFLOPS, with the bfloat16 rate: 2x24@165 is two RTX 4090s."
            )
        memory, tflops = (
            positive_number("A card's memory", float(match[2])),
            positive_number("A card's TFLOPS", float(match[3])),
        )
        kinds += [(f"{memory:g} GiB card at {tflops:g} TFLOPS", max(1, int(memory * GIB)), tflops)] * int(match[1])
    whole_number("The number of cards", len(kinds), 1, MAX_DEVICES)
    whole_number("--machines", machines, 1, len(kinds))
    described = tuple(Card(*kind, machine=index * machines // len(kinds)) for index, kind in enumerate(kinds))
    link = positive_number("--link", link) * 1e9
    return Hardware(described, link, positive_number("--network", network) * 1e9 if machines > 1 else link)


def _gib(count: int | None) -> str:
    return "no limit" if count is None else f"{count / GIB:.1f} GiB"


def _ranks(chosen: Estimate, hardware: Hardware) -> str:
    rows = [
        [
            str(rank),
            card.model,
            _gib(cost.weights),
            _gib(cost.activations),
            _gib(card.memory),
            _gib(cost.sent),
            f"{cost.seconds:.3g}",
        ]
        for rank, (cost, card) in enumerate(zip(chosen.ranks, hardware.cards, strict=True))
    ]
    return table([["Rank", "Device", "Weights", "Activations", "Free", "Sent a step", "Seconds a step"], *rows])


def _rivals(estimates: list[Estimate]) -> str:
    rows = [
        [
            str(found.layout),
            _gib(max(cost.memory for cost in found.ranks)),
            "yes" if found.load <= 1 else "no",
            _gib(max(cost.sent for cost in found.ranks)),
            f"{found.seconds:.3g}",
        ]
        for found in estimates
    ]
    return table([["Layout", "Most memory", "Fits", "Most sent a step", "Seconds a step"], *rows])
