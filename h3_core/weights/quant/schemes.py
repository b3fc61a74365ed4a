"""What a file's header says about one quantised layer, before and after its format has checked it."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..safetensors_file import Stored

INT8, NVFP4 = "int8_tensorwise", "nvfp4"
FLOAT8_E4M3, FLOAT8_E5M2 = "float8_e4m3fn", "float8_e5m2"
SCALAR_SHAPES = ((), (1,), (1, 1))
CONVROT_GROUP_SIZES = (4, 16, 64, 256, 1024, 4096)


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised. A format with options of its own has a subclass."""

    format: str  # its name in ComfyUI's files, or ours for it where ComfyUI has none
    group: int  # ConvRot rotates the input channels in groups of this many; 1 means no rotation
    full_precision: bool  # the file asks for the weights to be dequantised, and the activations left unquantised
    scale: tuple[int, ...] | None  # the shape of the layer's weight_scale, if it has one
    input_scale: tuple[int, ...] | None  # the shape of its input_scale, if it has one
    smoothed: bool  # it has AWQ's pre_quant_scale
    values_per_byte: Fraction = Fraction(1)  # in its weight tensor
    byte_tensors: tuple[str, ...] = ("weight",)  # which of its stored tensors have one-byte elements
    kernels: tuple[str, ...] = ()  # the format's own kernels that a worker has tried on its device and trusts

    @property
    def label(self) -> str:
        """The format's name in the log and in warnings."""
        return self.format

    @property
    def drawback(self) -> str | None:
        """What a user should be warned of, to follow "The file has such layers,"."""
        return None

    @property
    def rounds_input_to_int8(self) -> bool:
        """Whether a device with an int8 matmul multiplies this layer's input as it is, rounded to int8."""
        return self.format == INT8 and not self.full_precision and not self.smoothed


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors in a file, and the options that the file gives for it. None of it has been checked."""

    tensors: dict[str, Stored]  # by their names within the layer, such as weight_scale
    options: dict[str, Any]

    @property
    def format(self) -> str:
        return str(self.options.get("format") or "an unnamed format")

    @property
    def weight(self) -> Stored:
        return self.tensors["weight"]

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.tensors[name].shape if name in self.tensors else None

    def has_scale_for_layer_or_rows(self) -> bool:
        rows = self.weight.shape[0]
        return self.shape_of("weight_scale") in (*SCALAR_SHAPES, (rows, 1), (rows,))

    def convrot_group(self, inputs: int) -> int | None:
        """Return the size of ConvRot's groups, or None if it is not valid for a layer with this many inputs."""
        group = self.options.get("convrot_groupsize", 256)
        return int(group) if group in CONVROT_GROUP_SIZES and inputs % group == 0 else None

    def common_fields(self) -> dict[str, Any]:
        """Return the fields of a `Scheme` that all formats state in the same way."""
        return {
            "format": self.format,
            "full_precision": bool(self.options.get("full_precision_matrix_mult")),
            "scale": self.shape_of("weight_scale"),
            "input_scale": self.shape_of("input_scale"),
            "smoothed": "pre_quant_scale" in self.tensors,
        }
