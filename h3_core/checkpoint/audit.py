"""Which tensors each network needs, and whether a file holds exactly those."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..architecture import AudioVAEConfig, Config, DiTConfig, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error
from ..model.adaln import AdaLNTable
from ..model.audio_vae import AudioDecoder, AudioEncoder
from ..model.dit import DiT, TextRefiner, TPShard, offloaded_blocks
from ..model.text_encoder import qwen3_vl
from ..model.video_vae import VideoDecoder, VideoEncoder, offloaded_decoder_blocks
from ..weights.component import Component
from ..weights.key_maps import FusedOrder
from ..weights.loader import Inventory, Weights
from ..weights.quant.schemes import Scheme


def needed_tensors(
    config: Config, qkv: FusedOrder, gated: FusedOrder, schemes: Mapping[str, Scheme]
) -> dict[str, tuple[int, ...]]:
    inventory = Inventory(qkv, gated, schemes)
    weights = Weights(inventory, torch.device("meta"), torch.float32)
    match config:
        case DiTConfig():
            DiT(config, weights, offloaded_blocks(config, weights, TPShard.whole(config))).blocks.measure()
            list(map(TextRefiner(config, weights).block, range(config.refiner_blocks)))
            table = AdaLNTable(config, weights)
            table.time_curve()
            table.unpruned(config.time_basis)
            list(table.projections())
        case VideoVAEConfig():
            VideoEncoder(config, weights)
            VideoDecoder(config, weights, offloaded_decoder_blocks(config, weights)).blocks.measure()
        case AudioVAEConfig():
            AudioEncoder(config, weights)
            AudioDecoder(config, weights)
        case TextEncoderConfig():
            qwen3_vl.list_tensors(config, weights)
    return inventory.shapes


@functools.lru_cache(4)
def patchable_tensors(config: DiTConfig) -> dict[str, tuple[int, ...]]:
    """What a LoRA may change, whichever way the transformer's own file is laid out or quantised."""
    config = replace(config, output_heads=1, gated=True)  # a LoRA changes all heads alike, and may bring gates
    fused, apart = (
        needed_tensors(config, order, FusedOrder.STACKED, {}) for order in (FusedOrder.STACKED, FusedOrder.SEPARATE)
    )
    return fused | apart


def audit(component: Component) -> None:
    """Raise unless every needed tensor is there at its shape, and nothing else is."""
    needed = needed_tensors(component.config, component.qkv, component.gated, component.schemes)
    held = {name: stored.shape for name, stored in component.tensors.items()}
    for name, shape in needed.items():
        if held.get(f"{name}_g") == (*shape[:1], 1, 1) and f"{name}_v" in held:  # weight normalisation
            del held[f"{name}_g"]
            held[name] = held.pop(f"{name}_v")
    problems = {
        "missing": [name for name in needed if name not in held],
        "misshapen": [
            f"{name}, which is {list(held[name])} and not {list(shape)}"
            for name, shape in needed.items()
            if held.get(name, shape) != shape
        ],
        "quantised without a scale": [
            name
            for name in needed
            if name in component.tensors
            and not component.tensors[name].dtype.is_floating_point
            and name.rpartition(".")[0] not in component.schemes
        ],
        "unknown": [name for name in held if name not in needed],
    }
    if found := [f"{len(names)} {kind}, starting with {names[0]}" for kind, names in problems.items() if names]:
        raise H3Error(
            f"The tensors in {component.path} do not make up H3's {component.part.title}: {'; '.join(found)}. "
            "Download it again, or use an unmodified MiniMax-H3 file."
        )
