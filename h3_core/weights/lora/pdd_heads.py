"""The PDD heads that some LoRAs carry, which turn a plain transformer into a few-step one."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import H3Error
from ..key_maps import DIFFUSERS_DIT
from ..safetensors_file import Header, Stored

TARGETS = tuple(f"final_layer.{stream}_out.{kind}" for stream in ("video", "audio") for kind in ("weight", "bias"))


@dataclass(frozen=True)
class CarriedHeads:
    """By target: the heads themselves; or `up` and `down` of what to add to the layer once it is padded with zeros."""

    count: int
    tensors: dict[str, tuple[Stored, Stored | None]]

    @property
    def offsets(self) -> bool:
        """Those added to a padded layer are ComfyUI's: head 0, and then each other's difference from it."""
        return self.tensors[TARGETS[0]][1] is not None


def take_heads(path: Path, header: Header, shapes: dict[str, tuple[int, ...]]) -> CarriedHeads | None:
    """Removes them from the header. `shapes` are those of one head."""
    found: dict[str, tuple[Stored, Stored | None]] = {}
    for name in list(header.tensors):
        ours = DIFFUSERS_DIT.translate(re.sub(r"^(diffusion_model|transformer|transformer_ref)\.", "", name)) or ""
        stem = ours.removesuffix(".reshape_weight")
        target = stem if stem.endswith(".bias") else f"{stem}.weight"
        if ours in TARGETS and len(header.tensors[name].shape) == len(shapes[ours]) + 1:
            found[ours] = header.tensors.pop(name), None
        elif stem != ours and target in TARGETS:
            halves = (name.replace("reshape_weight", f"lora_{half}.weight") for half in ("up", "down"))
            up, down = (header.tensors.pop(half, None) for half in halves)
            if up and down:
                found[target] = up, down
                del header.tensors[name]
    if not found:
        return None
    counts = {_count(*found[target], shapes[target]) if target in found else 0 for target in TARGETS}
    if len(counts) > 1 or min(counts) < 2 or len({down is None for _, down in found.values()}) > 1:
        raise H3Error(f"The PDD heads in {path} are incomplete or do not fit this transformer. Download it again.")
    return CarriedHeads(min(counts), found)


def _count(up: Stored, down: Stored | None, shape: tuple[int, ...]) -> int:
    """0 if they do not fit."""
    if not all(stored.dtype.is_floating_point for stored in (up, down or up)):
        return 0
    if down is None:
        return up.shape[0] * (up.shape[1:] == shape)
    fits = len(up.shape) == 2 and down.shape == (up.shape[1], (*shape, 1)[1]) and up.shape[0] % shape[0] == 0
    return up.shape[0] // shape[0] if fits else 0
