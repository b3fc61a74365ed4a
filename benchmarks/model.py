"""Networks of H3's real widths with random weights, made in seconds.

All blocks of a network share one set of matrices. It is far larger than any processor's cache, so it takes as long to
read as distinct ones would, and a GPU's worker holds a copy for each block anyway.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from h3_core.architecture import PUBLISHED_DIT, PUBLISHED_VIDEO_VAE, DiTConfig, VideoVAEConfig
from h3_core.checkpoint.audit import needed_tensors
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.safetensors_file import DTYPES

State = dict[str, Tensor]
MAIN_LINEARS = r"blocks\.\d+\.(attn\.\w+_proj|mlp\.fc\d)\.weight"
INT8_MARKER = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()


def dit_config(blocks: int, pruned: bool = False) -> DiTConfig:
    config = replace(PUBLISHED_DIT, blocks=blocks, refiner_blocks=1)
    return replace(config, time_table=1025, time_dim=8) if pruned else config


def vae_config(blocks: int) -> VideoVAEConfig:
    """Only the decoder is at its real width."""
    statistics = {"mean": (0.0,) * 24, "std": (1.0,) * 24}
    return replace(PUBLISHED_VIDEO_VAE, decoder_blocks=blocks, widths=(32,) * 6, **statistics)  # type: ignore[arg-type]


def random_state(config: DiTConfig | VideoVAEConfig, dtype: torch.dtype) -> State:
    """By ComfyUI's names. A pruned transformer's blocks differ in their modulation, which is small."""
    is_dit, generator = isinstance(config, DiTConfig), torch.Generator().manual_seed(0)
    shared, state = State(), State()
    for name, shape in needed_tensors(
        config, FusedOrder.STACKED if is_dit else FusedOrder.INTERLEAVED, FusedOrder.STACKED, {}
    ).items():
        home = name if "adaln" in name and shape[-1] == 8 else re.sub(r".*blocks\.\d+\.", "", name)
        if home not in shared:
            shared[home] = _values(name, shape, generator).to(dtype)
        state[name] = shared[home]
    if isinstance(config, DiTConfig):
        return state | {"rope.inv_freq": torch.tensor(config.rope_frequencies)}
    return state | {"latents_mean": torch.tensor(config.mean), "latents_std": torch.tensor(config.std)}


def _values(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    noise = torch.rand(shape, generator=generator).sub_(0.5).mul_(math.sqrt(12))
    if name == "adaln_t_table":  # a smooth curve, as a trained one is
        return torch.cos(torch.linspace(0, 1, shape[0])[:, None] * torch.arange(shape[1]))
    if len(shape) == 1:
        return 0.1 * noise + (not name.endswith(("bias", "scale1", "scale2")))
    return noise.div_(math.sqrt(math.prod(shape[1:])) * (4 if "adaln" in name else 1))


def in_int8(state: State) -> State:
    """As the published int8_convrot files store their blocks."""
    shared, result = dict[int, tuple[Tensor, Tensor]](), dict(state)
    for name in (name for name in state if re.fullmatch(MAIN_LINEARS, name)):
        if id(weight := state[name]) not in shared:
            scale = weight.abs().amax(1, keepdim=True).float() / 127
            shared[id(weight)] = (weight / scale).round_().to(torch.int8), scale
        result[name], result[f"{name}_scale"] = shared[id(weight)]
        result[name.replace(".weight", ".comfy_quant")] = torch.tensor(list(INT8_MARKER), dtype=torch.uint8)
    return result


def write(path: Path, state: State) -> Path:
    """A tensor that has several names is stored once."""
    kinds, places, end = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    for x in state.values():
        if id(x) not in places:
            places[id(x)], end = (end, x), end + x.nbytes + -x.nbytes % 64
    header = {
        name: {"dtype": kinds[x.dtype], "shape": x.shape, "data_offsets": (start, start + x.nbytes)}
        for name, (start, x) in ((name, places[id(x)]) for name, x in state.items())
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64 + 56)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, x in places.values():
            file.write(x.view(torch.uint8).numpy().data)
            file.write(bytes(-x.nbytes % 64))
    return path
