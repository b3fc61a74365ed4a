"""Opens a Fun ControlNet-Union file from its header, and checks it against a transformer."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from ..architecture import ControlNetConfig, DiTConfig, Part
from ..errors import H3Error, is_integer
from ..geometry import PATCH
from ..model.controlnet import ControlAdaLNTable, ControlNet, offloaded_control_blocks
from ..parallel.tensor_parallel import TPShard
from ..weights.component import Component, component_of
from ..weights.files import read_weights
from ..weights.infer_config import HeaderView
from ..weights.key_maps import DIFFUSERS_DIT, FusedOrder, Naming
from ..weights.loader import Inventory, Weights
from ..weights.quant.schemes import Scheme
from .audit import check_tensors

EXAMPLE = "minimax_h3_fun_controlnet_union_pruned_int8_convrot.safetensors"
PLACES_KEY = "control_blocks_places"
MASKING_KEY = "inpaint_masked_pixel_mode"
PRE_NORM, POST_NORM = "pre_norm", "post_norm"
VERSION_2_BLOCKS = 10

# A ControlNet is made of the DiT's blocks, so it counts as that part and has its names within a block.
NAMINGS = (
    Naming(Part.DIT, "ComfyUI", "control_blocks.0.attn.qkv_proj.weight"),
    replace(DIFFUSERS_DIT, label="VideoX-Fun", telltale="control_blocks.0.attn.to_q.weight"),
)


def open_controlnet(path: Path, dit: DiTConfig) -> Component:
    """Describe the ControlNet at `path`, or raise if it cannot run beside this transformer. No weights are loaded."""
    header = read_weights(path)
    naming = next((naming for naming in NAMINGS if naming.telltale in header.tensors), None)
    if naming is None:
        raise H3Error(f"{path} is not a Fun ControlNet for MiniMax-H3. Choose a file such as {EXAMPLE}.")
    component = component_of(Part.DIT, path, header, naming, partial(_read_config, dit, header.metadata))
    needed = needed_tensors(config_of(component), component.qkv, component.swiglu_order, component.schemes)
    check_tensors(component, needed, "Fun ControlNet")
    return component


def config_of(controlnet: Component) -> ControlNetConfig:
    assert isinstance(controlnet.config, ControlNetConfig)
    return controlnet.config


def needed_tensors(
    config: ControlNetConfig, qkv: FusedOrder, swiglu_order: FusedOrder, schemes: Mapping[str, Scheme]
) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every tensor of a ControlNet, by building it on the meta device."""
    inventory = Inventory(qkv, swiglu_order, schemes)
    weights = Weights(inventory, torch.device("meta"), torch.float32)
    blocks = offloaded_control_blocks(config, weights, TPShard.whole(config.sizes))
    ControlNet(config, weights, blocks).blocks.measure()
    list(ControlAdaLNTable(config, weights, config.sizes, weights).projections())
    return inventory.shapes


def evenly_spread(blocks: int, dit: DiTConfig) -> tuple[int, ...]:
    """Return where that many blocks go if a file does not say: 0, 10 … 40 for five of them, and 0, 5 … 45 for ten."""
    return tuple(index * dit.blocks // blocks for index in range(blocks))


def checked_places(places: object, blocks: int, dit: DiTConfig, source: str) -> tuple[int, ...]:
    """Return the transformer's blocks that a ControlNet's follow, or raise. `source` says who gave them."""
    if isinstance(places, list | tuple) and len(places) == blocks and all(map(is_integer, places)):
        rises = all(first < second for first, second in pairwise(places))
        if rises and places[0] == 0 and places[-1] < dit.blocks:
            return tuple(map(int, places))
    raise H3Error(
        f"{source} puts the ControlNet's {blocks} blocks at {places!r:.80}. They need {blocks} of the transformer's "
        f"{dit.blocks} blocks, rising from 0. Use a ControlNet that was made for this transformer."
    )


def _read_config(dit: DiTConfig, metadata: Mapping[str, str], header: HeaderView) -> ControlNetConfig:
    path = header.path
    hidden = header.dim(0, "control_proj_in.weight")
    if hidden != dit.hidden:
        raise H3Error(
            f"{path} is for a transformer that is {hidden} wide, and this one is {dit.hidden}. Use a ControlNet that "
            "was made for this transformer."
        )
    time_dim = header.dim(1, "control_blocks.0.adaln_proj.linear.weight")
    _check_pruned_alike(path, time_dim, dit)

    hint_channels = header.dim(1, "control_proj_in.weight") // PATCH**2
    if hint_channels not in (dit.video_channels, 2 * dit.video_channels + 1):
        raise H3Error(
            f"{path} takes a hint of {hint_channels} channels, which H3 Pool cannot make. Use a Fun ControlNet-Union."
        )
    blocks = header.count_layers("control_blocks")
    masking = metadata.get(MASKING_KEY, POST_NORM if blocks == VERSION_2_BLOCKS else PRE_NORM)
    if masking not in (PRE_NORM, POST_NORM):
        raise H3Error(f"{path} has an unknown {MASKING_KEY}, {masking!r:.40}. Update H3 Pool, or use another file.")
    places = _parse_places(metadata[PLACES_KEY]) if PLACES_KEY in metadata else evenly_spread(blocks, dit)
    return ControlNetConfig(
        sizes=replace(dit, blocks=blocks, time_dim=time_dim, has_vsa_gates=False),
        places=checked_places(places, blocks, dit, str(path)),
        hint_channels=hint_channels,
        grey_holes=masking == POST_NORM,
    )


def _parse_places(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text  # `checked_places` refuses it, and shows it


def _check_pruned_alike(path: Path, time_dim: int, dit: DiTConfig) -> None:
    """A ControlNet reads the transformer's timestep embedding, which a pruned transformer has only in a short form."""
    if time_dim in (dit.time_dim, dit.time_basis):
        return
    if time_dim > dit.time_dim:
        remedy = "Use the ControlNet with pruned in its name, or a transformer that is not pruned."
    else:
        remedy = "Use the ControlNet that is not pruned, or the transformer with pruned in its name."
    raise H3Error(
        f"{path} reads a timestep embedding of {time_dim} values, and this transformer's has {dit.time_dim}: they were "
        f"not pruned alike. {remedy}"
    )
