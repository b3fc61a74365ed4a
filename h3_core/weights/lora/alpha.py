"""Works out the factor `alpha / rank` for each layer of a LoRA. Every trainer records alpha in a different place."""

import math
from pathlib import Path
from typing import Any

from ...errors import H3Error
from ..json_config import Settings, number
from ..safetensors_file import Header, Mapper, Stored, parse_json
from ..variants import REF2VA
from .key_formats import Key


class AlphaScaling:
    """The scale of each layer of one LoRA file.

    Alpha is the first of these that exists: `override`, the layer's alpha tensor, PEFT's settings, the file's
    metadata, and `default`. With none of them, the scale is 1.
    """

    def __init__(self, path: Path, header: Header, variant: str, override: float | None, default: float | None) -> None:
        self._path = path
        self._override = override
        self._default = default
        self._peft = _peft_settings(path, header, variant)
        self._metadata = Settings([(f"The metadata of {path}", header.metadata)])
        self._qkv_is_block_diagonal = header.metadata.get("qkv_fusion", "").startswith("block diagonal")
        self._mapper = Mapper()

    def scale(self, key: Key, rank: int, alpha_tensor: Stored | None) -> float:
        """Return the factor on `up · down` for the layer of `key`."""
        if self._override is None and alpha_tensor is not None:
            return self._read_alpha(key, alpha_tensor) / rank
        if self._qkv_is_block_diagonal and key.layer.endswith("qkv_proj"):
            rank = max(1, rank // 3)  # it fuses the LoRAs of q, k and v, and alpha refers to the rank of each
        alpha = self._declared_alpha(key) if self._override is None else self._override
        if alpha is None:
            return 1.0
        if self._peft.get(bool, False, "use_rslora"):
            return alpha / math.sqrt(rank)
        return alpha / rank

    def _read_alpha(self, key: Key, alpha_tensor: Stored) -> float:
        values = self._mapper.view(alpha_tensor).flatten()[:2].float().tolist()  # a second value shows it is no scalar
        if len(values) != 1 or not math.isfinite(values[0]):
            raise H3Error(
                f"{self._path} has an unusable alpha for {key.layer_in_file}. Set alpha, or download it again."
            )
        return values[0]

    def _declared_alpha(self, key: Key) -> float | None:
        for pattern, layer_alpha in self._peft.get(_alpha_patterns, dict[str, float](), "alpha_pattern").items():
            if _pattern_matches(pattern, key.layer_in_file):
                return layer_alpha
        peft_alpha = self._peft.get(number, None, "lora_alpha")
        if peft_alpha is not None:
            return peft_alpha
        return self._metadata.get(_number_in_text, self._default, "alpha", "lora_alpha", "ss_network_alpha")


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


def _peft_settings(path: Path, header: Header, variant: str) -> Settings:
    """Read PEFT's configuration. diffusers keeps it in the metadata, and PEFT itself in a file beside the weights."""
    if "lora_adapter_metadata" not in header.metadata:
        return Settings.read(path.with_name("adapter_config.json")) if path.stem == "adapter_model" else Settings()
    source = f"The lora_adapter_metadata of {path}"
    values = parse_json(header.metadata["lora_adapter_metadata"], source)
    # diffusers prefixes each key with the transformer that it is for. Those for this variant take precedence.
    prefixes = ("transformer_ref.", "transformer.") if variant == REF2VA else ("transformer.", "transformer_ref.")
    return Settings(
        (source, {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)})
        for prefix in (*prefixes, "")
    )
