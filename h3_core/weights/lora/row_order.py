"""Decides the order of the rows in a LoRA's fused layers. Shapes do not reveal it, and a wrong one ruins the LoRA."""

from collections.abc import Collection
from typing import Any

from ...errors import H3Error
from ..json_config import Settings
from ..key_maps import FusedOrder
from ..qkv_order import order_meant_by
from .key_formats import Key
from .metadata import LoraMetadata

STACKED, INTERLEAVED = FusedOrder.STACKED, FusedOrder.INTERLEAVED

_QKV_KEYS = ("qkv_layout", "h3_qkv_layout")
_FLASHGEN = "minimax-h3-native"  # its key_format. Its own files have PEFT's keys and interleaved rows.


class RowOrders:
    """The row orders of one LoRA file. `override` is the user's qkv_layout, and `trained` is what its values show."""

    def __init__(
        self, metadata: LoraMetadata, keys: Collection[Key], override: str, trained: FusedOrder | None
    ) -> None:
        self._metadata = metadata
        self._stated = next((metadata.values[key] for key in _QKV_KEYS if key in metadata.values), None)
        self.notices: list[str] = []  # each is to follow the file's name
        fused = [key for key in keys if key.layer.endswith("qkv_proj")]
        was_converted = metadata.qkv_is_block_diagonal or self._is_converted_flashgen(fused)
        is_stale = was_converted or trained not in (None, order_meant_by(self._stated or ""))
        # It states an order that is believed, so it describes the file as it is now.
        self.follows_metadata = bool(fused) and self._stated is not None and not is_stale
        self._qkv = STACKED
        if fused:
            self._qkv = self._decide(fused, trained) if override == "auto" else FusedOrder(override)
        elif override != "auto":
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

    def _decide(self, fused: Collection[Key], trained: FusedOrder | None) -> FusedOrder:
        """Agree with ComfyUI, which reads every LoRA as stacked, unless the file says that it is interleaved."""
        if self._metadata.qkv_is_block_diagonal:
            return STACKED
        stated = self._stated
        if stated is not None and order_meant_by(stated) is None:
            raise H3Error(
                f"{self._metadata.path} declares an unknown qkv_layout, {stated!r:.40}. Set the LoRA's qkv_layout to "
                "stacked or interleaved."
            )
        is_peft_dump = any(key.is_peft_dump for key in fused)
        claims_interleaved = is_peft_dump if stated is None else order_meant_by(stated) is INTERLEAVED
        if not claims_interleaved:
            if trained is INTERLEAVED:
                return self._guess(STACKED, "ComfyUI reads it so, though its values look interleaved")
            return STACKED
        if trained is STACKED:  # DiffSynth trains on the official files or on ComfyUI's, under the same keys
            return self._guess(STACKED, "its values look so, though its keys or its metadata say otherwise")
        if stated is None:
            return trained or self._guess(INTERLEAVED, "its keys are DiffSynth's")
        if trained is None and self._is_converted_flashgen(fused):
            return self._guess(STACKED, "it has ComfyUI's keys, though FlashGen's metadata")
        if _has_comfyuis_keys(fused):
            return self._guess(INTERLEAVED, f"its metadata says {stated}, though ComfyUI would read it as stacked")
        return INTERLEAVED

    def _is_converted_flashgen(self, fused: Collection[Key]) -> bool:
        return self._metadata.values.get("key_format") == _FLASHGEN and _has_comfyuis_keys(fused)

    def _guess(self, order: FusedOrder, reason: str) -> FusedOrder:
        other = STACKED if order is INTERLEAVED else INTERLEAVED
        self.notices.append(
            f"is read with {order.value} q, k and v, because {reason}. If it spoils the clip, set its qkv_layout to "
            f"{other.value}. Setting it to {order.value} ends this warning."
        )
        return order


def _has_comfyuis_keys(keys: Collection[Key]) -> bool:
    return all(key.comfyui_loads and not key.is_peft_dump for key in keys)


def _truth(value: Any) -> bool:
    """Accept a JSON boolean, or one that is written as text."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "false", "0"):
        raise ValueError
    return text in ("true", "1")
