"""Turns a SparseConfig, or attention=fast, into the attention pattern of one run."""

import importlib.util
from dataclasses import replace

from ..attention.sparse import config as methods
from ..attention.sparse import rainfusion
from ..attention.sparse.config import SparseConfig
from ..attention.sparse.training_free import SolFamily, Windowed
from ..errors import H3Error, UnavailableError
from ..runtime.devices import Vendor
from ..sampling.distillation import DistillSpec
from ..sampling.schedule import Schedule, shifted


def fast_pattern(vendor: Vendor, schedule: Schedule, blocks: int) -> Windowed:
    """Return the sparse pattern of attention=fast: Sol with its defaults, or on Ascend RainFusion as published."""
    config = SparseConfig()
    if vendor is Vendor.ASCEND:
        config = SparseConfig(methods.RAINFUSION, keep=rainfusion.PUBLISHED_KEEP)
    return replace(windowed(config, schedule, blocks, gated=False), only_if_faster=True)


def requested_pattern(
    config: SparseConfig, vendor: Vendor, recipe: DistillSpec, schedule: Schedule, blocks: int, notes: list[str]
) -> Windowed:
    """Check a SparseConfig against the model and the devices, and return its pattern. It adds notices to `notes`."""
    if not isinstance(config, SparseConfig):
        raise H3Error(f'sparse is {config!r:.60}. Give a SparseConfig, like SparseConfig(method="sol").')
    config.check_blocks(blocks)
    if recipe.sparse and config.method != methods.VSA:
        raise H3Error(
            f"The sparse method is {config.method}, but {recipe.source} was trained with a sparse attention of its "
            "own. Remove the sparse setting or node to get that, or use the method vsa."
        )
    if config.method == methods.RAINFUSION:
        _check_rainfusion(vendor)

    if idle := config.idle_settings():
        notes.append(f"The sparse method {config.method} does not use {' or '.join(idle)}.")
    if recipe.sparse:
        notes.append(
            f"ComfyUI's form of vsa replaces the sparse attention that {recipe.source} was trained with. Remove the "
            "sparse setting or node to get that."
        )
    elif config.method == methods.VSA:
        notes.append(f"{recipe.source} was trained with dense attention, so vsa will cost more quality than sol.")
    return windowed(config, schedule, blocks, gated=recipe.sparse)


def _check_rainfusion(vendor: Vendor) -> None:
    if vendor is not Vendor.ASCEND:
        raise UnavailableError(f"The sparse method rainfusion does not run on {vendor.value} devices. Use sol.")
    if importlib.util.find_spec(rainfusion.PACKAGE) is None:
        raise UnavailableError(f"The sparse method rainfusion is not installed. Install {rainfusion.PACKAGE}.")


def windowed(config: SparseConfig, schedule: Schedule, blocks: int, gated: bool) -> Windowed:
    """Turn `start` and `end` into sigmas as ComfyUI does: they are shares of the whole schedule before its shift."""
    window = shifted(1 - config.start, schedule.video_shift), shifted(1 - config.end, schedule.video_shift)
    pattern: Windowed
    if config.method == methods.RAINFUSION:
        pattern = rainfusion.RainFusion(config, *window)
    else:
        pattern = SolFamily(config, *window, gated=gated)
    sparse_steps = sum(map(pattern.is_sparse_at, schedule.sigmas[:-1]))
    sparse_blocks = blocks - len(config.dense_blocks)
    return replace(pattern, sparse_share=sparse_steps * sparse_blocks / (schedule.steps * blocks))
