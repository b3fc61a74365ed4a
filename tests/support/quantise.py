"""Files quantised by comfy-kitchen as ComfyUI stores them, with the plain weights that comfy-kitchen says they mean."""

import json
import re

import comfy_kitchen as kitchen
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from safetensors.torch import load_file

MAIN_LINEARS = r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc\d)"


def layer(weight, kind):
    """The tensors of one layer by suffix, and its dequantised weight."""
    if kind in ("int8", "plain int8"):
        group = next(group for group in (256, 64, 16) if weight.shape[1] % group == 0)
        rotation = {"convrot": True, "convrot_groupsize": group} if kind == "int8" else {}
        codes, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, **rotation)
        tensors, options = {"weight_scale": params.scale}, {"format": "int8_tensorwise"} | rotation
        plain = TensorWiseINT8Layout.dequantize(codes, params)
    elif kind == "fp8":
        scale = weight.abs().max() / 448
        codes = kitchen.quantize_per_tensor_fp8(weight, scale)
        tensors, options = {"weight_scale": scale, "input_scale": torch.tensor(0.05)}, {"format": "float8_e4m3fn"}
        plain = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    else:
        smoothing = 0.5 + torch.rand(weight.shape[1], generator=torch.Generator().manual_seed(0))
        scale = (weight / smoothing).abs().max() / (448 * 6)
        codes, blocks = kitchen.quantize_nvfp4(weight / smoothing, scale)
        tensors = {"weight_scale": blocks, "weight_scale_2": scale, "pre_quant_scale": smoothing}
        options = {"format": "nvfp4", "full_precision_matrix_mult": True}
        plain = kitchen.dequantize_nvfp4(codes, scale, blocks, torch.float32) * smoothing
    marker = torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)
    return tensors | {"weight": codes, "comfy_quant": marker}, plain


def file(tensors, kinds):
    """`kinds` maps patterns of layers to their format. Returns the quantised tensors, and their plain twins."""
    quantised, plain = dict(tensors), dict(tensors)
    for pattern, kind in kinds.items():
        names = [name for name in tensors if re.fullmatch(rf"({pattern})\.weight", name)]
        assert names
        for name in names:
            stored, plain[name] = layer(tensors[name], kind)
            quantised |= {name.removesuffix("weight") + suffix: x for suffix, x in stored.items()}
    return quantised, plain


def transformer(path, kind):
    """Like the published files: "pruned", "int8", "pruned fp8" and so on."""
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    if "pruned" in kind:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("time_embedder")}
        tensors["adaln_t_table"] = torch.randn(1025, 8, generator=generator).cumsum(0) / 30
        tensors |= {
            name: (x[:, :8] if x.ndim == 2 else x).half() for name, x in tensors.items() if "adaln_proj" in name
        }
    pattern = MAIN_LINEARS + (r"|blocks\.\d+\.adaln_proj\.linear" if kind == "int8" else "")
    return tensors if kind == "pruned" else file(tensors, {pattern: kind.removeprefix("pruned ")})[0]
