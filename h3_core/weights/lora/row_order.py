"""Decides the order of the rows in a LoRA's fused layers. Shapes do not reveal it, and a wrong one ruins the LoRA."""

from collections.abc import Collection
from typing import Any

from ...errors import H3Error
from ..json_config import Settings
from ..key_maps import FusedOrder
from .key_formats import Key
from .metadata import LoraMetadata

STACKED, INTERLEAVED = FusedOrder.STACKED, FusedOrder.INTERLEAVED

_QKV_KEYS = ("qkv_layout", "h3_qkv_layout")
_QKV_ORDERS = {"stacked": STACKED, "contiguous": STACKED, "interleaved": INTERLEAVED, "grouped": INTERLEAVED}
_FLASHGEN = "minimax-h3-native"  # its key_format. Its own files have PEFT's keys and interleaved rows.


class RowOrders:
    """The row orders of one LoRA file. `override` is the user's qkv_layout."""

    def __init__(self, metadata: LoraMetadata, keys: Collection[Key], override: str) -> None:
        self._metadata = metadata
        self.notices: list[str] = []  # each is to follow the file's name
        self.follows_metadata = False  # it states an order that is believed, so it describes the file as it is now
        fused = [key for key in keys if key.layer.endswith("qkv_proj")]
        self._qkv = self._decide(fused, override) if fused else STACKED
        if override != "auto" and not fused:
            self.notices.append("has no fused q, k and v, so qkv_layout has no effect. Set it to auto.")

    def of(self, key: Key) -> FusedOrder:
        """Return the order of the rows of the layer of `key`."""
        if key.layer.endswith("qkv_proj"):
            return self._qkv
        if key.order is FusedOrder.REVERSED:
            # SimpleTuner may train ComfyUI's weights under diffusers' names, and then records that the gate is first.
            recorded = Settings([*self._metadata.peft.sources, *self._metadata.settings.sources])
            return STACKED if recorded.get(_truth, False, "swiglu_gate_first") else key.order
        return key.order

    def _decide(self, fused: Collection[Key], override: str) -> FusedOrder:
        values = self._metadata.values
        stated = next((values[key] for key in _QKV_KEYS if key in values), None)
        is_peft_dump = any(key.is_peft_dump for key in fused)
        comfyui_loads = all(key.comfyui_loads for key in fused)
        is_flashgen = values.get("key_format") == _FLASHGEN
        was_converted = self._metadata.qkv_is_block_diagonal or (is_flashgen and comfyui_loads and not is_peft_dump)
        self.follows_metadata = stated is not None and not was_converted

        if override != "auto":
            return FusedOrder(override)
        if self._metadata.qkv_is_block_diagonal:
            return STACKED
        if stated is None:
            return self._guess(INTERLEAVED, "its keys are DiffSynth's") if is_peft_dump else STACKED
        if stated not in _QKV_ORDERS:
            raise H3Error(
                f"{self._metadata.path} declares an unknown qkv_layout, {stated!r:.40}. Set the LoRA's qkv_layout to "
                "stacked or interleaved."
            )
        order = _QKV_ORDERS[stated]
        if order is STACKED or (is_flashgen and not was_converted):
            return order
        if was_converted:
            return self._guess(STACKED, "it has ComfyUI's keys, though FlashGen's metadata")
        if comfyui_loads and not is_peft_dump:
            return self._guess(order, f"its metadata says {stated}, though ComfyUI would read it as stacked")
        return order

    def _guess(self, order: FusedOrder, reason: str) -> FusedOrder:
        other = STACKED if order is INTERLEAVED else INTERLEAVED
        self.notices.append(
            f"is read with {order.value} q, k and v, because {reason}. If it spoils the clip, set its qkv_layout to "
            f"{other.value}. Setting it to {order.value} ends this warning."
        )
        return order


def _truth(value: Any) -> bool:
    """Accept a JSON boolean, or one that is written as text."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "false", "0"):
        raise ValueError
    return text in ("true", "1")
