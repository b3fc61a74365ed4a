"""Recovering the unpruned time embedding for a pruned transformer, from another file that the user has.

A pruned transformer feeds AdaLN a few values from a table, where an unpruned one feeds it a wide embedding of the
timestep. The embedding is very nearly an affine function of those values, and a least-squares fit finds it. A LoRA that
was trained on the wide input can then be given that input.
"""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import DiTConfig, Part
from ..errors import H3Error
from ..model.adaln import AdaLNTable
from ..weights.component import Component, open_component
from ..weights.loader import OnDisk, Weights
from ..weights.safetensors_file import Mapper, file_stamp, read_header

log = logging.getLogger("h3_pool")

# The embedding at evenly spaced timesteps from 0 to 1, which the Turbo LoRA's own custom node comes with.
GRID_FILE, GRID_TENSOR = "h3_silu_temb_grid.safetensors", "silu_t_emb_grid"
TIMESTEPS = 1025  # at which an unpruned transformer's embedding is computed
MAX_FIT_ERROR = 0.05  # as a share of the embedding's variation. A file that fits worse is some other model's.

TIME_BASIS_REMEDY = (
    f"To apply it whole, put {GRID_FILE} (from ComfyUI-MiniMax-H3-Turbo) or an unpruned transformer beside the pruned "
    "one, or use the LoRA's version for pruned transformers."
)


class _Fit(NamedTuple):
    error: float
    source: Path
    basis: Tensor


def find_time_basis(pruned: Component, lora: Path, width: int) -> Tensor | None:
    """Return the matrix from the table's values to the embedding, which is `width` wide, with the bias as a last row.

    Of the files that have such an embedding, the one that fits this table best is used. None if there is none.
    """
    fits = [_fit(pruned, path, file_stamp(path), width) for path in dict.fromkeys(_candidates(pruned.path, lora))]
    usable = [fit for fit in fits if fit is not None and fit.error <= MAX_FIT_ERROR]
    if not usable:
        return None
    best = min(usable, key=lambda fit: fit.error)
    log.info("The AdaLN layers of %s are converted with the time embedding in %s.", lora.name, best.source)
    return best.basis


def _candidates(transformer: Path, lora: Path) -> Iterator[Path]:
    """Yield the transformer's neighbours, and the grid's file wherever a ComfyUI installation usually has it."""
    yield from sorted(transformer.parent.glob("*.safetensors"))
    yield from lora.parent.glob(GRID_FILE)
    for models in (folder for folder in (*transformer.parents, *lora.parents) if folder.name == "models"):
        yield from sorted(models.glob(f"*/{GRID_FILE}"))
        yield from sorted(models.parent.glob(f"custom_nodes/*/{GRID_FILE}"))


@functools.lru_cache(256)
def _fit(pruned: Component, source: Path, stamp: tuple[int, int] | None, width: int) -> _Fit | None:
    """Fit the embedding in `source`, if it has one of this width. `stamp` only keeps the cache up to date."""
    embedding = _embedding_in(source)
    if embedding is None or embedding.shape[1] != width or not embedding.isfinite().all():
        return None
    table = F.pad(_time_curve(pruned, len(embedding)), (0, 1), value=1)
    basis = torch.linalg.lstsq(table, embedding, driver="gelsd").solution
    error = (table @ basis - embedding).norm() / (embedding - embedding.mean(0)).norm()
    return _Fit(float(error), source, basis.float().contiguous())


def _embedding_in(path: Path) -> Tensor | None:
    """Return the embedding at evenly spaced timesteps, if the file is the grid or an unpruned transformer."""
    try:
        grid = read_header(path).tensors.get(GRID_TENSOR)
        if grid is not None:
            return Mapper().view(grid).double() if len(grid.shape) == 2 else None
        component = open_component(Part.DIT, path)
        assert isinstance(component.config, DiTConfig)
        return None if component.config.time_table else _time_curve(component, TIMESTEPS)
    except H3Error:
        return None  # most files in the folder are other models


def _time_curve(transformer: Component, timesteps: int) -> Tensor:
    """Return what a transformer feeds AdaLN at this many evenly spaced timesteps, in float64."""
    assert isinstance(transformer.config, DiTConfig)
    weights = Weights(OnDisk(transformer), torch.device("cpu"), torch.float32)
    return AdaLNTable(transformer.config, weights).time_curve()(torch.linspace(0, 1, timesteps)).double()
