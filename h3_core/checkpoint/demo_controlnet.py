"""A ControlNet for the demo model, with seeded random weights."""

import json
from dataclasses import replace
from pathlib import Path

from ..architecture import ControlNetConfig, DiTConfig
from ..errors import H3Error
from ..weights.component import Component
from ..weights.key_maps import FusedOrder
from . import controlnet, demo
from .random_weights import random_tensors

FILE = "controlnet.safetensors"
SEED = 1  # not the transformer's, so that the two share no weights


def beside(transformer: Component) -> Path:
    """Return the demo's ControlNet. It is written into the demo's folder at its first use, and goes with that."""
    folder = transformer.path.parent
    if folder.name != demo.NAME or transformer.config != demo.DIT:
        raise H3Error(
            f"The ControlNet {demo.NAME} goes only with the demo model. Choose a file such as {controlnet.EXAMPLE}."
        )
    return ensure_in(folder)


def ensure_in(folder: Path) -> Path:
    """Write the demo's ControlNet into a folder, unless it is already there, and return its path."""
    path = folder / FILE
    if not path.exists():
        write(path.with_suffix(".partial"), demo.DIT, version=2).replace(path)
    return path


def write(path: Path, dit: DiTConfig, version: int = 1) -> Path:
    """Write a ControlNet for a small transformer, in ComfyUI's names.

    Version 1 has a block for every second one of the transformer's. Version 2 has one for each, and grey holes.
    """
    from safetensors.numpy import save_file

    places = tuple(range(0, dit.blocks, 2 if version == 1 else 1))
    sizes = replace(dit, blocks=len(places), has_vsa_gates=False)
    config = ControlNetConfig(sizes, places, hint_channels=2 * dit.video_channels + 1, grey_holes=version == 2)
    shapes = controlnet.needed_tensors(config, FusedOrder.STACKED, FusedOrder.STACKED, {})
    metadata = {controlnet.PLACES_KEY: json.dumps(places)}
    if config.grey_holes:
        metadata[controlnet.MASKING_KEY] = controlnet.POST_NORM
    if dit.time_table:
        metadata["minimax_h3_fun_controlnet"] = "adaln_basis"  # how ComfyUI tells a pruned one
    save_file(random_tensors(shapes, SEED), path, metadata)
    return path
