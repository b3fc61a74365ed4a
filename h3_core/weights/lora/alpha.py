"""Works out the factor `alpha / rank` for each layer of a LoRA. Every trainer records alpha in a different place."""

import math
from collections.abc import Collection
from typing import Any

from ...errors import H3Error
from ..json_config import number
from ..safetensors_file import Mapper, Stored
from .key_formats import Key
from .metadata import LoraMetadata
from .roles import Role

LIGHTX2V_ALPHA = 8.0  # what lightx2v's own script applies to a Turbo file that records none


class AlphaScaling:
    """The scale of each layer of one LoRA file.

    `override` decides, and else the layer's alpha tensor. Without either, the scale is 1 in a file that ComfyUI loads,
    as it is in ComfyUI: converters multiply alpha into the matrices, and copy the trainer's metadata unchanged. In any
    other file, alpha comes from the metadata.
    """

    def __init__(self, metadata: LoraMetadata, keys: Collection[Key], override: float | None, trusted: bool) -> None:
        """`trusted` says that the metadata is known to describe the file as it is now."""
        self._metadata = metadata
        self._override = override
        self._has_tensors = any(key.role == Role.ALPHA for key in keys)
        self._uses_metadata = trusted or not all(key.comfyui_loads for key in keys)
        self._mapper = Mapper()
        self.notices: set[str] = set()  # about the guesses made so far, each to follow the file's name

    def scale(self, key: Key, rank: int, alpha_tensor: Stored | None) -> float:
        """Return the factor on the product of the matrices of the layer of `key`."""
        if self._override is None and alpha_tensor is not None:
            return self._read_alpha(key, alpha_tensor) / rank
        if self._metadata.qkv_is_block_diagonal and key.layer.endswith("qkv_proj"):
            rank = max(1, rank // 3)  # it fuses the LoRAs of q, k and v, and alpha refers to the rank of each
        divisor = math.sqrt(rank) if self._metadata.peft.get(bool, False, "use_rslora") else rank
        if self._override is not None:
            return self._override / divisor
        alpha = self._recorded_alpha(key)
        if not self._uses_metadata:
            if alpha is not None and alpha != divisor:
                self.notices.add(
                    f"has alpha {alpha:g} in its metadata only. As in ComfyUI, that is taken to be in its matrices "
                    f"already. If its effect is too {'strong' if alpha < divisor else 'weak'}, set alpha to {alpha:g}."
                )
            return 1.0
        if alpha is None and self._metadata.is_lightx2v_original:
            alpha = LIGHTX2V_ALPHA
        if alpha is None and key.is_peft_dump:
            self.notices.add(
                "does not record its alpha, so that is taken to equal its rank. If it was trained with another, set "
                f"alpha: lightx2v's first Turbo LoRA needs {LIGHTX2V_ALPHA:g}."
            )
        return 1.0 if alpha is None else alpha / divisor

    def _read_alpha(self, key: Key, alpha_tensor: Stored) -> float:
        values = self._mapper.view(alpha_tensor).flatten()[:2].float().tolist()  # a second value shows it is no scalar
        if len(values) != 1 or not math.isfinite(values[0]):
            raise H3Error(f"{self._metadata.path} has an unusable alpha for {key.layer_in_file}. Set alpha.")
        return values[0]

    def _recorded_alpha(self, key: Key) -> float | None:
        peft = self._metadata.peft
        for pattern, layer_alpha in peft.get(_alpha_patterns, dict[str, float](), "alpha_pattern").items():
            if _pattern_matches(pattern, key.layer_in_file):
                return layer_alpha
        peft_alpha = peft.get(number, None, "lora_alpha", "alpha")
        if peft_alpha is not None or self._has_tensors:
            return peft_alpha
        # kohya's ss_network_alpha is never read. Its trainers write alpha tensors, which only a converter drops.
        return self._metadata.settings.get(_number_in_text, None, "alpha", "lora_alpha")


def _number_in_text(text: str) -> float | None:
    return None if text == "None" else number(float(text))


def _alpha_patterns(values: Any) -> dict[str, float]:
    if not isinstance(values, dict):
        raise ValueError
    return {pattern: number(alpha) for pattern, alpha in values.items()}


def _pattern_matches(pattern: str, layer: str) -> bool:
    """Return whether a key of PEFT's `alpha_pattern` selects this layer.

    These keys are regular expressions, but in practice each is a layer's name or the end of one. They are compared as
    text, because an expression from an untrusted file is not safe to run.
    """
    name = pattern.replace("\\", "").removeprefix(".*").removesuffix("$")
    return layer == name.removeprefix("^") or layer.endswith(f".{name.removeprefix('.')}")
