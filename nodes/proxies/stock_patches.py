"""Recognising what three of ComfyUI's own nodes leave inside the transformer, so that the workers can do the same.

They are Model Attention Backend, Model Sparse Attention and Apply MiniMax H3 Fun ControlNet. The first two record their
settings nowhere but in the closures that they install, so those are read, and never called.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...h3_core.weights.lora.adapter import listed
from .compatibility import REMOVE_NODE, function_names, refusal

BACKEND_OVERRIDE = "ModelPatcher.set_model_optimized_attention.<locals>."
SPARSE_OVERRIDE = "make_attention_override.<locals>.override"
SPARSE_BLOCK = "make_h3_block_patch.<locals>.block_patch"
CONTROL_BLOCK = "MiniMaxH3FunControlBlockPatch"
BACKENDS = {"attention_pytorch": "sdpa", "attention_comfy_kitchen_int8": "int8"}  # ours, by ComfyUI's function
CHOOSE_ATTENTION = "Remove the node that adds it, and set attention on H3 Pool's loader."
SIGMA_MARGIN = 1e-5  # wider than the rounding that the workers allow at the edges of a range of sigmas


@dataclass(frozen=True)
class StockPatches:
    """The patches in one forward's `transformer_options`."""

    backend: str | None = None  # our name for Model Attention Backend's choice
    sparse: Any = None  # ComfyUI's SparseAttnPatch
    controls: tuple[Any, ...] = ()  # ComfyUI's MiniMaxH3FunControlPatch, one for each ControlNet


def read_patches(options: Mapping[str, Any]) -> StockPatches:
    """Find the patches that we know among a forward's `transformer_options`, and refuse any other by name."""
    if names := dict.fromkeys(function_names(options.get("patches"))):
        raise refusal(f"a patch inside the transformer (patches: {listed(names, 3)})")
    found = _with_override(StockPatches(), options.get("optimized_attention_override"))
    for block_patches in options.get("patches_replace", {}).values():
        for patch in block_patches.values():
            found = _with_block_patch(found, patch)
    return found


def _with_override(found: StockPatches, override: Any) -> StockPatches:
    """Add an attention override. A sparse one hands its dense calls to the override that was there before it."""
    if override is None:
        return found
    name = next(function_names(override))
    if name == SPARSE_OVERRIDE:
        variables = inspect.getclosurevars(override).nonlocals
        return _with_override(_with_sparse(found, variables["patch"]), variables["previous"])
    if name.startswith(BACKEND_OVERRIDE):
        function = inspect.getclosurevars(override).nonlocals["optimized_attention"]
        name = getattr(function, "__name__", type(function).__name__)
        if name in BACKENDS:
            return replace(found, backend=BACKENDS[name])
    raise refusal(f"an attention function of its own ({name})", CHOOSE_ATTENTION)


def _with_block_patch(found: StockPatches, patch: Any) -> StockPatches:
    """Add the patch of one block. A ControlNet's wraps the patch that was there before it."""
    if patch is None:
        return found
    name = next(function_names(patch))
    if name == SPARSE_BLOCK:
        return _with_sparse(found, inspect.getclosurevars(patch).nonlocals.get("patch", found.sparse))
    if name == CONTROL_BLOCK:
        found = _with_block_patch(found, patch.previous)
        return replace(found, controls=tuple(dict.fromkeys((*found.controls, patch.control_patch))))
    raise refusal(f"a patch inside the transformer (patches_replace: {name})", REMOVE_NODE)


def _with_sparse(found: StockPatches, patch: Any) -> StockPatches:
    if found.sparse is not None and found.sparse is not patch:
        raise refusal("a second Model Sparse Attention", "Keep only one of those nodes.")
    return replace(found, sparse=patch)


def active_range(patch: Any, sigmas: Sequence[float]) -> tuple[float, float]:
    """Return the highest and the lowest sigma at which a patch acts, clear of the steps that it leaves out.

    ComfyUI compares exactly, and a step often lies on an edge: the fifth of 20 does at a start of 0.2.
    """
    highest = min([patch.sigma_start, *(sigma - SIGMA_MARGIN for sigma in sigmas if sigma > patch.sigma_start)])
    lowest = max([patch.sigma_end, *(sigma + SIGMA_MARGIN for sigma in sigmas if sigma < patch.sigma_end)])
    return highest, lowest
