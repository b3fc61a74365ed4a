"""The PDD output heads that some LoRAs carry, which turn a plain transformer into a few-step one."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import H3Error
from ..key_maps import DIFFUSERS_DIT
from ..safetensors_file import Header, Stored

# The weights and biases of the two output layers.
TARGETS = tuple(f"final_layer.{stream}_out.{kind}" for stream in ("video", "audio") for kind in ("weight", "bias"))


@dataclass(frozen=True)
class CarriedHeads:
    """The output heads in a LoRA file. They come in one of two forms.

    In the original form, each of TARGETS has one tensor, which stacks all the heads. In ComfyUI's form, each has an
    `up` and a `down`, whose product is added to the layer once that is padded with zeros to the size of all the heads.
    """

    count: int
    tensors: dict[str, tuple[Stored, Stored | None]]  # by target: (the stacked heads, None) or (up, down)

    @property
    def offsets(self) -> bool:
        """Whether they are in ComfyUI's form, which holds head 0 and then each other head's difference from it."""
        _, down = self.tensors[TARGETS[0]]
        return down is not None


def take_heads(path: Path, header: Header, shapes: dict[str, tuple[int, ...]]) -> CarriedHeads | None:
    """Remove a LoRA's output heads from `header` and return them, if it has any. `shapes` gives one head's shapes."""
    tensors: dict[str, tuple[Stored, Stored | None]] = {}
    for name in list(header.tensors):
        unwrapped = re.sub(r"^(diffusion_model|transformer|transformer_ref)\.", "", name)
        internal_name = DIFFUSERS_DIT.translate(unwrapped) or ""
        if internal_name in TARGETS and len(header.tensors[name].shape) == len(shapes[internal_name]) + 1:
            tensors[internal_name] = header.tensors.pop(name), None
        elif internal_name.endswith(".reshape_weight"):  # ComfyUI's marker for a layer that is padded
            stem = internal_name.removesuffix(".reshape_weight")
            target = stem if stem.endswith(".bias") else f"{stem}.weight"
            if target not in TARGETS:
                continue
            up = header.tensors.pop(name.replace("reshape_weight", "lora_up.weight"), None)
            down = header.tensors.pop(name.replace("reshape_weight", "lora_down.weight"), None)
            if up and down:
                tensors[target] = up, down
                del header.tensors[name]
    if not tensors:
        return None
    counts = {_count_heads(up, down, shapes[target]) for target, (up, down) in tensors.items()}
    mixes_forms = len({down is None for _, down in tensors.values()}) > 1
    if len(tensors) < len(TARGETS) or mixes_forms or len(counts) > 1 or min(counts) < 2:
        raise H3Error(
            f"The PDD heads in {path} are incomplete or do not fit this transformer. Use a LoRA made for this one."
        )
    return CarriedHeads(min(counts), tensors)


def _count_heads(up: Stored, down: Stored | None, head_shape: tuple[int, ...]) -> int:
    """Return how many heads of this shape the tensors hold, or 0 if they do not fit it."""
    if not up.dtype.is_floating_point:
        return 0
    if down is None:
        return up.shape[0] if up.shape[1:] == head_shape else 0
    if not down.dtype.is_floating_point or len(up.shape) != 2:
        return 0
    rows, rank = up.shape
    head_rows = head_shape[0]
    head_columns = head_shape[1] if len(head_shape) > 1 else 1  # a bias is stored as a single column
    fits = down.shape == (rank, head_columns) and rows % head_rows == 0
    return rows // head_rows if fits else 0
