"""Files quantised by comfy-kitchen as ComfyUI stores them, with the plain weights that comfy-kitchen says they mean."""

import itertools
import json
import math
import re
from typing import Any

import comfy_kitchen as kitchen
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor

State = dict[str, Tensor]

MAIN_LINEARS = r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc\d)"
GROUPED: dict[str, dict[str, Any]] = {
    "w6a8": {"bits": 6, "group_size": 32, "codebook": False},
    "w4a8": {},
    "w4a8 without codebook": {"codebook": False, "scale_dtype": torch.float32},
}


def _convrot_group(weight: Tensor) -> int:
    return next(group for group in (256, 64, 16) if weight.shape[1] % group == 0)


def _in_blocks(weight: Tensor) -> tuple[State, Tensor]:
    """As Qwen publishes FP8: no marker, and a scale for each block of 128 x 128."""
    codes, plain = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([math.ceil(side / 128) for side in weight.shape])
    for row, column in itertools.product(*map(range, scales.shape)):
        block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        scales[row, column] = weight[block].abs().max() / 448 * (1 + (row + 2 * column) % 3)
        codes[block] = (weight[block] / scales[row, column]).to(codes.dtype)
        plain[block] = codes[block].float() * scales[row, column]
    return {"weight": codes, "weight_scale_inv": scales}, plain


def layer(weight: Tensor, kind: str) -> tuple[State, Tensor]:
    """Return the tensors of one layer by suffix, and its dequantised weight."""
    options: dict[str, Any]
    if kind in ("int8", "plain int8"):
        rotation = {"convrot": True, "convrot_groupsize": _convrot_group(weight)} if kind == "int8" else {}
        codes, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, **rotation)
        tensors, options = {"weight_scale": params.scale}, {"format": "int8_tensorwise"} | rotation
        plain = TensorWiseINT8Layout.dequantize(codes, params)
    elif kind in GROUPED:
        group = _convrot_group(weight)
        settings = {"group_size": 16, "convrot_groupsize": group} | GROUPED[kind]
        codes, relative, channel, _, codebook = kitchen.quantize_w4a8_int8_weight(weight, **settings)
        sizes = {name: settings[name] for name in ("group_size", "convrot_groupsize")}
        tensors = {"weight_s_rel": relative, "weight_s_channel": channel}
        tensors |= {} if codebook is None else {"weight_codebook": codebook}
        options = {"format": "w6a8_int8" if kind == "w6a8" else "asym_w4a8_int8"} | sizes
        plain = kitchen.dequantize_w4a8_int8_weight(
            codes, relative, channel, codebook, **sizes, output_dtype=torch.float32
        )
    elif kind == "w4a4":
        group = _convrot_group(weight)
        codes, scale = kitchen.quantize_convrot_w4a4_weight(weight, convrot_groupsize=group)
        tensors, options = {"weight_scale": scale}, {"format": "convrot_w4a4", "convrot_groupsize": group}
        plain = kitchen.dequantize_convrot_w4a4_weight(codes, scale, group, output_dtype=torch.float32)
    elif kind == "mxfp8":
        codes, blocks = kitchen.quantize_mxfp8(weight)
        tensors, options = {"weight_scale": blocks}, {"format": "mxfp8"}
        plain = kitchen.dequantize_mxfp8(codes, blocks, torch.float32)
    elif kind == "block fp8":
        return _in_blocks(weight)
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


def file(tensors: State, kinds: dict[str, str]) -> tuple[State, State]:
    """`kinds` maps patterns of layers to their format. Returns the quantised tensors, and their plain twins."""
    quantised, plain = dict(tensors), dict(tensors)
    for pattern, kind in kinds.items():
        names = [name for name in tensors if re.fullmatch(rf"({pattern})\.weight", name)]
        assert names
        for name in names:
            stored, plain[name] = layer(tensors[name], kind)
            quantised |= {name.removesuffix("weight") + suffix: x for suffix, x in stored.items()}
    return quantised, plain
