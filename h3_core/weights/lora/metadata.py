"""What a LoRA's metadata and file name say about it. A converter may have left any of it out of date."""

import re
from pathlib import Path

from ..json_config import Settings
from ..safetensors_file import parse_embedded_json
from ..variants import REF2VA, variant_from_name

# The names of lightx2v's own Turbo files, which are the only record of how they were trained.
_LIGHTX2V_NAME = re.compile(r"minimax.?h3.(?:fl2v|ref2v)a?.turbo.\d+.?step(?!.*comfy)", re.IGNORECASE)
# Where musubi-tuner and ai-toolkit name the transformer that they trained.
_VARIANT_KEYS = ("ss_h3_training_mode", "ss_base_model_version")


class LoraMetadata:
    """The metadata of one LoRA. `name` is that of the user's file, and `path` is this machine's copy of it."""

    def __init__(self, path: Path, name: str, values: dict[str, str], variant: str) -> None:
        self.path = path
        self.values = values
        self.settings = Settings([(f"The metadata of {path}", values)])
        self.peft = _peft_settings(path, values, variant)
        self.is_lightx2v_original = _LIGHTX2V_NAME.search(name) is not None
        # Converters fuse separate LoRAs of q, k and v along a diagonal, in that order.
        self.qkv_is_block_diagonal = values.get("qkv_fusion", "").startswith("block diagonal")
        recorded = " ".join(values.get(key, "") for key in _VARIANT_KEYS)
        self.variant = variant_from_name(recorded) or variant_from_name(name, abbreviated=True)


def _peft_settings(path: Path, metadata: dict[str, str], variant: str) -> Settings:
    """Read PEFT's configuration. diffusers keeps it in the metadata, and PEFT itself in a file beside the weights."""
    if "lora_adapter_metadata" not in metadata:
        return Settings.read(path.with_name("adapter_config.json")) if path.stem == "adapter_model" else Settings()
    source = f"The lora_adapter_metadata of {path}"
    values = parse_embedded_json(metadata["lora_adapter_metadata"], source)
    # diffusers prefixes each key with the transformer that it is for. Those for this variant take precedence.
    prefixes = ("transformer_ref.", "transformer.") if variant == REF2VA else ("transformer.", "transformer_ref.")
    return Settings(
        (source, {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)})
        for prefix in (*prefixes, "")
    )
