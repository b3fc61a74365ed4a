"""A transformer file with only a few blocks and made-up values. Its blocks cost what the real ones cost."""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...architecture import DiTConfig
from ...checkpoint.audit import needed_tensors
from ...errors import H3Error
from ...weights.key_maps import FusedOrder
from ...weights.quant.schemes import INT8

BLOCKS = 3  # enough that the embedding and the output head are a small part of a forward
CONVROT_GROUP = 256
NOISE_VALUES = 1_000_003  # repeated to fill a matrix; a prime, so that no two rows of it are alike


def write_transformer(folder: Path, dit: DiTConfig, int8: bool) -> Path:
    """Write the first blocks of a transformer of these sizes, in ComfyUI's layout, and return the file's path.

    The values are random, because a card multiplies zeros faster, and sparse attention chooses by them.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    config = replace(dit, blocks=min(dit.blocks, BLOCKS), refiner_blocks=0)
    noise = torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))
    tensors: dict[str, Tensor] = {}
    for name, shape in needed_tensors(config, FusedOrder.STACKED, FusedOrder.STACKED, {}).items():
        is_main_matrix = len(shape) == 2 and (".attn." in name or ".mlp." in name)
        if int8 and is_main_matrix:
            tensors |= _int8_layer(name.removesuffix(".weight"), shape, noise)
        elif len(shape) == 2:
            tensors[name] = _filled(shape, (noise / math.sqrt(shape[1])).bfloat16())
        else:  # a norm's weights or a bias
            tensors[name] = torch.full(shape, 0.1 if name.endswith("bias") else 1.0, dtype=torch.bfloat16)

    path = folder / "made_up_blocks.safetensors"
    try:
        save_file(tensors, path, {"qkv_layout": FusedOrder.STACKED.value})
    except (OSError, SafetensorError) as error:
        raise H3Error(
            f"The made-up blocks could not be written to {folder} ({error}). Free 3 GB there, or set TMPDIR (TEMP on "
            "Windows) to another disk."
        ) from error
    return path


def _int8_layer(layer: str, shape: tuple[int, ...], noise: Tensor) -> dict[str, Tensor]:
    """Make a layer as the default file stores it: int8 with ConvRot, and a scale for each output."""
    outputs, inputs = shape
    deviation = 32  # of the codes, so that few are clipped
    options = {
        "format": INT8,
        "convrot": True,
        "convrot_groupsize": CONVROT_GROUP if inputs % CONVROT_GROUP == 0 else 64,
    }
    return {
        f"{layer}.weight": _filled(shape, (noise * deviation).clamp(-127, 127).to(torch.int8)),
        f"{layer}.weight_scale": torch.full((outputs, 1), 1 / (deviation * math.sqrt(inputs))),
        f"{layer}.comfy_quant": torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8),
    }


def _filled(shape: tuple[int, ...], values: Tensor) -> Tensor:
    count = math.prod(shape)
    return values.repeat(math.ceil(count / len(values)))[:count].view(shape)
