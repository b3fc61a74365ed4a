"""The class of each quantised format, by the name that ComfyUI's files give it."""

from .float8 import Float8Linear
from .int8 import Int8Linear
from .linear import QuantisedLinear
from .nvfp4 import NVFP4Linear
from .schemes import FLOAT8_E4M3, FLOAT8_E5M2, INT8, NVFP4

FORMATS: dict[str, type[QuantisedLinear]] = {
    INT8: Int8Linear,
    NVFP4: NVFP4Linear,
    FLOAT8_E4M3: Float8Linear,
    FLOAT8_E5M2: Float8Linear,
}
