"""Reads which layers of a file are quantised, and how.

ComfyUI has had three ways of recording that: a `comfy_quant` tensor of JSON beside each layer, one table in the file's
metadata, and plain float8 weights with an optional `scaled_fp8` marker. Other tools' formats show in their tensors.
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ...errors import H3Error
from ..gguf_file import GGMLBlocks
from ..key_maps import Naming
from ..safetensors_file import Stored, parse_embedded_json
from .formats import layer_classes
from .schemes import INT8, SCALAR_SHAPES, Scheme, StoredLayer

MAX_MARKER_BYTES = 4096
_OTHER_NAMES = {  # of ComfyUI's older files, and of optimum-quanto's, which WanGP publishes
    ".scale_weight": ".weight_scale",
    ".scale_input": ".input_scale",
    ".weight._data": ".weight",
    ".weight._scale": ".weight_scale",
}

Options = dict[str, Any]


def take_schemes(path: Path, tensors: dict[str, Stored], metadata: dict[str, str], naming: Naming) -> dict[str, Scheme]:
    """Return the scheme of each quantised layer, by the layer's name.

    This also edits `tensors`: it removes the markers, and gives weights and scales the names that ComfyUI uses now.
    """
    in_table = _options_in_metadata(path, metadata, naming)
    in_markers = _take_quanto_layers(tensors) | _take_markers(path, tensors)
    for_unmarked = _take_old_float8_marker(tensors)
    for name in list(tensors):
        for other, current in _OTHER_NAMES.items():
            if name.endswith(other):
                tensors[name.removesuffix(other) + current] = tensors.pop(name)

    layers = defaultdict[str, dict[str, Stored]](dict)
    for name, stored in tensors.items():
        layer, _, suffix = name.rpartition(".")
        layers[layer][suffix] = stored
    schemes = {}
    for layer, own in layers.items():
        # A file that was dequantised may keep its table, so a weight of wider numbers is plain whatever that says.
        if "weight" in own and _looks_quantised(own["weight"]):
            declared = [options[layer] for options in (in_table, in_markers) if layer in options]
            if not declared or isinstance(own["weight"], GGMLBlocks):  # a GGUF file may keep its source's markers
                declared = [for_unmarked | _unmarked(own)]
            schemes[layer] = _scheme(path, layer, own, declared)
    return schemes


def _options_in_metadata(path: Path, metadata: dict[str, str], naming: Naming) -> dict[str, Options]:
    """Return the quantisation options that the metadata declares, by each layer's internal name."""
    if "_quantization_metadata" not in metadata:
        return {}
    table = parse_embedded_json(metadata["_quantization_metadata"], f"The quantisation metadata of {path}")
    layers = table.get("layers")
    if not isinstance(layers, dict):
        return {}
    declared = {}
    for layer, options in layers.items():
        # The table's names may lack the prefix that the tensors have.
        name = naming.translate(f"{layer}.weight") or naming.translate(f"{naming.prefix}{layer}.weight")
        if name and isinstance(options, dict):
            declared[name.removesuffix(".weight")] = options
    return declared


def _take_markers(path: Path, tensors: dict[str, Stored]) -> dict[str, Options]:
    declared = {}
    for name in [name for name in tensors if name.endswith(".comfy_quant")]:
        text = tensors.pop(name).first_bytes(MAX_MARKER_BYTES)
        declared[name.removesuffix(".comfy_quant")] = parse_embedded_json(text, f"{name} in {path}")
    return declared


def _take_old_float8_marker(tensors: dict[str, Stored]) -> Options:
    """Return the options that a `scaled_fp8` marker gives to all layers. Two elements ask for full precision."""
    markers = [tensors.pop(name) for name in list(tensors) if name.rpartition(".")[2] == "scaled_fp8"]
    return {"full_precision_matrix_mult": any(math.prod(marker.shape) == 2 for marker in markers)}


def _take_quanto_layers(tensors: dict[str, Stored]) -> dict[str, Options]:
    """Describe optimum-quanto's int8 layers. They leave the activations alone, and their scales for those are 1."""
    declared = {}
    for name, stored in list(tensors.items()):
        if name.endswith(".weight._data") and stored.dtype == torch.int8:
            layer = name.removesuffix(".weight._data")
            declared[layer] = {"format": INT8, "full_precision_matrix_mult": True}
            tensors.pop(f"{layer}.input_scale", None)
            tensors.pop(f"{layer}.output_scale", None)
    return declared


def _looks_quantised(weight: Stored) -> bool:
    """Return whether a weight holds one-byte integers or is a float8 matrix. Other float8 tensors are just cast."""
    return weight.dtype.itemsize == 1 and (not weight.dtype.is_floating_point or len(weight.shape) == 2)


def _unmarked(tensors: dict[str, Stored]) -> Options:
    names = (layer_class.format_of_unmarked(StoredLayer(tensors, {})) for layer_class in layer_classes().values())
    return {"format": next(filter(None, names), None)}


def _scheme(path: Path, name: str, tensors: dict[str, Stored], declared: list[Options]) -> Scheme:
    """Return the scheme of the first of the `declared` options that fit the tensors.

    As in ComfyUI, the metadata's table comes before a layer's own marker. But a file that was quantised again may
    have kept its source's table, and then only the marker fits.
    """
    layers = [StoredLayer(tensors, _with_nested_params(options)) for options in declared]
    classes = layer_classes()
    for layer in layers:
        is_usable = len(layer.weight.shape) == 2 and layer.shape_of("input_scale") in (None, *SCALAR_SHAPES)
        if is_usable and layer.format in classes and (scheme := classes[layer.format].scheme_of(layer)):
            return scheme
    format_name = layers[-1].format
    if format_name not in classes:
        raise H3Error(
            f"{path} is quantised as {format_name:.40}, which H3 Pool does not read. Use an int8_convrot, w6a8 or "
            "GGUF file, or another that docs/weights.md lists."
        )
    raise H3Error(
        f"{path} marks {name} as {format_name}, but its tensors or options do not fit that format as H3 Pool knows "
        "it. Use a file that docs/weights.md lists."
    )


def _with_nested_params(options: Options) -> Options:
    return options["params"] | options if isinstance(options.get("params"), dict) else options
