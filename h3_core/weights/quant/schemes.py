"""Which layers of a file are quantised, and how. ComfyUI has had three ways of saying so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...errors import H3Error
from ..key_maps import Naming
from ..safetensors_file import Stored, parse_json

INT8, NVFP4 = "int8_tensorwise", "nvfp4"
STORAGE = {INT8: torch.int8, NVFP4: torch.uint8, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
FLOAT8 = {dtype: name for name, dtype in STORAGE.items() if dtype.is_floating_point}
GROUPS = (4, 16, 64, 256, 1024, 4096)
MAX_MARKER_BYTES = 4096
_OLD_NAMES = {".scale_weight": ".weight_scale", ".scale_input": ".input_scale"}


@dataclass(frozen=True)
class Scheme:
    format: str
    group: int  # inputs are rotated in groups of this many; 1 for no rotation
    full_precision: bool  # the file asks for weights to be dequantised, and activations left alone
    scale: tuple[int, ...] | None  # the shape of its weight_scale
    input_scale: tuple[int, ...] | None
    smoothed: bool  # it has AWQ's pre_quant_scale


def take_schemes(path: Path, tensors: dict[str, Stored], metadata: dict[str, str], naming: Naming) -> dict[str, Scheme]:
    """By layer. Removes the markers from `tensors`, and gives old scale names their current ones."""
    declared: dict[str | None, Any] = {}
    if "_quantization_metadata" in metadata:
        layers = parse_json(metadata["_quantization_metadata"], f"The quantisation metadata of {path}").get("layers")
        for layer, options in layers.items() if isinstance(layers, dict) else ():
            declared[(naming.translate(f"{layer}.weight") or "").removesuffix(".weight")] = options
    for name in list(tensors):
        layer, dot, suffix = name.rpartition(".")
        if suffix == "comfy_quant":
            declared[layer] = parse_json(tensors.pop(name).first_bytes(MAX_MARKER_BYTES), f"{name} in {path}")
        elif suffix == "scaled_fp8":
            del tensors[name]
        elif dot + suffix in _OLD_NAMES:
            tensors[layer + _OLD_NAMES[dot + suffix]] = tensors.pop(name)

    schemes = {}
    for name, stored in tensors.items():
        layer = name.removesuffix(".weight")
        if layer == name or (stored.dtype.itemsize > 1 and layer not in declared):
            continue
        if layer in declared or not stored.dtype.is_floating_point or len(stored.shape) == 2:
            schemes[layer] = _scheme(path, layer, declared.get(layer, {"format": FLOAT8.get(stored.dtype)}), tensors)
    return schemes


def _scheme(path: Path, layer: str, options: Any, tensors: dict[str, Stored]) -> Scheme:
    options = options if isinstance(options, dict) else {}
    options = (options["params"] if isinstance(options.get("params"), dict) else {}) | options
    name, weight = str(options.get("format") or "an unnamed format"), tensors[f"{layer}.weight"]
    if name not in STORAGE:
        raise H3Error(
            f"{path} is quantised as {name:.40}, which H3 Pool does not read. Use an int8_convrot, fp8_scaled or "
            "NVFP4 file."
        )
    scale, input_scale = (tensors.get(f"{layer}.{suffix}") for suffix in ("weight_scale", "input_scale"))
    group = options.get("convrot_groupsize", 256) if options.get("convrot") else 1
    sound = weight.dtype == STORAGE[name] and len(weight.shape) == 2
    sound = sound and (input_scale is None or input_scale.shape in ((), (1,)))
    if sound and name == INT8:
        sound = (group == 1 or group in GROUPS) and weight.shape[1] % group == 0
        sound = sound and scale is not None and scale.shape in ((), (1,), (weight.shape[0], 1), weight.shape[:1])
    elif sound and name == NVFP4:
        sound = group == 1 and weight.shape[1] % 8 == 0 and scale is not None and scale.dtype.itemsize == 1
    elif sound:
        sound = group == 1 and (scale is None or scale.shape in ((), (1,)))
    if not sound:
        raise H3Error(f"{path} marks {layer} as {name}, but its tensors or options do not fit that. Download it again.")
    return Scheme(
        name,
        int(group),
        bool(options.get("full_precision_matrix_mult")),
        None if scale is None else scale.shape,
        None if input_scale is None else input_scale.shape,
        f"{layer}.pre_quant_scale" in tensors,
    )
