"""The names of the quantised formats, and what a file's header says about one quantised layer."""

from dataclasses import dataclass

import torch

INT8, NVFP4 = "int8_tensorwise", "nvfp4"
FLOAT8_E4M3, FLOAT8_E5M2 = "float8_e4m3fn", "float8_e5m2"
STORAGE = {  # the dtype in which each format stores its weights
    INT8: torch.int8,
    NVFP4: torch.uint8,
    FLOAT8_E4M3: torch.float8_e4m3fn,
    FLOAT8_E5M2: torch.float8_e5m2,
}
SCALAR_SHAPES = ((), (1,))


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised."""

    format: str  # a key of STORAGE
    group: int  # ConvRot rotates the input channels in groups of this many; 1 means no rotation
    full_precision: bool  # the file asks for the weights to be dequantised, and the activations left unquantised
    scale: tuple[int, ...] | None  # the shape of the layer's weight_scale, if it has one
    input_scale: tuple[int, ...] | None  # the shape of its input_scale, if it has one
    smoothed: bool  # it has AWQ's pre_quant_scale
