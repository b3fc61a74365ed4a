"""The four default files and a Turbo LoRA, with made-up values.

Their tensors are derived from the architecture, and a test compares them with the published files' headers. Blocks
share their data, so 42 GB of weights take under 4 GB of disk.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from h3_core.architecture import PUBLISHED_DIT, PUBLISHED_TEXT_ENCODER, PUBLISHED_VIDEO_VAE, DiTConfig
from h3_core.checkpoint import demo
from h3_core.checkpoint.demo_variants import QUANTISED_WEIGHTS, int8_layer, marker, nvfp4_layer
from h3_core.checkpoint.random_weights import random_weights
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.quant.schemes import INT8, NVFP4

from . import model
from .model import Shape, State

TRANSFORMER = "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors"
TEXT_ENCODER = "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors"
VIDEO_VAE = "vae/minimax_h3_video_vae_int8_convrot.safetensors"
AUDIO_VAE = "vae/minimax_h3_audio_vae_fp32.safetensors"
TURBO_LORA = "loras/minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16.safetensors"
LORA_RANK = 128


def write_models(folder: Path, blocks: int | None = None) -> Path:
    """Write a ComfyUI models folder. `blocks` cuts each transformer short, which keeps its widths."""
    for file, make_state in FILES.items():
        model.write(folder / file, make_state(blocks))
    shutil.copytree(demo.build_random(folder.parent) / "tokenizer", folder / "text_encoders" / "tokenizer")
    return folder


def _dit_config(blocks: int | None) -> DiTConfig:
    config = model.dit_config(blocks or PUBLISHED_DIT.blocks, pruned=True)
    return config if blocks else replace(config, refiner_blocks=PUBLISHED_DIT.refiner_blocks)


def _transformer(blocks: int | None) -> State:
    def dtype_of(name: str, shape: Shape) -> torch.dtype:
        if re.search(r"patch_proj|(video|audio)_out|adaln_t_table", name):
            return torch.float32
        return torch.float16 if "adaln_proj" in name else torch.bfloat16

    config = _dit_config(blocks)
    quantised = {QUANTISED_WEIGHTS: int8_layer}
    return model.random_tensors(model.shapes_of(config), dtype_of, quantised) | model.constants(config)


def _text_encoder(blocks: int | None) -> State:
    config = replace(PUBLISHED_TEXT_ENCODER, layers=blocks or PUBLISHED_TEXT_ENCODER.layers)
    shapes = {name.replace("language_model.", "model."): shape for name, shape in model.shapes_of(config).items()}
    quantised = {
        r"model\.embed_tokens\.weight": _embedding,
        r"model\.layers\..*\.(down|o)_proj\.weight": _smoothed_awq_layer,
        r"model\.layers\..*_proj\.weight": _awq_layer,
    }
    return model.random_tensors(shapes, lambda name, shape: torch.bfloat16, quantised)


def _embedding(tokens: int, width: int, generator: torch.Generator) -> State:
    return int8_layer(tokens, width, generator) | {"comfy_quant": marker(format=INT8)}


def _awq_layer(outputs: int, inputs: int, generator: torch.Generator) -> State:
    options = marker(format=NVFP4, full_precision_matrix_mult=True)
    return nvfp4_layer(outputs, inputs, generator) | {"comfy_quant": options}


def _smoothed_awq_layer(outputs: int, inputs: int, generator: torch.Generator) -> State:
    return _awq_layer(outputs, inputs, generator) | {"pre_quant_scale": torch.ones(inputs, dtype=torch.bfloat16)}


def _video_vae(blocks: int | None) -> State:
    def dtype_of(name: str, shape: Shape) -> torch.dtype:
        is_convolution = len(shape) == 5
        return torch.float16 if is_convolution else torch.float32

    config = replace(model.vae_config(blocks or PUBLISHED_VIDEO_VAE.decoder_blocks), widths=PUBLISHED_VIDEO_VAE.widths)
    quantised = {r"decoder\.transformer_blocks\.\d+\.(attn|ff)\.\w+\.weight": int8_layer}
    return model.random_tensors(model.shapes_of(config), dtype_of, quantised) | model.constants(config)


def _audio_vae(blocks: int | None) -> State:
    """Return the whole network, which is small. The demo's values keep its waveform in range."""
    config = replace(
        demo.AUDIO_VAE,
        encoder_width=64,
        trunk_width=2048,
        decoder_width=1024,
        block_kernels=(3, 7, 11),
        block_dilations=((1, 3, 5),) * 3,
    )
    weights = random_weights(config, FusedOrder.STACKED)
    return {name: torch.from_numpy(values) for name, values in weights.items()} | model.constants(config)


def _turbo_lora(blocks: int | None) -> State:
    shapes: dict[str, Shape] = {}
    alphas: dict[str, Tensor] = {}
    for name, shape in model.shapes_of(_dit_config(blocks)).items():
        if re.fullmatch(rf"(token_refiner\.)?{QUANTISED_WEIGHTS}", name):
            layer = "diffusion_model." + name.removesuffix(".weight")
            rank = 3 * LORA_RANK if "qkv" in name else LORA_RANK  # it was trained on q, k and v apart
            shapes[f"{layer}.lora_A.weight"] = rank, shape[1]
            shapes[f"{layer}.lora_B.weight"] = shape[0], rank
            alphas[f"{layer}.alpha"] = torch.tensor(float(rank))
    return model.random_tensors(shapes, lambda name, shape: torch.bfloat16, {}) | alphas


FILES = {
    TRANSFORMER: _transformer,
    TEXT_ENCODER: _text_encoder,
    VIDEO_VAE: _video_vae,
    AUDIO_VAE: _audio_vae,
    TURBO_LORA: _turbo_lora,
}
