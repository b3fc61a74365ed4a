"""Each published layout's tensor names, and how they translate to ours. A new layout is a new row."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from ..architecture import CONDITIONING_LAYER, Part


class FusedOrder(Enum):
    """How a fused projection stores its parts (q, k, v; or gate, value)."""

    STACKED = "stacked"  # all of each part in turn
    INTERLEAVED = "interleaved"  # the parts of head 0, then of head 1, ...
    REVERSED = "reversed"  # stacked, last part first
    SEPARATE = "separate"  # one tensor each, named NAME.0, NAME.1, ...


@dataclass(frozen=True)
class Naming:
    part: Part
    label: str
    sign: str  # a name that only this layout has
    renames: tuple[tuple[str, str], ...] = ()  # patterns, applied in order
    unused: str = "(?!)"  # translated names that H3 never reads
    qkv: FusedOrder | None = FusedOrder.STACKED  # None: the header cannot tell
    gated: FusedOrder = FusedOrder.STACKED

    def translate(self, name: str) -> str | None:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return None if re.match(self.unused, name) else name


def _separate_qkv(fused: str) -> tuple[tuple[str, str], ...]:
    return tuple((rf"\.to_{letter}\.", f".{fused}.{index}.") for index, letter in enumerate("qkv"))


_LATER_LAYERS = "|".join(str(layer) for layer in range(CONDITIONING_LAYER, 100))
_AFTER_CONDITIONING = rf"lm_head\.|language_model\.(norm|layers\.({_LATER_LAYERS}))\."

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
    gated=FusedOrder.REVERSED,
)
NAMINGS = (
    Naming(Part.DIT, "native", "video_patch_proj.weight", qkv=None),
    Naming(
        Part.DIT,
        "native",
        "model.diffusion_model.video_patch_proj.weight",
        ((r"^model\.diffusion_model\.", ""),),
        qkv=None,
    ),
    Naming(Part.DIT, "native", "diffusion_model.video_patch_proj.weight", ((r"^diffusion_model\.", ""),), qkv=None),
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
        gated=FusedOrder.REVERSED,
    ),
    # Sound is encoded to the posterior's mean, so its spread is never needed.
    Naming(Part.AUDIO_VAE, "native", "pre_block.attn.zero_k_bias", unused=r"logs_proj\."),
    Naming(
        Part.TEXT_ENCODER,
        "transformers",
        "model.visual.deepstack_merger_list.0.norm.weight",
        ((r"^model\.", ""),),
        _AFTER_CONDITIONING,
    ),
    Naming(
        Part.TEXT_ENCODER,
        "ComfyUI",
        "visual.deepstack_merger_list.0.norm.weight",
        ((r"^model\.", "language_model."),),
        _AFTER_CONDITIONING,
    ),
)


def recognise(names: Collection[str]) -> Naming | None:
    return next((naming for naming in NAMINGS if naming.sign in names), None)
