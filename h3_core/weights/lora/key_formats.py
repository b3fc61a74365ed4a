"""How trainers spell a LoRA's keys, and what each spelling means. A new dialect is a new entry in these tables."""

import re
from enum import Enum
from typing import NamedTuple

from ..key_maps import DIFFUSERS_DIT, FusedOrder


class Role(Enum):
    """What a tensor of a LoRA is for. Each value is a regular expression for the end of such a tensor's name."""

    DOWN = r"lora[._](?:A|down)(?:\.(?P<adapter>\w+))??(?:\.weight)?"
    UP = r"lora[._](?:B|up)(?:\.(?P<adapter>\w+))??(?:\.weight)?"
    ALPHA = r"(?:lora_)?alpha"
    DIFF = r"diff|w_norm"  # a full-size difference that is added to a weight
    DIFF_BIAS = r"diff_b"  # the same for a bias
    VSA_GATE = r"(?<=to_gate_compress\.)set_weight"  # sparse attention's gate, which the base model lacks


# These kinds of adapter are refused. Skipping their extra tensors would apply something other than what was trained.
UNSUPPORTED = {
    r"\.(dora_scale|lora_magnitude_vector)": "a DoRA",
    r"\.lokr_": "a LoKr",
    r"\.hada_": "a LoHa",
    r"\.oft_": "an OFT adapter",
    r"(?<!to_gate_compress)\.(set_weight|set_bias|reshape_weight)$": "an adapter that replaces whole layers",
}
# Prefixes that come from the modules that a trainer wraps the model in.
_WRAPPERS = r"(?:(?:base_model|model|module|_orig_mod|pipe|dit|unet|diffusion_model|transformer|transformer_ref)\.)*"
# kohya turns every dot of a layer's name into an underscore.
_FLATTENED = r"(?:lora_unet|lora_transformer|lycoris)_(\w+)"
# To undo that, split at the underscores, except inside these names, which have underscores of their own.
_NAME_PARTS = re.compile(
    r"(?:video|audio)_patch_proj|(?:audio_)?proj_(?:in|out)|(?:qkv|out|adaln|condition)_proj|(?:video|audio)_out"
    r"|token_refiner|(?:refiner|transformer)_blocks|final_(?:layer|norm)|(?:time|context)_embedder|linear_[12]"
    r"|[qk]_norm|norm_(?:[qk]|out)|to_(?:[qkv]|out)|[^_]+"
)


class Key(NamedTuple):
    """What the name of one of a LoRA's tensors means."""

    layer: str  # the internal name. Separate q, k and v are NAME.0, NAME.1 and NAME.2.
    role: Role
    order: FusedOrder  # the order of the rows, if the layer is fused
    layer_in_file: str  # the layer as the file names it, without wrappers
    for_references: bool  # it has diffusers' prefix for the Ref2VA transformer


def parse_key(name: str) -> Key | None:
    """Interpret a tensor's name, or return None if it is no LoRA key in any known dialect."""
    for role in Role:
        if match := re.fullmatch(rf"(?P<wrappers>{_WRAPPERS})(?P<layer>.+?)\.(?:{role.value})", name):
            break
    else:
        return None
    layer_in_file = match["layer"]
    if flattened := re.fullmatch(_FLATTENED, layer_in_file):
        layer_in_file = ".".join(_NAME_PARTS.findall(flattened[1]))
    # The renames expect a dot after the layer's name. They leave names that are already internal as they are.
    layer = (DIFFUSERS_DIT.translate(f"{layer_in_file}.") or "").removesuffix(".")
    order = FusedOrder.STACKED
    if layer_in_file.endswith(".ff.net.0.proj"):
        order = FusedOrder.REVERSED  # diffusers puts SwiGLU's value before its gate
    elif layer_in_file.endswith(".qkv_proj") and match.groupdict().get("adapter") == "default":
        # PEFT's ".default" on a native layer name marks DiffSynth, which trains on the official, interleaved shards.
        order = FusedOrder.INTERLEAVED
    return Key(layer, role, order, layer_in_file, for_references="transformer_ref." in match["wrappers"])
