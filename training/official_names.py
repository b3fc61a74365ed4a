"""Renaming diffusers' tensors to those of MiniMax's own release."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Replacements, applied in order. A ^ stands for the start of the name.
DIT_NAMES = {
    "^transformer_blocks.": "^blocks.",
    "refiner_blocks.": "blocks.",
    "^proj_in.": "^video_patch_proj.",
    "^audio_proj_in.": "^audio_patch_proj.",
    "^context_embedder.": "^condition_proj.",
    "^proj_out.": "^final_layer.video_out.",
    "^audio_proj_out.": "^final_layer.audio_out.",
    "^norm_out.norm.": "^final_layer.norm.",
    "^norm_out.linear.": "^final_layer.adaln_proj.linear.",
    "linear_1": "proj_in",
    "linear_2": "proj_out",
    "to_q.": "qkv_proj.",
    "to_out.0": "out_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}
VAE_NAMES = {
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "conv_shortcut": "nin_shortcut",
    "decoder.proj_in": "decoder.x_embedder",
    "to_q.": "to_qkv.",
    "to_out.0": "to_out",
    "ff.net.0.proj": "ff.w1",
    "ff.net.2": "ff.w2",
}


def to_native(state: Mapping[str, Tensor], names: Mapping[str, str], heads: int) -> dict[str, Tensor]:
    """Fuse q, k and v (per head if `heads` is above 1) and put the gate first."""
    native = {}
    for name, tensor in state.items():
        if ".to_k." in name or ".to_v." in name:
            continue
        if ".to_q." in name:
            parts = [state[name.replace("to_q", f"to_{part}")].unflatten(0, (heads, -1)) for part in "qkv"]
            tensor = torch.stack(parts, dim=1).flatten(0, 2)
        if ".net.0.proj." in name:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        name = f"^{name}"
        for old, new in names.items():
            name = name.replace(old, new)
        native[name[1:]] = tensor
    return native
