"""Model Attention Backend and Model Sparse Attention, as the attention settings of a run.

A node in the graph wins over the loader's `attention`, and over the pattern that a FastH3 model was trained with.
"""

from dataclasses import replace
from typing import Any

from ...h3_core.attention import registry
from ...h3_core.attention.config import AttentionConfig
from ...h3_core.attention.pattern import DENSE, Pattern
from ...h3_core.attention.sparse.config import SLA, SOL, VSA, SparseConfig
from ...h3_core.engine.attention_params import windowed
from ...h3_core.engine.execution import FAST
from ...h3_core.engine.params import ResolvedParams
from ...h3_core.engine.workload import ModelSummary
from ...h3_core.errors import H3Error, WorkersLostError
from ...h3_core.pipeline import H3
from ...h3_core.runtime.devices import vendor_of
from ...h3_core.sampling.schedule import shifted
from .stock_patches import StockPatches, active_range

FALLBACK_BACKEND = "sdpa"  # as in ComfyUI


def with_attention_nodes(sampling: ResolvedParams, patches: StockPatches, h3: H3) -> ResolvedParams:
    if patches.sparse is not None:
        h3.execution.check_sparse(len(h3.pool.devices), sampling.checkpoint.dit, "Model Sparse Attention")
        sampling = _with_sparse_node(sampling, patches.sparse)
    elif sampling.recipe.sparse and sampling.attention.pattern == DENSE:
        sampling = sampling.with_warnings(
            f"{sampling.recipe.source} was trained with sparse attention, but does not record how, so it runs dense as "
            "in ComfyUI. Add Model Sparse Attention with the method vsa, or restore the file's published name."
        )
    if patches.backend is not None:
        sampling = _with_backend_node(sampling, patches.backend, h3)
    return sampling


def _with_sparse_node(sampling: ResolvedParams, patch: Any) -> ResolvedParams:
    recipe, schedule, blocks = sampling.recipe, sampling.schedule, sampling.checkpoint.dit.blocks
    highest, lowest = active_range(patch, schedule.sigmas)
    pattern: Pattern = DENSE
    if highest >= lowest:
        # SparseConfig counts in shares of the schedule before its shift. The inverse of a shift is that of 1 / shift.
        start, end = (min(max(1 - shifted(sigma, 1 / schedule.video_shift), 0), 1) for sigma in (highest, lowest))
        config = SparseConfig(
            **_method_settings(patch),
            start=start,
            end=end,
            dense_blocks=[block for block in patch.dense_blocks if block < blocks],
            min_tokens=patch.min_tokens,
        )
        pattern = windowed(config, schedule, blocks, gated=recipe.sparse)
    sampling = replace(sampling, attention=replace(sampling.attention, pattern=pattern))

    if recipe.sparsity is not None:
        return sampling.with_warnings(
            f"Model Sparse Attention's settings apply, as in ComfyUI. {recipe.source} was trained with vsa at every "
            f"step, keeping {1 - recipe.sparsity:.0%} in tiles of {recipe.tile}. Bypass that node to get that."
        )
    if patch.vsa and not recipe.sparse:
        return sampling.with_warnings(
            f"{recipe.source} was trained with dense attention, so vsa will cost more quality than sol-attn."
        )
    return sampling


def _method_settings(patch: Any) -> dict[str, Any]:
    """Return the method, and the settings that only some methods use."""
    if patch.vsa:
        return {"method": VSA, "keep": patch.topk_ratio}
    settings = {"extra_tokens": patch.extra_tokens, "sinks": patch.sink_conditioning}
    if patch.topk_ratio:
        return settings | {"method": SLA, "keep": patch.topk_ratio}
    return settings | {"method": SOL, "tau": patch.tau}


def _with_backend_node(sampling: ResolvedParams, backend: str, h3: H3) -> ResolvedParams:
    if backend != FALLBACK_BACKEND and (problem := _why_unavailable(backend, sampling, h3)):
        backend = FALLBACK_BACKEND
        sampling = sampling.with_warnings(
            f"Model Attention Backend falls back to PyTorch's attention, as it does in ComfyUI: {problem}."
        )
    loaders_choice = sampling.attention.kernel
    if loaders_choice not in ("auto", backend) and (loaders_choice, backend) != (FAST, "int8"):
        sampling = sampling.with_warnings(
            f"Model Attention Backend chooses the kernel {backend}, in place of the loader's attention="
            f"{loaders_choice}. Bypass that node to get the loader's."
        )
    return replace(sampling, attention=replace(sampling.attention, kernel=backend))


def _why_unavailable(backend: str, sampling: ResolvedParams, h3: H3) -> str | None:
    """Say why the workers cannot use a backend, if they cannot. Their devices may differ from ComfyUI's own."""
    model, attention = ModelSummary.of(sampling.checkpoint), AttentionConfig(backend)
    try:
        registry.candidates(backend, vendor_of(h3.pool.devices[0]), dtype=None, need_lse=False)
        h3.pool.run_with_restarts(lambda workers: h3.execution.choose_kernels(workers, model, attention))
    except WorkersLostError:
        raise
    except H3Error as error:
        # Its last sentence advises a setting that the node overrides.
        return str(error).rpartition(". ")[0] or str(error)
    return None
