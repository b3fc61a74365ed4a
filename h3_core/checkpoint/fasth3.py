"""A FastH3 checkpoint's contract: `fastvideo_inference.json`, or the same facts in or about a single file."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from ..architecture import DiTConfig
from ..attention.sparse.vsa_tiles import TILE_SHAPES
from ..errors import H3Error
from ..sampling.distillation import REFERENCES, TEXT, DistillSpec, PDDHeads
from ..sampling.schedule import MAX_STEPS
from ..weights.component import Component
from ..weights.key_maps import FusedOrder
from ..weights.safetensors_file import parse_json, read_json

log = logging.getLogger("h3_pool")

FILE, METADATA_KEY = "fastvideo_inference.json", "source_inference_contract"
HEAD_LAYOUTS = ("auto", "absolute", "offset")
SCHEMA, VSA = "fasth3-inference-contract-v1", "VIDEO_SPARSE_ATTN_H3"
VIDEO_SHIFT, AUDIO_SHIFT = 12.0, 3.0
_PDD_FIXED = {
    "schema_version": SCHEMA,
    "schema": SCHEMA,
    "model_type": "ref2va",
    "transformer_component": "transformer_ref",
    "conditioning": "fixed_ordered_references_target_only_flow",
    "guidance_scale": 1.0,
    "attention_backend": VSA,
    "vsa_ref_policy": "p2_multi_region",
    "grid_max_t": 0.999,
}

Shifts = tuple[float | None, float | None]  # as the schedulers' configs state them


def dmd(
    source: str, rungs: list[int], video_shift: float = VIDEO_SHIFT, audio_shift: float = AUDIO_SHIFT
) -> DistillSpec:
    return DistillSpec(source, (*(rung / 1000 for rung in rungs), 0.0), video_shift, audio_shift, fixed=True, task=TEXT)


def pdd(
    source: str, heads: PDDHeads, video_shift: float = VIDEO_SHIFT, audio_shift: float = AUDIO_SHIFT
) -> DistillSpec:
    return DistillSpec(source, heads.base_sigmas, video_shift, audio_shift, fixed=True, heads=heads)


def preview(source: str, sparse: bool) -> DistillSpec:
    """FastH3's 4-step Preview, which has a dense form and one with gates."""
    recipe = dmd(source, [999, 749, 500, 250])
    return replace(recipe, sparse=True, tile=64, sparsity=0.9) if sparse else recipe


def read_recipe(dit: Component, shifts: Shifts, head_layout: str) -> DistillSpec:
    config, name = cast(DiTConfig, dit.config), dit.path.name if dit.path.is_file() else str(dit.path.parent)
    if found := _find(dit):
        fields = _Fields(*found)
        recipe = (_pdd if _is_pdd(fields.values) else _dmd)(fields, name, config, shifts)
        reason = f"from {fields.source}"
    else:
        recipe, reason = _without_contract(dit, name, config, shifts)
    if recipe.heads is None and config.output_heads > 1:
        raise H3Error(f"{dit.path} has PDD heads, but its contract has no pdd_steps. Download both again.")
    if recipe.heads is None and head_layout != "auto":
        raise H3Error(f"head_layout={head_layout} is for PDD checkpoints, and {dit.path} is not one. Use auto.")
    if recipe.heads:
        layout, why = _head_layout(dit, head_layout)
        recipe = replace(recipe, heads=replace(recipe.heads, offsets=layout == "offset"))
        reason += f"; {layout} heads, {why}"
    if recipe.fixed:
        log.info("%s is distilled (%s). %s", name, reason, recipe)
    return recipe


def _is_pdd(values: dict[str, Any]) -> bool:
    return "pdd_steps" in values or "pdd_step_indices" in values


def _find(dit: Component) -> tuple[object, dict[str, Any]] | None:
    folder = dit.path if dit.path.is_dir() else dit.path.parent
    if folder.name in ("transformer", "transformer_ref") and (path := folder.parent / FILE).is_file():
        values = read_json(path)
        meant = folder.with_name("transformer_ref" if _is_pdd(values) else "transformer")
        if meant == folder or not meant.is_dir():  # else it describes the folder's other transformer
            return path, values
    if METADATA_KEY in dit.metadata:
        source = f"the {METADATA_KEY} of {dit.path}"
        return source, parse_json(dit.metadata[METADATA_KEY], source)
    return None


class _Fields:
    def __init__(self, source: object, values: dict[str, Any]) -> None:
        self.source, self.values, self.read = source, values, set[str]()

    def get(self, name: str, wanted: str, holds: Callable[[Any], object], default: Any = ...) -> Any:
        self.read.add(name)
        if name not in self.values and default is not ...:
            return default
        if name not in self.values or isinstance(self.values[name], bool) or not holds(self.values[name]):
            found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
            raise H3Error(f"In {self.source}, {name} {found}, but must be {wanted}. Restore the published file.")
        return self.values[name]

    def equal(self, name: str, expected: object, why: str = "") -> None:
        exact = type(expected) is int
        self.get(name, f"{expected!r}{why}", lambda value: value == expected and (type(value) is int or not exact))

    def number(self, name: str, wanted: str, holds: Callable[[float], bool], default: Any = ...) -> Any:
        return self.get(name, wanted, lambda value: isinstance(value, (int, float)) and holds(value), default)

    def integers(self, name: str, wanted: str, holds: Callable[[list[int]], bool]) -> list[int]:
        def sound(value: Any) -> bool:
            listed = isinstance(value, list) and 0 < len(value) <= MAX_STEPS
            return listed and all(type(item) is int for item in value) and holds(value)

        return list(self.get(name, f"a list of whole numbers that {wanted}", sound))

    def shifts(self, stated: Shifts, required: bool) -> list[float]:
        found = []
        for stream, own, usual in zip(("video", "audio"), stated, (VIDEO_SHIFT, AUDIO_SHIFT), strict=True):
            name = f"{stream}_scheduler_shift"
            found.append(float(self.number(name, "above 0", lambda x: 0 < x < 1e6, ... if required else own or usual)))
            if own is not None and name in self.values:
                self.equal(name, own, ", as in its scheduler's config")
        return found

    def sparse(self, recipe: DistillSpec, tile: Any = ..., sparsity: Any = ...) -> DistillSpec:
        tile = self.get("vsa_tile_size", "64, 128 or 256", lambda x: type(x) is int and x in TILE_SHAPES, tile)
        sparsity = self.number("vsa_sparsity", "at least 0 and below 1", lambda x: 0 <= x < 1, sparsity)
        return replace(recipe, sparse=True, tile=tile, sparsity=sparsity)


def _pdd(fields: _Fields, name: str, config: DiTConfig, shifts: Shifts) -> DistillSpec:
    for field, value in _PDD_FIXED.items():
        fields.equal(field, value)
    fields.get(
        "base_model_revision",
        "like hf://REPOSITORY@REVISION",
        lambda value: isinstance(value, str) and re.fullmatch(r"hf://\s*[^@\s][^@]*@\s*[^@\s][^@]*", value),
    )
    count = fields.get("pdd_steps", "a whole number from 2", lambda value: type(value) is int and value >= 2)
    fields.equal("pdd_steps", config.output_heads, ", the number of the transformer's heads")
    edges = fields.integers(
        "pdd_step_indices",
        f"rise from 0 to {count}",
        lambda own: (own[0], own[-1]) == (0, count) and all(a < b for a, b in pairwise(own)),
    )
    for field in ("num_inference_steps", "transformer_forwards"):
        fields.equal(field, len(edges) - 1, ", the number of blocks")
    recipe = fields.sparse(pdd(name, PDDHeads(tuple(edges), 0.999), *fields.shifts(shifts, required=True)))
    keep = fields.number("vsa_ref_keep_rate", "between 0 and 1", lambda x: 0 < x < 1)
    if unknown := sorted(fields.values.keys() - fields.read):
        raise H3Error(
            f"{fields.source} has the unknown field {unknown[0]!r:.60}. Restore the published file, or update H3 Pool."
        )
    return replace(recipe, ref_keep_rate=keep, task=REFERENCES)


def _dmd(fields: _Fields, name: str, config: DiTConfig, shifts: Shifts) -> DistillSpec:
    fields.equal("schema_version", SCHEMA)
    rungs = fields.integers(
        "dmd_denoising_steps",
        "fall from at most 1000 to above 0",
        lambda own: all(a > b for a, b in pairwise([1001, *own, 0])),
    )
    fields.equal("transformer_forwards", len(rungs), ", the number of dmd_denoising_steps")
    fields.equal("num_inference_steps", len(rungs) + 1, ", one more than the number of dmd_denoising_steps")
    fields.number("guidance_scale", "1, since H3 runs without guidance", lambda value: value == 1, 1)
    recipe = dmd(name, rungs, *fields.shifts(shifts, required=False))
    if config.gated and "attention_backend" in fields.values:
        fields.equal("attention_backend", VSA, ", since the transformer has its gates")
    if config.gated or fields.values.get("attention_backend") == VSA:
        return fields.sparse(recipe, 64, 0.9 if recipe.base_sigmas == preview(name, True).base_sigmas else None)
    return recipe


def _without_contract(dit: Component, name: str, config: DiTConfig, shifts: Shifts) -> tuple[DistillSpec, str]:
    """Some published single files record nothing, so their shapes and names must tell."""
    if config.output_heads > 1:
        if dit.path.is_dir() or config.output_heads != 32:
            raise H3Error(f"{dit.path} has pdd_steps={config.output_heads}, but no {FILE}. Download that with it.")
        edges = tuple(range(0, 33, 4))
        if not config.gated:
            return pdd(name, PDDHeads(edges)), "32 heads and no gates, as when a PDD-Acc LoRA is merged"
        omni = replace(pdd(name, PDDHeads(edges, 0.999)), sparse=True, tile=128, sparsity=0.9, ref_keep_rate=0.1)
        return replace(omni, task=REFERENCES), "32 heads and gates, as FastH3 OmniRef has"
    plain = re.sub(r"[^a-z0-9]", "", Path(name).name.lower())
    if "fasth3" in plain and "8stepv2" in plain and config.gated:
        v2 = dmd(name, [999, 874, 749, 624, 500, 375, 250, 125], 10.0)
        return replace(v2, sparse=True, tile=64, sparsity=0.8), "from its name, which is FastH3 8-Step V2's"
    if "fasth3" in plain and "4step" in plain:
        return preview(name, config.gated), "from its name, which is FastH3 4-step's"
    return DistillSpec(name, None, shifts[0] or VIDEO_SHIFT, shifts[1] or AUDIO_SHIFT, sparse=config.gated), ""


def _head_layout(dit: Component, override: str) -> tuple[str, str]:
    """The two have the same shapes."""
    if override != "auto":
        return override, "from head_layout"
    if (declared := dit.metadata.get("pdd_head_storage")) is not None:
        if known := next((layout for layout in HEAD_LAYOUTS[1:] if layout in declared), None):
            return known, "from its metadata"
        raise H3Error(
            f"{dit.path} declares an unknown pdd_head_storage, {declared!r:.60}. Set head_layout to absolute or offset."
        )
    if dit.path.is_dir() or dit.qkv is FusedOrder.SEPARATE:
        return "absolute", "as in FastVideo's exports"
    return "offset", "as in ComfyUI's files"
