"""How trainers spell a LoRA's keys, and what each spelling means. A new dialect is a new entry in these tables."""

import re
from enum import Enum
from typing import NamedTuple

from ..key_maps import DIFFUSERS_DIT, FusedOrder


class Role(Enum):
    DOWN = r"lora[._](?:A|down)(?:\.(?P<adapter>\w+))??(?:\.weight)?"
    UP = r"lora[._](?:B|up)(?:\.(?P<adapter>\w+))??(?:\.weight)?"
    ALPHA = r"(?:lora_)?alpha"
    DIFF = r"diff|w_norm"
    DIFF_BIAS = r"diff_b"
    GATE = r"(?<=to_gate_compress\.)set_weight"  # a layer that the base model lacks


# Leaving these out would apply something other than what was trained.
UNSUPPORTED = {
    r"\.(dora_scale|lora_magnitude_vector)": "a DoRA",
    r"\.lokr_": "a LoKr",
    r"\.hada_": "a LoHa",
    r"\.oft_": "an OFT adapter",
    r"(?<!to_gate_compress)\.(set_weight|set_bias|reshape_weight)$": "an adapter that replaces whole layers",
}
_WRAPPERS = r"(?:(?:base_model|model|module|_orig_mod|pipe|dit|unet|diffusion_model|transformer|transformer_ref)\.)*"
_FLATTENED = r"(?:lora_unet|lora_transformer|lycoris)_(\w+)"
# kohya turns every dot into an underscore. These are the names that had underscores of their own.
_COMPOUNDS = re.compile(
    r"(?:video|audio)_patch_proj|(?:audio_)?proj_(?:in|out)|(?:qkv|out|adaln|condition)_proj|(?:video|audio)_out"
    r"|token_refiner|(?:refiner|transformer)_blocks|final_(?:layer|norm)|(?:time|context)_embedder|linear_[12]"
    r"|[qk]_norm|norm_(?:[qk]|out)|to_(?:[qkv]|out)|[^_]+"
)


class Key(NamedTuple):
    layer: str  # by our name. q, k and v stored apart are NAME.0, NAME.1 and NAME.2.
    role: Role
    order: FusedOrder  # of a fused layer's rows
    spelled: str  # the layer as the file names it, without wrappers
    for_references: bool  # diffusers' prefix for the Ref2VA transformer


def parse_key(name: str) -> Key | None:
    for role in Role:
        if match := re.fullmatch(rf"(?P<wrappers>{_WRAPPERS})(?P<layer>.+?)\.(?:{role.value})", name):
            break
    else:
        return None
    spelled = match["layer"]
    if flattened := re.fullmatch(_FLATTENED, spelled):
        spelled = ".".join(_COMPOUNDS.findall(flattened[1]))
    layer = (DIFFUSERS_DIT.translate(f"{spelled}.") or "").removesuffix(".")
    order = FusedOrder.STACKED
    if spelled.endswith(".ff.net.0.proj"):
        order = FusedOrder.REVERSED
    elif spelled.endswith(".qkv_proj") and match.groupdict().get("adapter") == "default":
        order = (
            FusedOrder.INTERLEAVED
        )  # PEFT's infix on native names marks DiffSynth, which trains on the official shards
    return Key(layer, role, order, spelled, "transformer_ref." in match["wrappers"])
