"""GGUF files written by the `gguf` package, with the plain weights that it says they mean."""

import functools
import re

import gguf
import numpy as np
import torch

# Where a block keeps its float16 factors, for the types that the package can read but not write.
FLOAT16_PLACES = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "IQ3_S": (0,),
}


def quantised(weight, type_name):
    """A weight's blocks [rows, bytes], and their values. Types without a quantiser get random blocks of its size."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    if type_name in FLOAT16_PLACES:
        blocks = _random_blocks(weight, ggml_type)
    else:
        blocks = gguf.quantize(weight.float().numpy(), ggml_type)
    return blocks, torch.from_numpy(gguf.dequantize(blocks, ggml_type))


def _random_blocks(weight, ggml_type):
    values, size = gguf.GGML_QUANT_SIZES[ggml_type]
    random = np.random.default_rng(int(weight.abs().sum() * 100))
    blocks = random.integers(0, 256, (weight.numel() // values, size), np.uint8)
    factors = random.uniform(0.5, 1, (len(blocks), 2)) * random.choice([-1, 1], (len(blocks), 1))

    def set_factors(size):
        for index, place in enumerate(FLOAT16_PLACES[ggml_type.name]):
            blocks[:, place : place + 2] = (size * factors[:, index, None]).astype(np.float16).view(np.uint8)

    set_factors(1)
    set_factors(float(weight.std()) / gguf.dequantize(blocks, ggml_type).std())
    return blocks.reshape(len(weight), -1)


def write(path, tensors, types, architecture="wan", describe=lambda writer: None):
    """`types` maps patterns of names to a type. Returns the plain tensors that the file means.

    A matrix whose rows are not whole blocks is reshaped, as ComfyUI-GGUF's converter does.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, plain = gguf.GGUFWriter(path, architecture), dict(tensors)
    describe(writer)
    for name, tensor in tensors.items():
        type_name = next((kind for pattern, kind in types.items() if re.fullmatch(pattern, name)), None)
        if type_name is None:
            writer.add_tensor(name, tensor.contiguous().numpy())
            continue
        ggml_type = gguf.GGMLQuantizationType[type_name]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
            tensor = tensor.reshape(-1, 256)
        blocks, values = quantised(tensor, type_name)
        writer.add_tensor(name, blocks, raw_dtype=ggml_type)
        plain[name] = values.view(tensors[name].shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return plain


def write_hollow(path, tensors, types):
    """Like `holes.write_hollow`, from names with their (dtype, shape)."""
    writer, end = gguf.GGUFWriter(path, "minimax_h3"), 0
    for name, (dtype, shape) in tensors.items():
        kind = next((kind for pattern, kind in types.items() if re.fullmatch(pattern, name)), dtype)
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        length = int(np.prod(shape)) // values * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), length, gguf.GGMLQuantizationType[kind])
        end += length + -length % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 32 + end)
    return path


@functools.cache
def _name_map(architecture):
    return gguf.get_tensor_name_map(architecture, 100)


def llama_cpp_name(name, deepstack_blocks):
    """The name that llama.cpp's converter gives a tensor of ComfyUI's file. The package's own tables say most of it."""
    if match := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", name):
        return f"v.deepstack.{deepstack_blocks[int(match[1])]}.{match[2]}"
    if match := re.fullmatch(r"visual\.merger\.(\w+)\.(.*)", name):
        return {"norm": "v.post_ln.", "linear_fc1": "mm.0.", "linear_fc2": "mm.2."}[match[1]] + match[2]
    names = _name_map(gguf.MODEL_ARCH.MMPROJ if name.startswith("visual.") else gguf.MODEL_ARCH.QWEN3VL)
    return names.get_name(name, (".weight", ".bias"))
