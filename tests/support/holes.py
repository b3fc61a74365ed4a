"""Full-size weight files that cost no disk: a real header, then a hole."""

import json
import math
import re

from . import shared

SIZES = {"F32": 4, "F16": 2, "BF16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1}


def marker(length):
    """What a published file's comfy_quant tensor says, which its length gives away."""
    options = [
        {"format": "int8_tensorwise"},
        {"format": "float8_e4m3fn"},
        *({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group} for group in (64, 256)),
        *({"format": kind, "full_precision_matrix_mult": True} for kind in ("float8_e4m3fn", "nvfp4")),
    ]
    [text] = [text for text in map(json.dumps, options) if len(text) == length]
    return text.encode()


def write_hollow(path, tensors, metadata=None):
    """`tensors` maps names to (dtype, shape)."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name in tensors:
            if name.endswith(".comfy_quant"):
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(marker(*header[name]["shape"]))
    return path


def published(name):
    return json.loads(shared(f"headers/{name}.json").read_text())


def write_published(name, path):
    header = published(name)
    return write_hollow(path, header["tensors"], header["metadata"])


def _layer_in(format_name, rows, columns):
    """The dtype and shape of each tensor of one layer, as comfy-kitchen's quantisers return them."""
    by_row = "F32", [rows]
    return {
        "int8_tensorwise": {"weight": ("I8", [rows, columns]), "weight_scale": by_row},
        "w6a8_int8": {
            "weight": ("I8", [rows, columns * 3 // 4]),
            "weight_s_rel": ("F8_E4M3", [rows, columns // 32]),
            "weight_s_channel": by_row,
        },
        "asym_w4a8_int8": {
            "weight": ("I8", [rows, columns // 2]),
            "weight_s_rel": ("F8_E4M3", [rows, columns // 16]),
            "weight_s_channel": by_row,
            "weight_codebook": ("F32", [16]),
        },
        "convrot_w4a4": {"weight": ("I8", [rows, columns // 2]), "weight_scale": by_row},
        "mxfp8": {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F8_E8M0", [rows, columns // 32])},
    }[format_name]


def write_transformer(folder, format_name, blocks=50):
    """The published pruned transformer, with its main layers in one of ComfyUI's formats or a GGML type."""
    from . import gguf_files
    from .quantise import MAIN_LINEARS

    tensors = {
        name: entry
        for name, entry in published("minimax_h3_fl2va_pruned_bf16")["tensors"].items()
        if not (block := re.match(r"blocks\.(\d+)\.", name)) or int(block[1]) < blocks
    }
    path = folder / f"minimax_h3_fl2va_pruned_{format_name}.safetensors"
    if format_name.isupper():
        return gguf_files.write_hollow(path.with_suffix(".gguf"), tensors, {rf"{MAIN_LINEARS}\.weight": format_name})
    layers = [name.removesuffix(".weight") for name in tensors if re.fullmatch(rf"{MAIN_LINEARS}\.weight", name)]
    for layer in layers:
        stored = _layer_in(format_name, *tensors[f"{layer}.weight"][1])
        tensors |= {f"{layer}.{suffix}": entry for suffix, entry in stored.items()}
    table = {"layers": {layer: {"format": format_name, "convrot": format_name != "mxfp8"} for layer in layers}}
    return write_hollow(path, tensors, {"_quantization_metadata": json.dumps(table)})


def fill_index(folder, tensors):
    """Write the shards that a published index names."""
    homes = json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]
    for shard in set(homes.values()):
        write_hollow(folder / shard, {name: tensors[name] for name in homes if homes[name] == shard})
