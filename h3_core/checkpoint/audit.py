"""Which tensors each network needs, and whether a file holds exactly those."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..architecture import AudioVAEConfig, Config, DiTConfig, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error
from ..model.adaln import AdaLNTable
from ..model.audio_vae import AudioDecoder, AudioEncoder
from ..model.dit import DiT, offloaded_blocks
from ..model.text_encoder import qwen3_vl
from ..model.text_refiner import TextRefiner
from ..model.video_vae.decoder import VideoDecoder, offloaded_decoder_blocks
from ..model.video_vae.encoder import VideoEncoder
from ..parallel.tensor_parallel import TPShard
from ..weights.component import Component
from ..weights.key_maps import FusedOrder
from ..weights.loader import Inventory, Weights
from ..weights.quant.schemes import Scheme


def needed_tensors(
    config: Config, qkv: FusedOrder, swiglu_order: FusedOrder, schemes: Mapping[str, Scheme]
) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every tensor that a network needs.

    It builds the network on the meta device and records what the constructors ask for. Whatever a network loads
    lazily has to be asked for here.
    """
    inventory = Inventory(qkv, swiglu_order, schemes)
    weights = Weights(inventory, torch.device("meta"), torch.float32)
    match config:
        case DiTConfig():
            DiT(config, weights, offloaded_blocks(config, weights, TPShard.whole(config))).blocks.measure()
            refiner = TextRefiner(config, weights)
            for index in range(config.refiner_blocks):
                refiner.block(index)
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
    """Return the name and shape of every tensor that a LoRA may change.

    The result does not depend on how the transformer's file is laid out or quantised.
    """
    # A LoRA changes all PDD heads alike, and may bring the VSA gates that the transformer lacks.
    config = replace(config, output_heads=1, has_vsa_gates=True)
    with_fused_qkv = needed_tensors(config, FusedOrder.STACKED, FusedOrder.STACKED, {})
    with_separate_qkv = needed_tensors(config, FusedOrder.SEPARATE, FusedOrder.STACKED, {})
    return with_fused_qkv | with_separate_qkv


def audit(component: Component) -> None:
    """Raise unless the component holds every tensor that its network needs, at the right shape, and no other."""
    needed = needed_tensors(component.config, component.qkv, component.swiglu_order, component.schemes)
    check_tensors(component, needed, component.part.title)


def check_tensors(component: Component, needed: Mapping[str, tuple[int, ...]], title: str) -> None:
    """Raise unless the component holds exactly the `needed` tensors. `title` names its network in the error."""
    present = {name: stored.shape for name, stored in component.tensors.items()}
    for name, shape in needed.items():
        # Weight normalisation stores a weight as a length, NAME_g, and a direction, NAME_v.
        if present.get(f"{name}_g") == (*shape[:1], 1, 1) and f"{name}_v" in present:
            del present[f"{name}_g"]
            present[name] = present.pop(f"{name}_v")
    problems = {
        "missing": [name for name in needed if name not in present],
        "misshapen": [
            f"{name}, which is {list(present[name])} and not {list(shape)}"
            for name, shape in needed.items()
            if name in present and present[name] != shape
        ],
        "quantised without a scale": [
            name
            for name in needed
            if name in component.tensors
            and not component.tensors[name].dtype.is_floating_point
            and name.rpartition(".")[0] not in component.schemes
        ],
        "unknown": [name for name in present if name not in needed],
    }
    summaries = [f"{len(names)} {kind}, starting with {names[0]}" for kind, names in problems.items() if names]
    if summaries:
        raise H3Error(
            f"The tensors in {component.path} do not make up H3's {title}: {'; '.join(summaries)}. "
            "It is a variant of H3 that H3 Pool does not know. Use a file that docs/weights.md lists."
        )
