"""Qwen3-VL in GGUF: llama.cpp's tensor names and settings, and the separate "mmproj" file with the vision tower.

All of it is translated to what ComfyUI's single file has, so that the rest of the loading is the same.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error
from .gguf_file import read_gguf
from .safetensors_file import Header, Stored

VISION_FILE_MARK = "mmproj"  # in the name of every vision file that llama.cpp writes
TEXT_ONLY_ARCHITECTURES = ("qwen3", "qwen3moe", "gemma3")  # other models, which have norms of q like Qwen3-VL's
PATCH_EMBEDDING = "visual.patch_embed.proj.weight"

_RENAMES = (
    (r"^token_embd\.", "model.embed_tokens."),
    (r"^output_norm\.", "model.norm."),
    (r"^output\.", "lm_head."),
    (r"^blk\.(\d+)\.attn_norm\.", r"model.layers.\1.input_layernorm."),
    (r"^blk\.(\d+)\.ffn_norm\.", r"model.layers.\1.post_attention_layernorm."),
    (r"^blk\.(\d+)\.attn_([qk])_norm\.", r"model.layers.\1.self_attn.\2_norm."),
    (r"^blk\.(\d+)\.attn_([qkv])\.", r"model.layers.\1.self_attn.\2_proj."),
    (r"^blk\.(\d+)\.attn_output\.", r"model.layers.\1.self_attn.o_proj."),
    (r"^blk\.(\d+)\.ffn_(gate|up|down)\.", r"model.layers.\1.mlp.\2_proj."),
    (r"^v\.patch_embd\.", "visual.patch_embed.proj."),
    (r"^v\.position_embd\.", "visual.pos_embed."),
    (r"^v\.blk\.(\d+)\.ln([12])\.", r"visual.blocks.\1.norm\2."),
    (r"^v\.blk\.(\d+)\.attn_qkv\.", r"visual.blocks.\1.attn.qkv."),
    (r"^v\.blk\.(\d+)\.attn_out\.", r"visual.blocks.\1.attn.proj."),
    (r"^v\.blk\.(\d+)\.ffn_up\.", r"visual.blocks.\1.mlp.linear_fc1."),
    (r"^v\.blk\.(\d+)\.ffn_down\.", r"visual.blocks.\1.mlp.linear_fc2."),
    (r"^v\.post_ln\.", "visual.merger.norm."),
    (r"^mm\.0\.", "visual.merger.linear_fc1."),
    (r"^mm\.2\.", "visual.merger.linear_fc2."),
    (r"^(v\.deepstack\.\d+)\.fc", r"\1.linear_fc"),
)
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d+)\.(.*)")


@dataclass(frozen=True)
class _StackedFrames(Stored):
    """The patch embedding, of which llama.cpp stores each of the two frames' halves as a tensor."""

    halves: tuple[Stored, Stored]

    @property
    def nbytes(self) -> int:
        return self.halves[0].nbytes  # what lies at its offset

    def values(self, bytes_of: Callable[[Stored], Tensor]) -> Tensor:
        return torch.stack([half.values(bytes_of) for half in self.halves], dim=2)


def as_text_encoder(path: Path, header: Header) -> Header:
    """Return a GGUF file's header as that of a whole text encoder. Any other network's is returned as it is."""
    tensors = _renamed(header.tensors)
    width = language_model_width(tensors)
    has_vision = any(name.endswith(PATCH_EMBEDDING) for name in tensors)
    if has_vision and not width:
        raise H3Error(
            f"{path} holds only a vision tower. Choose the language model's GGUF file, and keep both together."
        )
    if not width or not any(name.endswith("layers.0.self_attn.q_norm.weight") for name in tensors):
        return header
    metadata, notices = header.metadata, header.notices
    if not has_vision:
        if metadata.get("general.architecture") in TEXT_ONLY_ARCHITECTURES:
            return header
        vision_file, notices = _find_vision_file(path, (width,))
        vision = read_gguf(vision_file)
        tensors |= _renamed(vision.tensors)
        metadata = vision.metadata | metadata
    return Header(_with_whole_patch_embedding(tensors), metadata, _settings(metadata), notices)


def language_model_width(tensors: dict[str, Stored]) -> int | None:
    """Return the width of the language model among tensors with transformers' names, or None if there is none."""
    norms = (stored for name, stored in tensors.items() if name.endswith("layers.0.input_layernorm.weight"))
    return next((math.prod(norm.shape) for norm in norms), None)


def _renamed(tensors: dict[str, Stored]) -> dict[str, Stored]:
    # llama.cpp numbers each deepstack merger after the block that feeds it, and transformers counts them from 0.
    blocks = sorted({int(match[1]) for name in tensors if (match := _DEEPSTACK.fullmatch(name))})
    renamed = {}
    for name, stored in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if match := _DEEPSTACK.fullmatch(name):
            name = f"visual.deepstack_merger_list.{blocks.index(int(match[1]))}.{match[2]}"
        renamed[name] = stored
    return renamed


def _with_whole_patch_embedding(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Restore the one tensor with five axes, [width, colours, frames, height, width]. GGML has only four."""
    for name, stored in list(tensors.items()):
        if not name.endswith(PATCH_EMBEDDING) or len(stored.shape) != 4:
            continue
        rows, *others = stored.shape
        second = tensors.get(f"{name}.1")
        if second is not None and second.shape == stored.shape:
            shape = (rows, others[0], 2, *others[1:])
            halves = stored, tensors.pop(f"{name}.1")
            tensors[name] = _StackedFrames(stored.path, stored.offset, stored.dtype, shape, halves)
        elif rows % 3 == 0:  # stable-diffusion.cpp folds the first two axes
            tensors[name] = replace(stored, shape=(rows // 3, 3, *others))
    return tensors


def vision_files_beside(path: Path) -> list[Path]:
    """List the vision files in a file's folder, whichever models they belong to."""
    return [file for file in sorted(path.parent.glob("*.gguf")) if VISION_FILE_MARK in file.name.lower()]


def _find_vision_file(path: Path, hidden: tuple[int, ...]) -> tuple[Path, tuple[str, ...]]:
    """Return the vision file beside a language model that fits its width, and a warning if the choice is a guess.

    Of several, it takes the one whose name has the most words in common with the model's, and then the most precise.
    """
    fitting, unreadable = [], {}
    for file in vision_files_beside(path):
        try:
            if _output_shape(file) == hidden:
                fitting.append(file)
        except H3Error as error:  # it may be another model's, or a download that is under way
            unreadable[file] = str(error)
    if not fitting:
        advice = (
            f"{path} is a language model without Qwen3-VL's vision tower. H3 needs Qwen3-VL-32B: put the "
            f"{VISION_FILE_MARK} GGUF file that was published with it in the same folder."
        )
        raise H3Error(" ".join([advice, *unreadable.values()]))
    own_words = _model_words(path)
    best = max(fitting, key=lambda file: (len(_model_words(file) & own_words), file.stat().st_size))
    notices = [
        f"{path.name} is given the vision tower in {best.name}, because {problem}"
        for file, problem in unreadable.items()
        if _model_words(file) <= own_words
    ]
    if _model_words(best) <= own_words:
        return best, tuple(notices)
    return best, (
        *notices,
        f"{path.name} is given the vision tower in {best.name}, whose name is of another model. If pictures are "
        f"followed badly, put the {VISION_FILE_MARK} file that was published with it in the same folder.",
    )


def _output_shape(vision_file: Path) -> tuple[int, ...] | None:
    """Return the width that a Qwen3-VL vision tower gives to its language model, or None for any other file."""
    tensors = _renamed(read_gguf(vision_file).tensors)
    bias = tensors.get("visual.deepstack_merger_list.0.linear_fc2.bias")
    return None if bias is None else bias.shape


def _model_words(file: Path) -> set[str]:
    """Return the words of a file's name that tell its model, without those for its precision."""
    name = re.sub(r"(?<![a-z0-9])(i?q\d(_[a-z0-9]{1,3})*|b?fp?\d\d|model)(?![a-z0-9])", "", file.stem.lower())
    return set(re.findall(r"[a-z]+|\d+", name)) - {VISION_FILE_MARK}


def _settings(metadata: dict[str, str]) -> dict[str, Any]:
    """Return llama.cpp's settings under the keys of transformers' config.json."""

    def value(key: str) -> Any:
        try:
            return json.loads(metadata.get(key, "null"))
        except ValueError:  # it is text, which `Settings` will report as unusable
            return metadata[key]

    sections, is_deepstack = value("qwen3vl.rope.dimension_sections"), value("clip.vision.is_deepstack_layers")
    text = {
        "rope_theta": value("qwen3vl.rope.freq_base"),
        "mrope_section": sections[:3] if isinstance(sections, list) else None,  # a fourth is unused
        "rms_norm_eps": value("qwen3vl.attention.layer_norm_rms_epsilon"),
    }
    vision = {
        "num_heads": value("clip.vision.attention.head_count"),
        "spatial_merge_size": value("clip.vision.spatial_merge_size"),
    }
    if isinstance(is_deepstack, list):
        vision["deepstack_visual_indexes"] = [block for block, is_one in enumerate(is_deepstack) if is_one]
    return {"text_config": text, "vision_config": vision}
