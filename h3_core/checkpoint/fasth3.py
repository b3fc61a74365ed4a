"""Works out the sampling settings that a transformer was trained for, which matters most for FastH3.

FastH3 is FastVideo's family of few-step checkpoints, distilled in one of two ways. A DMD model samples at a few fixed
timesteps. A PDD model has an output head for each interval of a fine grid of sigmas, and each step spans several.
The settings come from the checkpoint's contract, or if it has none, from its shapes and its name.
"""

import logging
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import cast

from ..architecture import DiTConfig
from ..attention.sparse.vsa_tiles import TILE_SHAPES
from ..errors import H3Error, is_integer
from ..sampling.distillation import REFERENCES, TEXT, DistillSpec, PDDHeads
from ..sampling.pdd_grouping import UngroupedHeads, even_edges
from ..sampling.schedule import AUDIO_SHIFT, VIDEO_SHIFT
from ..weights.component import Component
from ..weights.variants import REF2VA
from .contract import CONTRACT_FILE, REQUIRED, Contract, find_contract
from .pdd_layout import HEAD_LAYOUTS as HEAD_LAYOUTS
from .pdd_layout import decide_head_layout, head_layout_notices

log = logging.getLogger("h3_pool")

SCHEMA = "fasth3-inference-contract-v1"
VSA_BACKEND = "VIDEO_SPARSE_ATTN_H3"

# The settings of the published checkpoints.
PREVIEW_TIMESTEPS = [999, 749, 500, 250]
PREVIEW_SPARSITY = 0.9
V2_TIMESTEPS = [999, 874, 749, 624, 500, 375, 250, 125]
DMD_TILE = 64
PDD_HEAD_COUNT = 32
PDD_HEADS_PER_STEP = 4
PDD_STEPS = PDD_HEAD_COUNT // PDD_HEADS_PER_STEP
OMNIREF_TOP_SIGMA = 0.999

# The fields of a PDD contract for which only one value is supported.
_PDD_FIXED_FIELDS = {
    "schema_version": SCHEMA,
    "schema": SCHEMA,
    "model_type": REF2VA,
    "transformer_component": "transformer_ref",
    "conditioning": "fixed_ordered_references_target_only_flow",
    "guidance_scale": 1.0,
    "attention_backend": VSA_BACKEND,
    "vsa_ref_policy": "p2_multi_region",
    "grid_max_t": OMNIREF_TOP_SIGMA,
}

Shifts = tuple[float | None, float | None]  # the video's and the audio's, where the schedulers' configs state them


def dmd_spec(
    source: str, timesteps: list[int], video_shift: float = VIDEO_SHIFT, audio_shift: float = AUDIO_SHIFT
) -> DistillSpec:
    """Describe a DMD model. Its `timesteps` are unshifted sigmas in thousandths."""
    base_sigmas = (*(timestep / 1000 for timestep in timesteps), 0.0)
    return DistillSpec(source, base_sigmas, video_shift, audio_shift, fixed=True, task=TEXT)


def pdd_spec(
    source: str, pdd_heads: PDDHeads, video_shift: float = VIDEO_SHIFT, audio_shift: float = AUDIO_SHIFT
) -> DistillSpec:
    """Describe a PDD model, whose schedule follows from how its heads are grouped into steps."""
    return DistillSpec(source, pdd_heads.base_sigmas, video_shift, audio_shift, fixed=True, heads=pdd_heads)


def preview_spec(source: str, sparse: bool) -> DistillSpec:
    """Describe FastH3's 4-step Preview, which is published both dense and with VSA."""
    spec = dmd_spec(source, PREVIEW_TIMESTEPS)
    return replace(spec, sparse=True, tile=DMD_TILE, sparsity=PREVIEW_SPARSITY) if sparse else spec


def read_recipe(dit: Component, shifts: Shifts, head_layout: str) -> DistillSpec:
    """Return the sampling settings that a transformer was trained for. For plain H3 they are just the shifts."""
    config = cast(DiTConfig, dit.config)
    name = dit.path.name if dit.path.is_file() else str(dit.path.parent)
    if contract := find_contract(dit):
        parse = _parse_pdd_contract if contract.is_pdd else _parse_dmd_contract
        spec = parse(contract, name, config, shifts)
        reason = f"from {contract.source}"
    else:
        spec, reason = _guess_without_contract(dit, name, config, shifts)
    if spec.heads is None and config.output_heads > 1:
        raise H3Error(f"{dit.path} has PDD heads, but its contract has no pdd_steps. Use their own contract.")
    if spec.heads is None and head_layout != "auto":
        raise H3Error(f"head_layout={head_layout} is for PDD checkpoints, and {dit.path} is not one. Use auto.")
    if spec.heads:
        layout, layout_reason = decide_head_layout(dit, head_layout)
        spec = replace(spec, heads=replace(spec.heads, offsets=layout == "offset"))
        reason += f"; {layout} heads, {layout_reason}"
    if spec.fixed:
        log.info("%s is distilled (%s). %s", name, reason, spec)
    return spec


def _parse_pdd_contract(contract: Contract, name: str, config: DiTConfig, shifts: Shifts) -> DistillSpec:
    for field, value in _PDD_FIXED_FIELDS.items():
        contract.require(field, value)
    contract.get(
        "base_model_revision",
        "like hf://REPOSITORY@REVISION",
        lambda value: isinstance(value, str) and re.fullmatch(r"hf://\s*[^@\s][^@]*@\s*[^@\s][^@]*", value),
    )
    head_count = contract.get("pdd_steps", "a whole number from 2", lambda value: is_integer(value) and value >= 2)
    contract.require("pdd_steps", config.output_heads, ", the number of the transformer's heads")
    edges = contract.integers(
        "pdd_step_indices",
        f"rise from 0 to {head_count}",
        lambda indices: indices[0] == 0 and indices[-1] == head_count and all(a < b for a, b in pairwise(indices)),
    )
    for field in ("num_inference_steps", "transformer_forwards"):
        contract.require(field, len(edges) - 1, ", the number of blocks")
    video_shift = _read_shift(contract, "video", shifts[0])
    audio_shift = _read_shift(contract, "audio", shifts[1])
    spec = pdd_spec(name, PDDHeads(tuple(edges), OMNIREF_TOP_SIGMA), video_shift, audio_shift)
    spec = _with_vsa_settings(contract, spec)
    ref_keep_rate = contract.number("vsa_ref_keep_rate", "between 0 and 1", lambda rate: 0 < rate < 1)
    contract.refuse_unread_fields()
    return replace(spec, ref_keep_rate=ref_keep_rate, task=REFERENCES)


def _parse_dmd_contract(contract: Contract, name: str, config: DiTConfig, shifts: Shifts) -> DistillSpec:
    contract.require("schema_version", SCHEMA)
    timesteps = contract.integers(
        "dmd_denoising_steps",
        "fall from at most 1000 to above 0",
        lambda values: values[0] <= 1000 and values[-1] > 0 and all(a > b for a, b in pairwise(values)),
    )
    contract.require("transformer_forwards", len(timesteps), ", the number of dmd_denoising_steps")
    contract.require("num_inference_steps", len(timesteps) + 1, ", one more than the number of dmd_denoising_steps")
    contract.number("guidance_scale", "1, since H3 runs without guidance", lambda value: value == 1, default=1)
    video_shift = _read_shift(contract, "video", shifts[0], default=shifts[0] or VIDEO_SHIFT)
    audio_shift = _read_shift(contract, "audio", shifts[1], default=shifts[1] or AUDIO_SHIFT)
    spec = dmd_spec(name, timesteps, video_shift, audio_shift)
    if config.has_vsa_gates and "attention_backend" in contract.fields:
        contract.require("attention_backend", VSA_BACKEND, ", since the transformer has its gates")
    if config.has_vsa_gates or contract.fields.get("attention_backend") == VSA_BACKEND:
        # If the contract leaves out the sparsity, it is known only for the Preview.
        default_sparsity = PREVIEW_SPARSITY if timesteps == PREVIEW_TIMESTEPS else None
        return _with_vsa_settings(contract, spec, DMD_TILE, default_sparsity)
    return spec


def _read_shift(contract: Contract, stream: str, scheduler_shift: float | None, default: float = REQUIRED) -> float:
    """Return the contract's shift for one stream, which must agree with the scheduler's config if both have one."""
    field = f"{stream}_scheduler_shift"
    shift = contract.number(field, "above 0", lambda value: 0 < value < 1e6, default)
    if scheduler_shift is not None and field in contract.fields:
        contract.require(field, scheduler_shift, ", as in its scheduler's config")
    return float(shift)


def _with_vsa_settings(
    contract: Contract, spec: DistillSpec, default_tile: int = REQUIRED, default_sparsity: float | None = REQUIRED
) -> DistillSpec:
    """Return `spec` with the contract's settings for video sparse attention."""
    tile = contract.get(
        "vsa_tile_size", "64, 128 or 256", lambda value: is_integer(value) and value in TILE_SHAPES, default_tile
    )
    sparsity = contract.number("vsa_sparsity", "at least 0 and below 1", lambda value: 0 <= value < 1, default_sparsity)
    return replace(spec, sparse=True, tile=tile, sparsity=sparsity)


def _guess_without_contract(dit: Component, name: str, config: DiTConfig, shifts: Shifts) -> tuple[DistillSpec, str]:
    """Recognise a published single file from its shapes and its name, since some of them record nothing else.

    Also return the reason for the log. A file that is not recognised is taken to be undistilled.
    """
    if config.output_heads > 1:
        if dit.path.is_dir():
            raise H3Error(
                f"{dit.path} has pdd_steps={config.output_heads}, but no {CONTRACT_FILE}. Download that with it."
            )
        edges = even_edges(config.output_heads, min(config.output_heads, PDD_STEPS))
        if config.output_heads != PDD_HEAD_COUNT:
            spec = pdd_spec(name, UngroupedHeads(edges))
            return replace(spec, sparse=config.has_vsa_gates), f"{config.output_heads} heads"
        if not config.has_vsa_gates:
            return pdd_spec(name, PDDHeads(edges)), "32 heads and no gates, as when a PDD-Acc LoRA is merged"
        spec = pdd_spec(name, PDDHeads(edges, OMNIREF_TOP_SIGMA))
        spec = replace(spec, task=REFERENCES, sparse=True, tile=128, sparsity=0.9, ref_keep_rate=0.1)
        return spec, "32 heads and gates, as FastH3 OmniRef has"
    bare_name = re.sub(r"[^a-z0-9]", "", Path(name).name.lower())
    if "fasth3" in bare_name and "8stepv2" in bare_name and config.has_vsa_gates:
        spec = dmd_spec(name, V2_TIMESTEPS, video_shift=10.0)
        return replace(spec, sparse=True, tile=DMD_TILE, sparsity=0.8), "from its name, which is FastH3 8-Step V2's"
    if "fasth3" in bare_name and "4step" in bare_name:
        return preview_spec(name, sparse=config.has_vsa_gates), "from its name, which is FastH3 4-step's"
    return DistillSpec(name, None, shifts[0] or VIDEO_SHIFT, shifts[1] or AUDIO_SHIFT, sparse=config.has_vsa_gates), ""


def recipe_notices(dit: Component, spec: DistillSpec, head_layout: str) -> list[str]:
    """Return warnings about what `read_recipe` had to guess."""
    if spec.heads is None:
        return []
    notices = head_layout_notices(dit, spec.heads) if head_layout == "auto" else []
    edges = spec.heads.edges
    if isinstance(spec.heads, UngroupedHeads):
        notices.append(
            f"{dit.path.name} has {edges[-1]} PDD heads, and does not record how many steps they were trained for. "
            f"Set steps to what its publisher says. The default is {len(edges) - 1}."
        )
    return notices
