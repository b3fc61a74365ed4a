"""Checks the kernels for quantised layers and sparse attention inside a whole step, against the CPU in float32.

The CPU dequantises the same weights, and computes the same sparse pattern in plain torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...attention.sparse.config import SLA, SOL, VSA, SparseConfig
from ...attention.sparse.vsa_tiles import TILE_SHAPES
from ...checkpoint import demo, demo_variants
from ...checkpoint.checkpoint import open_checkpoint
from ...checkpoint.loras import Lora
from ...engine.execution import FAST, ExecutionConfig
from ...engine.params import SamplingParams
from ...errors import H3Error, UnavailableError
from ...geometry import ClipShape, Latents
from ...model.conditioning import Conditioning, Modality
from ...parallel.layout import INT8_INPUT, QKV
from ...pipeline import H3
from ...planner.search import ParallelConfig
from ...pool.pool import Pool
from ...runtime.devices import DeviceFacts
from .. import metrics
from .findings import FAILED, OK, UNAVAILABLE, Finding

HEADING = ("Check", "Transport", "Ran as", "Latent error", "Limit")
SMALL_CLIP = ClipShape(256, 128, 22)
TILED_CLIP = ClipShape(512, 256, 22)  # it has enough tiles for sparse attention to skip most of them
PROMPT_TOKENS = 40
VSA_SPARSITY = 0.75  # it leaves a whole number of that clip's tiles, so that every kernel keeps as many
INEXACT_LIMIT = metrics.MAX_LATENT_ERROR["bfloat16"]
# By format: the kernel that multiplies in it, and the latent error that its rounding of the activations may cause.
FORMAT_KERNELS = {
    "int8": ("INT8", INEXACT_LIMIT),
    "int8, one scale": ("INT8", INEXACT_LIMIT),
    "fp8": ("FLOAT8", 0.1),
    "NVFP4": ("FLOAT4", 0.2),
}


@dataclass(frozen=True)
class Check:
    name: str
    model: Path
    params: SamplingParams = field(default_factory=SamplingParams)
    shape: ClipShape = SMALL_CLIP
    attention: str = "auto"
    exchange: str = QKV
    quant_kernel: str | None = None  # the member of QuantKernels that a quantised model is meant to run on
    inexact_limit: float = INEXACT_LIMIT

    def runs_on_kernel(self, card: DeviceFacts) -> bool:
        """Return whether a device multiplies in this model's format. Otherwise it dequantises."""
        on_ascends_own = self.quant_kernel == "INT8" and "ASCEND_INT8" in card.quant_kernels
        return on_ascends_own or self.quant_kernel in card.quant_kernels

    def limit(self, cards: Sequence[DeviceFacts], dtype: str) -> float:
        """Return the latent error that passes. A device that dequantises must be as exact as its precision."""
        if self.quant_kernel and not any(map(self.runs_on_kernel, cards)):
            return metrics.MAX_LATENT_ERROR[dtype]
        return self.inexact_limit

    def reference(self, attention_label: str) -> "Check":
        """Return what the CPU must compute to follow the same rule as the kernels that `attention_label` names."""
        if "neighbouring tiles" not in attention_label:
            return self
        # comfy-kitchen adds each tile's neighbours to FastH3's pattern, which makes it ComfyUI's method vsa.
        params = SamplingParams(sparse=_always_sparse(VSA, keep=1 - VSA_SPARSITY))
        return replace(self, name="FastH3's VSA with neighbours", params=params, attention="auto")

    def one_step(self, pool: Pool, execution: ExecutionConfig) -> tuple[Latents, dict[str, Any]]:
        """Return the latents after one step from pure noise, and the run's report."""
        h3 = H3(open_checkpoint(self.model, {}), pool, execution, progress=False)
        text = torch.randn(PROMPT_TOKENS, demo.DIT.text_dim, generator=torch.Generator().manual_seed(0))
        conditioning = Conditioning(text, torch.full((PROMPT_TOKENS,), Modality.TEXT))
        return h3.sample(conditioning, self.shape, h3.sampling(replace(self.params, steps=1)))


def quantised_checks(folder: Path) -> list[Check]:
    """Write the quantised models to a folder, and return their checks."""
    checks = []
    for index, (format_name, (kernel, limit)) in enumerate(FORMAT_KERNELS.items()):
        model = demo_variants.write_quantised(folder / f"quantised_{index}.safetensors", format_name)
        checks.append(Check(format_name, model, quant_kernel=kernel, inexact_limit=limit))
    exchange = replace(checks[0], name="int8 exchange", exchange=INT8_INPUT)
    lora = Lora(demo_variants.write_lora(folder / "lora.safetensors"))
    return [*checks, exchange, replace(exchange, name="int8 exchange, LoRA", params=SamplingParams(loras=[lora]))]


def sparse_checks(folder: Path) -> list[Check]:
    """Write a model like FastH3 to a folder, and return the checks of every sparse pattern that the CPU has."""
    checks = []
    for name, method in (("Sol", SOL), ("SLA", SLA), ("VSA", VSA)):
        params = SamplingParams(sparse=_always_sparse(method))
        checks.append(Check(name, demo.build_random(folder) / "transformer", params, TILED_CLIP))
    gated = demo_variants.write_gated(folder / "gated.safetensors")
    for tile in TILE_SHAPES:
        params = SamplingParams(vsa_sparsity=VSA_SPARSITY, vsa_tile_size=tile)
        checks.append(Check(f"FastH3's VSA, tile {tile}", gated, params, TILED_CLIP))
    params = SamplingParams(vsa_sparsity=VSA_SPARSITY, vsa_tile_size=64)
    return [*checks, Check("FastH3's VSA, --fast", gated, params, TILED_CLIP, attention=FAST)]


def _always_sparse(method: str, keep: float = 0.1) -> SparseConfig:
    # Only the GPU kernel has extra tokens, so with them the CPU would be no reference.
    return SparseConfig(method, keep=keep, start=0, min_tokens=0, extra_tokens=0)


class KernelChecks:
    """Runs the checks. `cpu` is a pool of one CPU worker, which computes each reference once."""

    def __init__(self, checks: Sequence[Check], cpu: Pool) -> None:
        self._checks = checks
        self._cpu = cpu
        self._references: dict[str, Latents] = {}
        self.providers: dict[str, dict[str, set[str]]] = {}  # by device and operation, whose kernels ran

    def run(self, pool: Pool, transport: str, dtype: str) -> Iterator[Finding]:
        with pool.use() as workers:
            cards = workers.facts
        for check in self._checks:
            if check.exchange == INT8_INPUT and (len(cards) == 1 or not all(card.int8 for card in cards)):
                yield Finding((), UNAVAILABLE, "The int8 exchange needs two or more ranks with int8 kernels.")
                continue
            try:
                yield self._judge(check, pool, cards, transport, dtype)
            except H3Error as error:
                yield Finding.of_error((check.name, transport), error)

    def _judge(self, check: Check, pool: Pool, cards: Sequence[DeviceFacts], transport: str, dtype: str) -> Finding:
        if len(cards) > demo.DIT.heads:
            raise UnavailableError(f"The checks of kernels run on at most {demo.DIT.heads} devices. Name fewer.")
        parallel = ParallelConfig(ulysses=len(cards), exchange=check.exchange)
        latents, report = check.one_step(pool, ExecutionConfig(parallel, check.attention, dtype))
        for card, providers in zip(cards, report["kernels"], strict=True):
            for operation, provider in providers.items():
                self.providers.setdefault(card.device, {}).setdefault(operation, set()).add(provider)

        reference = check.reference(report["attention"])
        if reference.name not in self._references:
            on_cpu = ExecutionConfig(attention=reference.attention, dtype="float32")
            self._references[reference.name] = reference.one_step(self._cpu, on_cpu)[0]
        error = metrics.latent_error(latents, self._references[reference.name])
        limit = check.limit(cards, dtype)
        cells = check.name, transport, _ran_as(check, cards, report), f"{error:.1e}", f"{limit:g}"
        return Finding(cells, OK if error <= limit else FAILED)


def _ran_as(check: Check, cards: Sequence[DeviceFacts], report: dict[str, Any]) -> str:
    if check.quant_kernel is None:
        return str(report["attention"])
    ways = ("its own kernel" if check.runs_on_kernel(card) else "dequantised" for card in cards)
    return ", ".join(dict.fromkeys(ways))
