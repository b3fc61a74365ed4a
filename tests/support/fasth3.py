"""FastH3 checkpoints made from the small model, and diffusers running them as their recipes say."""

import copy
import itertools
import json
import math
from contextlib import ExitStack
from unittest import mock

import torch
from diffusers.models.transformers import transformer_minimax_h3
from diffusers.modular_pipelines.minimax_h3 import before_denoise
from einops import rearrange

from . import layouts, reference, sparse

SCHEMA = "fasth3-inference-contract-v1"
PDD = {
    "schema_version": SCHEMA,
    "schema": SCHEMA,
    "model_type": "ref2va",
    "transformer_component": "transformer_ref",
    "conditioning": "fixed_ordered_references_target_only_flow",
    "guidance_scale": 1.0,
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "vsa_ref_policy": "p2_multi_region",
    "grid_max_t": 0.999,
    "base_model_revision": "hf://MiniMaxAI/MiniMax-H3@9bfb6693f2cf6de171db46d1aa586f67d773a1da",
    "pdd_steps": 32,
    "pdd_step_indices": list(range(0, 33, 4)),
    "num_inference_steps": 8,
    "transformer_forwards": 8,
    "video_scheduler_shift": 12.0,
    "audio_scheduler_shift": 3.0,
    "vsa_tile_size": 128,
    "vsa_sparsity": 0.9,
    "vsa_ref_keep_rate": 0.1,
}
V2 = {
    "schema_version": SCHEMA,
    "model_id": "FastVideo/FastVideo-FastH3-8-Step-V2",
    "task": "t2av",
    "dmd_denoising_steps": [999, 874, 749, 624, 500, 375, 250, 125],
    "transformer_forwards": 8,
    "num_inference_steps": 9,
    "video_scheduler_shift": 10.0,
    "audio_scheduler_shift": 3.0,
    "guidance_scale": 1.0,
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "vsa_sparsity": 0.8,
    "vsa_tile_size": 64,
}
PREVIEW = {"schema_version": SCHEMA, "dmd_denoising_steps": [999, 749, 500, 250]}
PREVIEW |= {"transformer_forwards": 4, "num_inference_steps": 5}
OUTPUTS = [f"{layer}.{kind}" for layer in ("proj_out", "audio_proj_out") for kind in ("weight", "bias")]
OFFSET = "head0-full;heads1-31-offset-from-head0;fp32"


def invent(transformer):
    """Gates, and 32 heads [32, outputs, ...], by diffusers' names."""
    generator, state = torch.Generator().manual_seed(0), transformer.state_dict()
    gates = {
        name.replace("to_q", "to_gate_compress"): torch.randn(x.shape, generator=generator) / 8
        for name, x in state.items()
        if name.startswith("transformer_blocks") and ".to_q." in name
    }
    heads = {name: state[name] + torch.randn(32, *state[name].shape, generator=generator) / 8 for name in OUTPUTS}
    return gates, heads


def stored(heads, offsets=False):
    return {name: (torch.cat([x[:1], x[1:] - x[:1]]) if offsets else x).flatten(0, 1) for name, x in heads.items()}


def export(root, transformer, extra, contract, shifts=(12.0, 3.0), **config):
    """As FastVideo publishes it: the transformer, both schedulers and the contract."""
    folder = root / ("transformer_ref" if "proj_out.weight" in extra else "transformer")
    layouts.save(folder / "diffusion_pytorch_model.safetensors", transformer.state_dict() | extra)
    files = {folder / "config.json": dict(transformer.config) | config, root / "fastvideo_inference.json": contract}
    for name, shift in zip(("scheduler", "audio_scheduler"), shifts, strict=True):
        files[root / name / "scheduler_config.json"] = {"shift": shift}
    for path, values in files.items():
        path.parent.mkdir(exist_ok=True)
        if values is not None:
            path.write_text(json.dumps(values))
    return root


def single_file(path, transformer, extra, metadata=None):
    tensors = layouts.native_dit(transformer, "stacked") | layouts.to_native(extra, layouts.DIT_NAMES, 1)
    return layouts.save(path, tensors, metadata)


def fine_grid(shift, top):
    """As FastVideo writes it."""
    u = torch.linspace(top, 0, 33, dtype=torch.float64)
    return shift * u * top / (top + (shift - 1) * u)


def generate(pipeline, transformer, prompt, noise, size, sigmas, fused=None, gates=None, tiles=None, **conditions):
    """The latents from diffusers' pipeline on these video and audio `sigmas`.

    `fused` has each step's output layers. `tiles` gives sparse attention's tiles for a sequence's length.
    Conditions get their trace of noise as in ComfyUI, so that it hides no small error.
    """
    transformer, steps, gate = copy.deepcopy(transformer), itertools.count(), []
    if fused:
        transformer.register_forward_pre_hook(
            lambda own, _: own.load_state_dict(fused[next(steps)], strict=False) and None
        )
    for index, block in enumerate(transformer.transformer_blocks if tiles else ()):
        weight = gates[f"transformer_blocks.{index}.attn.to_gate_compress.weight"]
        block.attn.to_q.register_forward_pre_hook(lambda _, inputs, weight=weight: gate.append(inputs[0][0] @ weight.T))
    dense = transformer_minimax_h3.dispatch_attention_fn

    def attention(q, k, v, **options):
        if not gate:
            return dense(q, k, v, **options)
        return sparse.attention(q[0], k[0], v[0], gate.pop().view(q[0].shape), *tiles(q.shape[1]))[None]

    def noise_by_rows(shape, **_):
        rows = torch.randn(math.prod(shape) // 96, 96, generator=torch.Generator().manual_seed(0))
        return rearrange(rows, "(t h w) (c p q) -> 1 c t (h p) (w q)", t=shape[2], h=shape[3] // 2, p=2, q=2)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(before_denoise, "randn_tensor", noise_by_rows))
        stack.enter_context(mock.patch.object(transformer_minimax_h3, "dispatch_attention_fn", attention))
        for scheduler, own in zip((pipeline.scheduler, pipeline.audio_scheduler), sigmas, strict=True):
            given = lambda *_, real=scheduler.set_timesteps, own=own, **__: real(sigmas=own)  # noqa: E731
            stack.enter_context(mock.patch.object(scheduler, "set_timesteps", given))
        stack.callback(
            pipeline.update_components, transformer=pipeline.transformer, transformer_ref=pipeline.transformer_ref
        )
        pipeline.update_components(transformer=transformer, transformer_ref=transformer)
        return reference.generate(pipeline, prompt, noise, len(sigmas[0]) - 1, **size, **conditions)[0]


def pdd_plan(heads, edges, top):
    """Both streams' sigmas, and each step's output layers."""
    grids = {"proj_out": fine_grid(12, top), "audio_proj_out": fine_grid(3, top)}
    fused = []
    for first, stop in itertools.pairwise(edges):
        fused.append({})
        for name, own in heads.items():
            grid = grids[name.partition(".")[0]]
            parts = [(grid[j] - grid[j + 1]) / (grid[first] - grid[stop]) * own[j] for j in range(first, stop)]
            fused[-1][name] = sum(parts).float()
    return [grid[list(edges)].tolist() for grid in grids.values()], fused
