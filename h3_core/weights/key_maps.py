"""Each published layout's tensor names, and how they translate to our internal names.

To support a new layout, add an entry to NAMINGS. Any of them may lie under a prefix, as in an all-in-one checkpoint.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum

from ..architecture import CONDITIONING_LAYER, Part


class FusedOrder(Enum):
    """How a fused projection orders the rows of its parts: attention's q, k and v, or SwiGLU's gate and value."""

    STACKED = "stacked"  # all rows of the first part, then all of the second, ...
    INTERLEAVED = "interleaved"  # q, k and v of attention head 0, then of head 1, ...
    REVERSED = "reversed"  # stacked, last part first
    SEPARATE = "separate"  # one tensor each, named NAME.0, NAME.1, ...


@dataclass(frozen=True)
class Naming:
    """How one published layout names and orders the tensors of one network."""

    part: Part
    label: str  # the layout's name in the log
    telltale: str  # a tensor name that identifies this layout, once the entries before it are ruled out
    renames: tuple[tuple[str, str], ...] = ()  # regular expressions and their replacements, applied in order
    unused: str | None = None  # a regular expression for the internal names of tensors that H3 never reads
    qkv: FusedOrder | None = FusedOrder.STACKED  # None if files with these names come in more than one order
    swiglu_order: FusedOrder = FusedOrder.STACKED  # the order of SwiGLU's gate and value
    prefix: str = ""  # what one file puts before all of this network's names
    other_prefixes: tuple[str, ...] = ()  # those of the other networks in that file

    def translate(self, name: str) -> str | None:
        """Return a tensor's internal name, or None if it is another network's or H3 never reads it."""
        if not name.startswith(self.prefix) or name.startswith(self.other_prefixes) or is_attention_hint(name):
            return None
        name = name.removeprefix(self.prefix)
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        if self.unused is not None and re.match(self.unused, name):
            return None
        return name


def is_attention_hint(name: str) -> bool:
    """Return whether a tensor is ComfyUI's note of a block's preferred attention kernel. It holds no weights."""
    return name.endswith(".comfy_attention.config")


def _separate_qkv(fused: str) -> tuple[tuple[str, str], ...]:
    """Return the renames from to_q, to_k and to_v to parts 0, 1 and 2 of the layer called `fused`."""
    return tuple((rf"\.to_{letter}\.", f".{fused}.{index}.") for index, letter in enumerate("qkv"))


# The parts of Qwen3-VL that come after the hidden state that H3 reads.
_LATER_LAYERS = "|".join(str(layer) for layer in range(CONDITIONING_LAYER, 100))
_AFTER_CONDITIONING = rf"lm_head\.|language_model\.(norm|layers\.({_LATER_LAYERS}))\."
_QWEN_RENAMES = ((r"^model\.(?=visual\.|language_model\.)", ""), (r"^model\.", "language_model."))

DIFFUSERS_DIT = Naming(
    Part.DIT,
    "diffusers",
    "token_refiner.refiner_blocks.0.attn.to_q.weight",
    (
        (r"(transformer|refiner)_blocks\.", "blocks."),
        *_separate_qkv("qkv_proj"),
        (r"\.to_out\.0\.", ".out_proj."),
        (r"\.norm_([qk])\.", r".\1_norm."),
        (r"\.ff\.net\.0\.proj\.", ".mlp.fc1."),
        (r"\.ff\.net\.2\.", ".mlp.fc2."),
        (r"^proj_in\.", "video_patch_proj."),
        (r"^audio_proj_in\.", "audio_patch_proj."),
        (r"^context_embedder\.", "condition_proj."),
        (r"\.linear_1\.", ".proj_in."),
        (r"\.linear_2\.", ".proj_out."),
        (r"^time_embedder\.table$", "adaln_t_table"),
        (r"\.folded_bias$", ".linear.bias"),
        (r"^norm_out\.linear\.", "final_layer.adaln_proj.linear."),
        (r"^norm_out\.", "final_layer."),
        (r"^proj_out\.", "final_layer.video_out."),
        (r"^audio_proj_out\.", "final_layer.audio_out."),
    ),
    qkv=FusedOrder.SEPARATE,
    swiglu_order=FusedOrder.REVERSED,
)
NAMINGS = (
    Naming(Part.DIT, "native", "video_patch_proj.weight", qkv=None),
    DIFFUSERS_DIT,
    Naming(
        Part.VIDEO_VAE, "native", "decoder.x_embedder.weight", unused=r"decoder\.mask_token", qkv=FusedOrder.INTERLEAVED
    ),
    Naming(
        Part.VIDEO_VAE,
        "diffusers",
        "decoder.register_tokens",
        (
            (r"\.down_blocks\.", ".down."),
            (r"\.resnets\.", ".block."),
            (r"\.downsamplers\.0\.", ".downsample."),
            (r"\.conv_shortcut\.", ".nin_shortcut."),
            (r"^decoder\.proj_in\.", "decoder.x_embedder."),
            *_separate_qkv("to_qkv"),
            (r"\.to_out\.0\.", ".to_out."),
            (r"\.ff\.net\.0\.proj\.", ".ff.w1."),
            (r"\.ff\.net\.2\.", ".ff.w2."),
        ),
        qkv=FusedOrder.SEPARATE,
        swiglu_order=FusedOrder.REVERSED,
    ),
    # Audio is encoded to the posterior's mean, so the layer that gives its log standard deviation is never needed.
    Naming(Part.AUDIO_VAE, "native", "pre_block.attn.zero_k_bias", unused=r"logs_proj\."),
    Naming(
        Part.TEXT_ENCODER,
        "transformers",
        "model.visual.deepstack_merger_list.0.norm.weight",
        _QWEN_RENAMES,
        _AFTER_CONDITIONING,
    ),
    Naming(
        Part.TEXT_ENCODER,
        "ComfyUI",
        "visual.deepstack_merger_list.0.norm.weight",
        _QWEN_RENAMES,
        _AFTER_CONDITIONING,
    ),
)


def networks_in(names: Collection[str]) -> dict[Part, Naming]:
    """Return the layout of each of H3's networks that a file with these tensor names holds."""
    found: dict[Part, Naming] = {}
    for naming in NAMINGS:
        telltales = [name for name in names if f".{name}".endswith(f".{naming.telltale}")]
        if telltales and naming.part not in found:
            found[naming.part] = replace(naming, prefix=min(telltales, key=len).removesuffix(naming.telltale))
    prefixes = {naming.prefix for naming in found.values()}
    return {
        part: replace(naming, other_prefixes=tuple(other for other in prefixes if not naming.prefix.startswith(other)))
        for part, naming in found.items()
    }
