"""Recognises relatives of H3 that H3 Pool does not run, so that the error can name them."""

import re
from collections.abc import Collection
from pathlib import Path

from ..architecture import Part
from ..errors import H3Error

_REMEDIES = {
    Part.DIT: "Load it with ComfyUI's own Load Diffusion Model node, or choose one of H3's video transformers.",
    Part.VIDEO_VAE: "Load it with ComfyUI's own Load VAE node, or choose MiniMax's video VAE.",
}


def refuse_other_model(part: Part, path: Path, names: Collection[str]) -> None:
    """Raise if tensors with these names make a known relative of `part`. They may be internal names or a file's."""
    if part not in _REMEDIES:
        return
    model = _other_transformer(names) if part is Part.DIT else _other_vae(names)
    # Its tensors are those of H3, so only the name of its file or its release tells.
    if re.search(r"(?<![a-z])p[-_]h3[-_]image", (path.parent if path.is_dir() else path).name.lower()):
        model = f"the {part.title} of P-H3-Image, a separate model for pictures"
    if model is not None:
        raise H3Error(f"{path} is {model}, which H3 Pool does not run. {_REMEDIES[part]}")


def _has(names: Collection[str], pattern: str) -> bool:
    return any(re.match(pattern, name) for name in names)


def _other_transformer(names: Collection[str]) -> str | None:
    has_video = "video_patch_proj.weight" in names
    has_audio = _has(names, r"audio_patch_proj|final_layer\.audio_out")
    return "MiniMax-H3-Image, a separate model for pictures" if has_video and not has_audio else None


def _other_vae(names: Collection[str]) -> str | None:
    if "decoder.blocks.0.scale1" in names:
        return "Sol-H3-VAE, a third party's video decoder"
    has_decoder = _has(names, r"(decoder\.)?transformer_blocks\.0\.scale1")
    if has_decoder and not _has(names, r"encoder\."):
        return "a decoder for H3's latents without an encoder"
    if "encoder.down.5.block.0.conv1.weight" in names and not _has(names, r"decoder\."):
        return "an encoder for H3's latents without a decoder"
    if has_decoder and _has_uneven_levels(names):
        return "a LightVAE, whose encoder is pruned"
    return None


def _has_uneven_levels(names: Collection[str]) -> bool:
    """Return whether some residual block of the encoder is missing at one level and present at another."""
    matches = (re.fullmatch(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv1\.weight", name) for name in names)
    blocks = {match.groups() for match in matches if match}
    levels, indices = ({block[axis] for block in blocks} for axis in (0, 1))
    return len(blocks) < len(levels) * len(indices)
