"""`h3-pool plan`: the planner's choice and its rivals, for this machine or for one that is only described."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch

from ..architecture import (
    PUBLISHED_DIT,
    PUBLISHED_TEXT_ENCODER,
    PUBLISHED_VIDEO_VAE,
    Part,
    TextEncoderConfig,
    VideoVAEConfig,
)
from ..attention.config import AttentionConfig
from ..attention.pattern import Segment
from ..attention.registry import KERNELS
from ..attention.sparse.vsa import VSA
from ..cache.config import CacheConfig
from ..checkpoint import demo
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.loras import Lora, open_loras, recipe_of
from ..engine.execution import SPARSE, ExecutionConfig
from ..engine.params import UNTRAINED
from ..engine.workload import ModelSummary, RunSummary
from ..errors import H3Error, positive_number, whole_number
from ..geometry import ClipShape, resolve_shape
from ..planner import footprints, search
from ..planner.cost_model import Estimate
from ..planner.hardware import Card, Hardware
from ..planner.search import ParallelConfig
from ..planner.workload import Workload
from ..pool.pool import Pool
from ..pool.scratch import Scratch
from ..runtime.devices import MAX_DEVICES
from ..runtime.memory import GIB, budgets, size_text
from ..sampling.distillation import DistillSpec, governing
from ..sampling.schedule import STEPS
from ..weights.lora.adapter import Adapter
from . import flags
from .flags import LINK_GB, NETWORK_GB
from .options import cache_config
from .table import table

SUMMARY = "show the layout that would be chosen, and its cost"
UPLOAD_GB = 6.0  # assumed of a described card, for memory that is not page-locked
PROCESS_BYTES = 2 * GIB  # an allowance of host memory for Python, torch and a device's runtime
PROMPT_TOKENS = 256


@dataclass(frozen=True)
class Files:
    """As much of a set of files as a plan needs."""

    model: ModelSummary
    nbytes: int
    text_encoder: TextEncoderConfig | None
    video_vae: VideoVAEConfig | None
    decoder_bytes: int
    loras: Sequence[Adapter] = ()
    recipe: DistillSpec = field(default_factory=lambda: DistillSpec("H3"))


_OTHERS = PUBLISHED_TEXT_ENCODER, PUBLISHED_VIDEO_VAE
NAMED = {  # the published sets, so that nothing has to be downloaded to plan for them
    "bf16": Files(ModelSummary(PUBLISHED_DIT, torch.bfloat16, 2), int(115.1 * GIB), *_OTHERS, int(4.51 * GIB)),
    "default": Files(
        ModelSummary(PUBLISHED_DIT, torch.bfloat16, 1.0006, int8=True), int(37.3 * GIB), *_OTHERS, int(2.26 * GIB)
    ),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a path; or a published set that need not be here: default (int8), or bf16 (if none is given)"
    )
    flags.add_groups(
        parser,
        files=flags.PARTS | flags.LORA,
        size=flags.SIZE,
        pool=flags.DEVICES | flags.LAYOUT,
        cache=flags.CACHE,
        described=flags.DESCRIBED,
    )


def run(arguments: argparse.Namespace) -> int:
    files = files_of(arguments.model, flags.given(arguments, flags.PARTS), arguments.loras or ())
    size = flags.given(arguments, flags.SIZE)
    layout = flags.given(arguments, flags.LAYOUT)
    devices = flags.given(arguments, flags.DEVICES)
    described = flags.given(arguments, flags.DESCRIBED)
    print(advise(files, size, layout, devices, described, cache_config(arguments)))
    return 0


def files_of(model: str | None, parts: dict[str, Any], loras: Sequence[Lora]) -> Files:
    if model is None or (model in NAMED and not Path(model).exists()):
        if parts or loras:
            raise H3Error("Further files go with a --model that is a path. Give that, or leave them out.")
        return NAMED[model or "bf16"]
    with Scratch() as scratch:
        given = {Part(name): path for name, path in parts.items()}
        checkpoint = open_checkpoint(demo.build(scratch) if model == demo.NAME else model, given)
    adapters, found = open_loras(loras, checkpoint), checkpoint.components
    encoder, vae = found.get(Part.TEXT_ENCODER), found.get(Part.VIDEO_VAE)
    return Files(
        ModelSummary.of(checkpoint),
        sum(own.bytes_in() for own in found.values()) + sum(adapter.bytes_in("") for adapter in adapters),
        cast(TextEncoderConfig, encoder.config) if encoder else None,
        cast(VideoVAEConfig, vae.config) if vae else None,
        vae.bytes_in(r"decoder\.transformer_blocks") if vae else 0,
        adapters,
        governing(checkpoint.recipe, [recipe_of(adapter) for adapter in adapters]),
    )


def advise(
    files: Files,
    size: dict[str, Any],
    layout: dict[str, Any],
    devices: dict[str, Any],
    described: dict[str, Any],
    cache: CacheConfig | None,
) -> str:
    shape, model = resolve_shape(**size), files.model
    rows = PROMPT_TOKENS + shape.audio_tokens + shape.video_tokens
    parallel = ParallelConfig.checked(**{name: layout[name] for name in vars(ParallelConfig()) if name in layout})
    execution = ExecutionConfig(
        parallel, layout.get("attention", "auto"), layout.get("dtype", "auto"), budgets(layout.get("memory"))
    )
    if described:
        if devices or "transport" in layout or "cards" not in described:
            raise H3Error(
                "Describe hardware with --cards and its --link, or measure real --devices and their --transport; not "
                "both."
            )
        hardware, value_bytes = describe(**described), 4 if execution.dtype == "float32" else 2
        execution.check_memory(len(hardware.cards))
        ring_allowed = any(kernel.lse for kernel in KERNELS if execution.dense_backend in ("auto", kernel.backend))
    else:
        with Pool(transport=layout.get("transport", "auto"), **devices) as pool:
            execution.check(pool.devices, model.dit)
            with pool.use() as workers:
                ring_allowed = execution.choose_kernels(
                    workers, model, AttentionConfig(execution.dense_backend)
                ).supports_ring
                hardware, value_bytes = workers.hardware(), execution.precision(workers, model.stored).itemsize

    recipe, attention = files.recipe, AttentionConfig(execution.dense_backend)
    if recipe.sparse or execution.attention == SPARSE:
        execution.check_sparse(len(hardware.cards), model.dit, recipe.source if recipe.sparse else "attention=vsa")
        share = UNTRAINED.sparsity if recipe.sparsity is None else recipe.sparsity
        attention = replace(attention, pattern=VSA(recipe.tile or UNTRAINED.tile, share))
        ring_allowed = False
    hardware = hardware.within(execution.memory)
    segments: list[Segment] = [PROMPT_TOKENS, shape.audio_tokens, shape.grid]
    work = model.workload(value_bytes, RunSummary(segments, attention, files.loras, cache))
    chosen = search.plan(work, hardware, parallel, ring_allowed)
    link = (
        ""
        if len(hardware.cards) == 1
        else f" Each device sends {min(hardware.link, hardware.network) / 1e9:.3g} GB/s on its slowest link."
    )
    return "\n\n".join(
        [
            f"{shape}: {rows:,} tokens with a prompt of {PROMPT_TOKENS}.{link}",
            f"Chosen: {chosen.layout}, about {chosen.seconds:.3g} s a step. Every figure is an estimate. A tenth of "
            "each budget, or 2.5 GiB at most, stays in reserve.",
            _ranks(chosen, hardware),
            _stages(files, shape, chosen, hardware, value_bytes),
            _host(files, shape, chosen, hardware, work),
            _rivals(search.survey(work, hardware, parallel, ring_allowed)),
            *chosen.warnings,
        ]
    )


def describe(
    cards: str, link: float = LINK_GB, machines: int = 1, network: float = NETWORK_GB, ram: float | None = None
) -> Hardware:
    link, kinds = positive_number("--link", link), []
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
        card = Card(
            f"{memory:g} GiB card at {tflops:g} TFLOPS",
            max(1, int(memory * GIB)),
            tflops,
            int8=True,
            int8_tops=3 * tflops,
        )
        kinds += [card] * int(match[1])
    whole_number("The number of cards", len(kinds), 1, MAX_DEVICES)
    whole_number("--machines", machines, 1, len(kinds))
    host = None if ram is None else int(positive_number("--ram", ram) * GIB)
    described = tuple(
        replace(card, machine=index * machines // len(kinds), upload=min(link, UPLOAD_GB) * 1e9, ram=host)
        for index, card in enumerate(kinds)
    )
    return Hardware(described, link * 1e9, (positive_number("--network", network) if machines > 1 else link) * 1e9)


def _ranks(chosen: Estimate, hardware: Hardware) -> str:
    rows = [
        [
            str(rank),
            card.model,
            "no limit" if card.memory is None else size_text(card.memory),
            size_text(cost.weights),
            size_text(cost.activations),
            f"{cost.streamed_blocks} blocks, {size_text(cost.streamed)}" if cost.streamed else "nothing",
            size_text(cost.sent),
            f"{cost.seconds:.3g}",
        ]
        for rank, (cost, card) in enumerate(zip(chosen.ranks, hardware.cards, strict=True))
    ]
    heading = ["Rank", "Device", "Budget", "Weights", "Activations", "Streamed a step", "Sent a step", "Seconds a step"]
    return table([heading, *rows])


def _stages(files: Files, shape: ClipShape, chosen: Estimate, hardware: Hardware, value_bytes: int) -> str:
    """On the first rank, which takes part in all of them."""
    first, room, needs = chosen.ranks[0], hardware.cards[0].room, {}
    if files.text_encoder:
        needs["Text encoder"] = footprints.text_encoder(files.text_encoder, value_bytes, PROMPT_TOKENS, 0)
    if files.video_vae:
        working = footprints.video_decoder(files.video_vae, value_bytes, shape.width * shape.height)
        needs["Video decoder"] = files.decoder_bytes + working
    rows = [["Transformer", size_text(first.memory), "yes" if first.memory <= room else "no"]]
    for name, need in needs.items():
        fits = "yes" if need + first.weights <= room else "yes, by turns with the transformer" if need <= room else "no"
        rows.append([name, size_text(need), fits])
    return table([["Network on rank 0", "Memory", "Fits"], *rows])


def _host(files: Files, shape: ClipShape, chosen: Estimate, hardware: Hardware, work: Workload) -> str:
    """Of the caller's machine."""
    ram, ranks = hardware.cards[0].ram, sum(card.machine == 0 for card in hardware.cards)
    modulation = 2 * STEPS * 18 * work.dit.blocks * work.dit.hidden * work.value_bytes
    own = PROCESS_BYTES * (ranks + 1) + modulation * ranks + 12 * shape.frames * shape.height * shape.width
    least, most = own + chosen.from_host, own + files.nbytes
    text = f"Host RAM: {size_text(least)} to run, and {size_text(most)} to keep every file in the page cache as well."
    if ram is None:
        return text
    verdict = "enough for both" if ram >= most else "enough to run" if ram >= least else "too little"
    return f"{text} {size_text(ram)} is {verdict}."


def _rivals(estimates: list[Estimate]) -> str:
    rows = [
        [
            str(found.layout),
            size_text(max(cost.memory for cost in found.ranks)),
            "yes" if found.load <= 1 else "no",
            size_text(max(cost.streamed for cost in found.ranks)),
            size_text(max(cost.sent for cost in found.ranks)),
            f"{found.seconds:.3g}",
        ]
        for found in estimates
    ]
    return table([["Layout", "Most memory", "Fits", "Most streamed", "Most sent", "Seconds a step"], *rows])
