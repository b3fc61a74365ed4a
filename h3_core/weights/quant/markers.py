"""Reads which layers of a file are quantised, and how.

ComfyUI has had three ways of recording that: a `comfy_quant` tensor of JSON beside each layer, one table in the file's
metadata, and plain float8 weights with an optional `scaled_fp8` marker.
"""

from pathlib import Path
from typing import Any

from ...errors import H3Error
from ..key_maps import Naming
from ..safetensors_file import Stored, parse_json
from .formats import FORMATS
from .schemes import SCALAR_SHAPES, STORAGE, Scheme

FLOAT8_FORMATS = {dtype: name for name, dtype in STORAGE.items() if dtype.is_floating_point}
MAX_MARKER_BYTES = 4096
_OLD_SCALE_NAMES = {".scale_weight": ".weight_scale", ".scale_input": ".input_scale"}


def take_schemes(path: Path, tensors: dict[str, Stored], metadata: dict[str, str], naming: Naming) -> dict[str, Scheme]:
    """Return the scheme of each quantised layer, by the layer's name.

    This also edits `tensors`: it removes the markers, and renames old-style scales to their current names.
    """
    declared = _options_in_metadata(path, metadata, naming)
    for name in list(tensors):
        layer, dot, suffix = name.rpartition(".")
        if suffix == "comfy_quant":
            declared[layer] = parse_json(tensors.pop(name).first_bytes(MAX_MARKER_BYTES), f"{name} in {path}")
        elif suffix == "scaled_fp8":
            del tensors[name]
        elif dot + suffix in _OLD_SCALE_NAMES:
            tensors[layer + _OLD_SCALE_NAMES[dot + suffix]] = tensors.pop(name)

    schemes = {}
    for name, stored in tensors.items():
        if not name.endswith(".weight"):
            continue
        layer = name.removesuffix(".weight")
        if layer in declared:
            schemes[layer] = _parse_scheme(path, layer, declared[layer], tensors)
        elif _looks_quantised(stored):
            schemes[layer] = _parse_scheme(path, layer, {"format": FLOAT8_FORMATS.get(stored.dtype)}, tensors)
    return schemes


def _options_in_metadata(path: Path, metadata: dict[str, str], naming: Naming) -> dict[str, Any]:
    """Return the quantisation options that the metadata declares, by each layer's internal name."""
    if "_quantization_metadata" not in metadata:
        return {}
    layers = parse_json(metadata["_quantization_metadata"], f"The quantisation metadata of {path}").get("layers")
    if not isinstance(layers, dict):
        return {}
    declared = {}
    for layer, options in layers.items():
        if weight_name := naming.translate(f"{layer}.weight"):
            declared[weight_name.removesuffix(".weight")] = options
    return declared


def _looks_quantised(weight: Stored) -> bool:
    """Return whether a weight holds one-byte integers or is a float8 matrix. Other float8 tensors are just cast."""
    return weight.dtype.itemsize == 1 and (not weight.dtype.is_floating_point or len(weight.shape) == 2)


def _parse_scheme(path: Path, layer: str, options: Any, tensors: dict[str, Stored]) -> Scheme:
    if not isinstance(options, dict):
        options = {}
    if isinstance(options.get("params"), dict):
        options = options["params"] | options
    format_name = str(options.get("format") or "an unnamed format")
    if format_name not in STORAGE:
        raise H3Error(
            f"{path} is quantised as {format_name:.40}, which H3 Pool does not read. Use an int8_convrot, fp8_scaled "
            "or NVFP4 file."
        )
    scale = tensors.get(f"{layer}.weight_scale")
    input_scale = tensors.get(f"{layer}.input_scale")
    group = options.get("convrot_groupsize", 256) if options.get("convrot") else 1
    if not _fits_format(format_name, group, tensors[f"{layer}.weight"], scale, input_scale):
        raise H3Error(
            f"{path} marks {layer} as {format_name}, but its tensors or options do not fit that format as H3 Pool "
            "knows it. Use a file that docs/weights.md lists."
        )
    return Scheme(
        format=format_name,
        group=int(group),
        full_precision=bool(options.get("full_precision_matrix_mult")),
        scale=None if scale is None else scale.shape,
        input_scale=None if input_scale is None else input_scale.shape,
        smoothed=f"{layer}.pre_quant_scale" in tensors,
    )


def _fits_format(
    format_name: str, group: Any, weight: Stored, scale: Stored | None, input_scale: Stored | None
) -> bool:
    """Return whether a layer's tensors and its ConvRot group size are valid for its format."""
    if weight.dtype != STORAGE[format_name] or len(weight.shape) != 2:
        return False
    if input_scale is not None and input_scale.shape not in SCALAR_SHAPES:
        return False
    return FORMATS[format_name].fits(weight, scale, group)
