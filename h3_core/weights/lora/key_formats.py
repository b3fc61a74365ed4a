"""How trainers spell a LoRA's keys, and what each spelling means. A new dialect is a new entry in these tables."""

import re
from typing import NamedTuple

from ..key_maps import DIFFUSERS_DIT, FusedOrder
from .kinds import adapter_kinds
from .roles import Role

_ADAPTER = r"(?:\.(?P<adapter>\w+))??(?:\.weight)?"  # PEFT puts the adapter's name, usually "default", before .weight
# For each role, a regular expression for the end of a tensor's name. The other kinds' tensors have one spelling each.
_ENDINGS: dict[str, str] = {role: rf"\.{role}{_ADAPTER}" for kind in adapter_kinds() for role in kind.roles} | {
    Role.DOWN: rf"[._]lora(?:_linear_layer)?[._](?:A|down){_ADAPTER}",
    Role.UP: rf"[._]lora(?:_linear_layer)?[._](?:B|up){_ADAPTER}",
    Role.ALPHA: r"\.(?:lora_)?alpha",
    Role.DIFF: r"\.(?:diff|w_norm)",
    Role.DIFF_BIAS: r"\.(?:diff_b|b_norm)",
    Role.VSA_GATE: r"(?<=to_gate_compress)\.set_weight",
    Role.DORA_SCALE: r"\.dora_scale",
    Role.DORA_MAGNITUDE: rf"\.lora_magnitude_vector{_ADAPTER}",
}
# These kinds of adapter are refused. Skipping their extra tensors would apply something other than what was trained.
UNSUPPORTED = {
    r"\.(oft_|boft_)": "an OFT or BOFT adapter",
    r"\.[ab][12]\.weight$": "a GLoRA",
    r"\.(ia3_l|on_input)\b": "an IA3 adapter",
    r"\.vera_": "a VeRA",
    r"\.(lora_mid|lokr_t2|hada_t[12])\b": "a Tucker decomposition for convolutions",
    r"(?<!to_gate_compress)\.(set_weight|set_bias|reshape_weight)$": "an adapter that replaces whole layers",
}
# Prefixes that come from the modules that a trainer wraps the model in.
_WRAPPERS = r"(?:(?:base_model|model|module|_orig_mod|pipe|dit|unet|diffusion_model|transformer|transformer_ref)\.)*"
# kohya turns every dot of a layer's name into an underscore.
_FLATTENED = r"(?P<prefix>lora_unet_|lora_transformer_|lycoris_)(?P<layer>\w+)"
# To undo that, split at the underscores, except inside these names, which have underscores of their own.
_NAME_PARTS = re.compile(
    r"(?:video|audio)_patch_proj|(?:audio_)?proj_(?:in|out)|(?:qkv|out|adaln|condition)_proj|(?:video|audio)_out"
    r"|token_refiner|(?:refiner|transformer)_blocks|final_(?:layer|norm)|(?:time|context)_embedder|linear_[12]"
    r"|[qk]_norm|norm_(?:[qk]|out)|to_(?:[qkv]|out)|[^_]+"
)


class Key(NamedTuple):
    """What the name of one of a LoRA's tensors means."""

    layer: str  # the internal name. Separate q, k and v are NAME.0, NAME.1 and NAME.2.
    role: str
    order: FusedOrder  # of a feed-forward layer's gate and value, as its spelling suggests
    layer_in_file: str  # the layer as the file names it, without wrappers
    for_references: bool  # it has diffusers' prefix for the Ref2VA transformer
    is_peft_dump: bool  # it still has the name of PEFT's adapter, so no converter has rewritten it
    comfyui_loads: bool  # ComfyUI's LoRA loaders find the layer by this name


def parse_key(name: str) -> Key | None:
    """Interpret a tensor's name, or return None if it is no LoRA key in any known dialect."""
    for role, ending in _ENDINGS.items():
        if match := re.fullmatch(rf"(?P<wrappers>{_WRAPPERS})(?P<layer>.+?){ending}", name):
            return _key(role, match)
    return None


def _key(role: str, match: re.Match[str]) -> Key:
    layer_in_file = match["layer"]
    prefix = match["wrappers"]
    if flattened := re.fullmatch(_FLATTENED, layer_in_file):
        prefix += flattened["prefix"]
        layer_in_file = ".".join(_NAME_PARTS.findall(flattened["layer"]))
    # The renames expect a dot after the layer's name. They leave names that are already internal as they are.
    layer = (DIFFUSERS_DIT.translate(f"{layer_in_file}.") or "").removesuffix(".")
    is_peft_dump = match.groupdict().get("adapter") == "default"
    order = FusedOrder.STACKED
    if layer_in_file.endswith(".ff.net.0.proj"):
        order = FusedOrder.REVERSED  # diffusers puts SwiGLU's value before its gate
    return Key(
        layer=layer,
        role=role,
        order=order,
        layer_in_file=layer_in_file,
        for_references="transformer_ref." in prefix,
        is_peft_dump=is_peft_dump,
        comfyui_loads=layer == layer_in_file and prefix in ("", "diffusion_model.", "lora_unet_"),
    )
