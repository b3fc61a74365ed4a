"""How a transformer stores its PDD heads: whole, or as differences from the first. The shapes are the same."""

import torch

from ..errors import H3Error
from ..sampling.distillation import PDDHeads
from ..weights.component import Component
from ..weights.key_maps import FusedOrder
from ..weights.loader import OnDisk, Weights

HEAD_LAYOUTS = ("auto", "absolute", "offset")
# All heads are tuned from one output layer. Two differ by much less than this share of their norm.
SMALL_DIFFERENCE = 0.25
_SAMPLED_HEADS = "final_layer.audio_out.bias"  # small, and never quantised


def decide_head_layout(dit: Component, override: str) -> tuple[str, str]:
    """Return how the PDD heads are stored, and for the log, what decided."""
    if override != "auto":
        return override, "from head_layout"
    declared = dit.metadata.get("pdd_head_storage")
    if declared is not None:
        for layout in ("offset", "absolute"):  # the first head of an offset file may be called absolute
            if layout in declared:
                return layout, "from its metadata"
        raise H3Error(
            f"{dit.path} declares an unknown pdd_head_storage, {declared!r:.60}. Set head_layout to absolute or offset."
        )
    if dit.path.is_dir() or dit.qkv is FusedOrder.SEPARATE:
        return "absolute", "as in FastVideo's exports"
    return "offset", "as in ComfyUI's files"


def head_layout_notices(dit: Component, heads: PDDHeads) -> list[str]:
    """Warn if the heads' values contradict the layout. A merge or a conversion may have left its clue stale."""
    weights = Weights(OnDisk(dit), torch.device("cpu"), torch.float32)
    stored = weights.tensor(_SAMPLED_HEADS, *dit.tensors[_SAMPLED_HEADS].shape)
    first, second = stored.view(heads.edges[-1], -1)[:2]
    used, other = ("offset", "absolute") if heads.offsets else ("absolute", "offset")
    difference_under_other = second - first if heads.offsets else second
    if not difference_under_other.norm() < SMALL_DIFFERENCE * first.norm():
        return []
    return [
        f"The PDD heads of {dit.path.name} are read as {used}, but their values look {other}. If the clip is wrong, "
        f"set head_layout to {other}."
    ]
