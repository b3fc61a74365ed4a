"""Variants of the demo's transformer, for the doctor: each quantised format, FastH3's gates, and a LoRA.

A quantised layer gets random codes and scales. It stands for no original, so it needs no quantiser.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..weights.key_maps import FusedOrder
from ..weights.quant.schemes import INT8, NVFP4
from . import demo
from .random_weights import random_weights

# It is wider than the demo's, so that ConvRot's groups have their published size. The fused kernels need that.
CONVROT_GROUP = 256
DIT = replace(demo.DIT, hidden=CONVROT_GROUP, ffn=2 * CONVROT_GROUP)
QUANTISED_WEIGHTS = r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc\d)\.weight"  # as in the published files
LORA_RANK = 16
FLOAT8_MAX = 448
NVFP4_RMS = 2.93  # of its sixteen values

# Given a layer's outputs and inputs, it returns the layer's tensors by suffix. They keep activations at their size.
RandomLayer = Callable[[int, int, torch.Generator], dict[str, Tensor]]


def int8_layer(outputs: int, inputs: int, generator: torch.Generator, per_row: bool = True) -> dict[str, Tensor]:
    scale = torch.tensor(math.sqrt(3 / inputs) / 127)
    return {
        "weight": torch.randint(-127, 128, (outputs, inputs), generator=generator, dtype=torch.int8),
        "weight_scale": scale * _around_one((outputs, 1), generator) if per_row else scale,
        "comfy_quant": marker(format=INT8, convrot=True, convrot_groupsize=CONVROT_GROUP),
    }


def float8_layer(outputs: int, inputs: int, generator: torch.Generator) -> dict[str, Tensor]:
    values = torch.empty(outputs, inputs).uniform_(-FLOAT8_MAX, FLOAT8_MAX, generator=generator)
    return {
        "weight": values.to(torch.float8_e4m3fn),
        "weight_scale": torch.tensor(math.sqrt(3 / inputs) / FLOAT8_MAX),
        "input_scale": torch.tensor(32 / FLOAT8_MAX),  # the activations stay below 32
        "comfy_quant": marker(format="float8_e4m3fn"),
    }


def nvfp4_layer(outputs: int, inputs: int, generator: torch.Generator) -> dict[str, Tensor]:
    """`outputs` must be a multiple of 128 and `inputs` one of 64, so that the block scales need no padding."""
    return {
        "weight": torch.randint(0, 256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8),
        "weight_scale": _around_one((outputs, inputs // 16), generator).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1 / math.sqrt(inputs) / NVFP4_RMS),
        "comfy_quant": marker(format=NVFP4),
    }


def marker(**options: object) -> Tensor:
    """Return the `comfy_quant` tensor that records a layer's format."""
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


def _around_one(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return 0.5 + torch.rand(shape, generator=generator)


FORMATS: dict[str, RandomLayer] = {
    "int8": int8_layer,
    "int8, one scale": partial(int8_layer, per_row=False),
    "fp8": float8_layer,
    "NVFP4": nvfp4_layer,
}


def write_quantised(path: Path, format_name: str) -> Path:
    """Write a transformer whose blocks' linear layers are in one of FORMATS."""
    generator = torch.Generator().manual_seed(0)
    tensors = _plain_tensors(DIT)
    for name in [name for name in tensors if re.fullmatch(QUANTISED_WEIGHTS, name)]:
        outputs, inputs = tensors[name].shape
        for suffix, values in FORMATS[format_name](outputs, inputs, generator).items():
            tensors[name.removesuffix("weight") + suffix] = values
    return _save(tensors, path)


def write_gated(path: Path) -> Path:
    """Write a transformer that has FastH3's gates for the coarse result of its sparse attention."""
    return _save(_plain_tensors(replace(demo.DIT, has_vsa_gates=True)), path)


def write_lora(path: Path) -> Path:
    """Write a LoRA for the quantised transformers. Like a Turbo LoRA, it changes the QKV projections."""
    generator = torch.Generator().manual_seed(0)
    outputs = 3 * DIT.heads * DIT.head_dim
    tensors = {}
    for index in range(DIT.blocks):
        down = torch.randn(LORA_RANK, DIT.hidden, generator=generator) / math.sqrt(DIT.hidden)
        up = torch.randn(outputs, LORA_RANK, generator=generator) / math.sqrt(LORA_RANK)
        tensors[f"blocks.{index}.attn.qkv_proj.lora_A.weight"] = down
        tensors[f"blocks.{index}.attn.qkv_proj.lora_B.weight"] = up
    return _save(tensors, path)


def _save(tensors: dict[str, Tensor], path: Path) -> Path:
    from safetensors.torch import save_file

    save_file(tensors, path, {"qkv_layout": FusedOrder.STACKED.value})
    return path


def _plain_tensors(config: DiTConfig) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in random_weights(config, FusedOrder.STACKED).items()}
