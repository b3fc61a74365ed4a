"""Decides the order of the rows in a transformer's fused QKV matrices.

The official transformer and ComfyUI's differ in this order but have the same names and shapes. So the only evidence is
where a file came from. Converters copy their source's metadata and leave its config.json in place, so a clue counts
for less once the tensors show that a converter has been at work.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ..architecture import Part
from ..errors import H3Error
from .gguf_file import is_gguf
from .json_config import Settings
from .key_maps import FusedOrder, Naming, is_attention_hint
from .safetensors_file import Header

STACKED, INTERLEAVED = FusedOrder.STACKED, FusedOrder.INTERLEAVED
QKV_LAYOUTS = ("auto", STACKED.value, INTERLEAVED.value)

_ORDER_BY_WORD = {  # the words that a declared order starts with
    "stacked": STACKED,
    "contiguous": STACKED,
    "native": STACKED,  # SGLang's word
    "interleaved": INTERLEAVED,
    "grouped": INTERLEAVED,
}
_COMFYUI_FILE_NAME = re.compile(r"minimax_h3_(fl2va|ref2va|fastvideo)|(fastvideo_)?fasth3_", re.IGNORECASE)
# Comfy-Org's converter writes the first two, and ComfyUI's own save nodes the others.
_COMFYUI_METADATA = {"config", "comfyui_commit", "workflow", "prompt"}


class Decision(NamedTuple):
    order: FusedOrder
    reason: str  # for the log; empty if the tensors' names alone decide
    is_guess: bool = False

    def notices(self, path: Path) -> tuple[str, ...]:
        """Return the warning that a guess needs."""
        if not self.is_guess:
            return ()
        other = INTERLEAVED if self.order is STACKED else STACKED
        return (
            f"The order of q, k and v in {path.name} is not certain. It is read as {self.order.value} "
            f"({self.reason}). If the clip is noise, set qkv_layout to {other.value}. If the clip is right, set "
            f"qkv_layout to {self.order.value} to end this warning.",
        )


def decide_qkv_order(naming: Naming, path: Path, header: Header, settings: Settings, override: str) -> Decision:
    """Return the order that the strongest clue gives. `override` is one of QKV_LAYOUTS."""
    if naming.qkv is not None:
        if override != "auto" and naming.part is Part.DIT:
            raise H3Error(f"qkv_layout={override} does not apply to {path}, which stores q, k and v apart. Use auto.")
        return Decision(naming.qkv, "")
    if override != "auto":
        return Decision(FusedOrder(override), "from qkv_layout")
    return _from_metadata(path, header) or _from_surroundings(path, header, settings)


def order_meant_by(declared: str) -> FusedOrder | None:
    """Return the order that a file's own words stand for, or None if they are unknown."""
    return next((order for word, order in _ORDER_BY_WORD.items() if declared.lower().startswith(word)), None)


def _order_named(declared: str, path: Path) -> FusedOrder:
    if order := order_meant_by(declared):
        return order
    raise H3Error(f"{path} declares an unknown qkv_layout, {declared!r:.40}. Set qkv_layout to stacked or interleaved.")


def _from_metadata(path: Path, header: Header) -> Decision | None:
    metadata = header.metadata
    stated = metadata.get("qkv_layout", metadata.get("h3_qkv_layout"))
    declared = None if stated is None else _order_named(stated, path)
    if metadata.get("convrot_format") == "comfy_quant_v1":
        # WanGP's converter stacks the rows as it quantises, and keeps all that its source's metadata says.
        return Decision(STACKED, "as WanGP's int8 converter writes them", is_guess=declared is INTERLEAVED)
    if declared is not None:
        is_for_comfyui = _is_quantised_for_comfyui(header) or _was_written_by_comfyui(header) or is_gguf(path)
        if declared is INTERLEAVED and is_for_comfyui:
            return Decision(declared, "from its metadata, though ComfyUI would read it as stacked", is_guess=True)
        return Decision(declared, "from its metadata")
    if not {"repo_id", "partition"} <= metadata.keys():
        return None
    if _is_quantised_for_comfyui(header) or is_gguf(path):
        return Decision(STACKED, "as ComfyUI reads it, though its source was interleaved", is_guess=True)
    return Decision(INTERLEAVED, "its metadata marks a merge of the official shards", _was_written_by_comfyui(header))


def _from_surroundings(path: Path, header: Header, settings: Settings) -> Decision:
    if _was_written_by_comfyui(header):
        return Decision(STACKED, "it was written for ComfyUI")
    if is_gguf(path):
        return Decision(STACKED, "as ComfyUI-GGUF reads it")
    if all(_COMFYUI_FILE_NAME.match(stored.path.name) for stored in header.tensors.values()):
        return Decision(STACKED, "from its file name, which is ComfyUI's")
    if declared := settings.get(str, "", "checkpoint_qkv_layout"):
        return Decision(_order_named(declared, path), "from its config.json")
    is_converted = _is_quantised_for_comfyui(header) or "adaln_t_table" in header.tensors
    if path.is_dir():
        return Decision(INTERLEAVED, "as in the official folder", is_guess=is_converted)
    if settings.get(str, "", "_class_name") == "MiniMaxH3DiTModel" and not is_converted:
        return Decision(INTERLEAVED, "the official config.json lies beside it", is_guess=True)
    return Decision(STACKED, "assumed, as ComfyUI does", is_guess=True)


def _is_quantised_for_comfyui(header: Header) -> bool:
    markers = ("comfy_quant", "scaled_fp8")
    return "_quantization_metadata" in header.metadata or any(name.endswith(markers) for name in header.tensors)


def _was_written_by_comfyui(header: Header) -> bool:
    return bool(_COMFYUI_METADATA & header.metadata.keys()) or any(map(is_attention_hint, header.tensors))
