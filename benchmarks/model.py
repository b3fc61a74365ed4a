"""Networks of H3's real widths with random weights, made in seconds.

All blocks of a network share one set of matrices, in memory and on disk. That set is far larger than any processor's
cache, so it takes as long to read as distinct ones would. A GPU's worker holds a copy for each block anyway.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from h3_core.architecture import PUBLISHED_DIT, PUBLISHED_VIDEO_VAE, Config, DiTConfig, VideoVAEConfig
from h3_core.checkpoint.audit import needed_tensors
from h3_core.checkpoint.demo_variants import QUANTISED_WEIGHTS, RandomLayer, int8_layer
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.safetensors_file import DTYPES

State = dict[str, Tensor]  # by ComfyUI's names
Shape = tuple[int, ...]

PRUNED_TIME_TABLE = 1025
PRUNED_TIME_DIM = 8
ALIGNMENT = 64  # of each tensor in a file, in bytes


def dit_config(blocks: int, pruned: bool = False) -> DiTConfig:
    config = replace(PUBLISHED_DIT, blocks=blocks, refiner_blocks=1)
    return replace(config, time_table=PRUNED_TIME_TABLE, time_dim=PRUNED_TIME_DIM) if pruned else config


def vae_config(blocks: int) -> VideoVAEConfig:
    """Return a video VAE whose decoder has its real width. The encoder is not timed, so it is narrow."""
    return replace(PUBLISHED_VIDEO_VAE, decoder_blocks=blocks, widths=(32,) * 6, mean=(0.0,) * 24, std=(1.0,) * 24)


def shapes_of(config: Config) -> dict[str, Shape]:
    qkv = FusedOrder.INTERLEAVED if isinstance(config, VideoVAEConfig) else FusedOrder.STACKED
    return needed_tensors(config, qkv, FusedOrder.STACKED, {})


def random_state(config: DiTConfig | VideoVAEConfig, dtype: torch.dtype, int8: bool = False) -> State:
    """Return a DiT or a video VAE. With `int8`, a DiT's blocks are stored as in the int8_convrot files."""
    quantised = {QUANTISED_WEIGHTS: int8_layer} if int8 else {}
    return random_tensors(shapes_of(config), lambda name, shape: dtype, quantised) | constants(config)


def constants(config: Config) -> State:
    """Return the tensors that hold a network's settings."""
    if isinstance(config, DiTConfig):
        return {"rope.inv_freq": torch.tensor(config.rope_frequencies)}
    settings = vars(config)
    return {f"latents_{name}": torch.tensor(settings[name]) for name in ("mean", "std") if name in settings}


def random_tensors(
    shapes: Mapping[str, Shape], dtype_of: Callable[[str, Shape], torch.dtype], quantised: Mapping[str, RandomLayer]
) -> State:
    """Fill a network's tensors. `quantised` gives the format of the weights whose names match each pattern."""
    generator = torch.Generator().manual_seed(0)
    shared: dict[object, State] = {}
    state = State()
    for name, shape in shapes.items():
        prefix, dot, suffix = name.rpartition(".")
        layer = next((layer for pattern, layer in quantised.items() if re.fullmatch(pattern, name)), None)
        # A pruned DiT's AdaLN weights are small, so each block has its own and the blocks differ.
        is_small_adaln = "adaln" in name and shape[-1] == PRUNED_TIME_DIM
        role = name if is_small_adaln else re.sub(r".*(blocks|layers)\.\d+\.", "", name)
        key = role, shape, layer
        if key not in shared and layer is not None:
            shared[key] = layer(shape[0], shape[1], generator)
        elif key not in shared:
            shared[key] = {suffix: _random_values(name, shape, generator).to(dtype_of(name, shape))}
        state |= {prefix + dot + ending: values for ending, values in shared[key].items()}
    return state


def _random_values(name: str, shape: Shape, generator: torch.Generator) -> Tensor:
    """Return values that keep the activations at their size."""
    if name == "adaln_t_table":  # a smooth curve, as a trained one is
        # torch.linspace may ignore the default device once transformers has loaded a model, during which it swaps it.
        times = torch.arange(shape[0]) / (shape[0] - 1)
        return torch.cos(times[:, None] * torch.arange(shape[1]))
    noise = torch.rand(shape, generator=generator).sub_(0.5).mul_(math.sqrt(12))  # its variance is 1
    if len(shape) == 1:
        centre = 0 if name.endswith(("bias", "scale1", "scale2")) else 1
        return centre + 0.1 * noise
    gain = 0.25 if "adaln" in name or "lora_B" in name else 1
    return noise.mul_(gain / math.sqrt(math.prod(shape[1:])))


def write(path: Path, state: State) -> Path:
    """Write a safetensors file in which a tensor that has several names is stored once."""
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    distinct = {id(tensor): tensor for tensor in state.values()}
    offsets = {}
    end = 0
    for identity, tensor in distinct.items():
        offsets[identity] = end, end + tensor.nbytes
        end += tensor.nbytes + -tensor.nbytes % ALIGNMENT
    header = {
        name: {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[id(tensor)]}
        for name, tensor in state.items()
    }
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in distinct.values():
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.write(bytes(-tensor.nbytes % ALIGNMENT))
    return path
