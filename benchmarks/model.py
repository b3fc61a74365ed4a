"""A pruned transformer of H3's real widths with random weights, written in seconds.

Its blocks differ only in their modulation: the header points all of them at one set of matrices, which is far larger
than any processor's cache and so takes as long to read as distinct ones would.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import torch

from h3_core.architecture import PUBLISHED_DIT
from h3_core.model.inventory import needed_tensors
from h3_core.weights.files import DTYPES
from h3_core.weights.naming import Rows


def write_transformer(path: Path, blocks: int, dtype: torch.dtype) -> Path:
    config = replace(PUBLISHED_DIT, blocks=blocks, refiner_blocks=1, time_table=1025, time_dim=8)
    kind = next(name for name, known in DTYPES.items() if known is dtype)
    header, shared, end = {}, {}, 0
    shapes = needed_tensors(config, Rows.STACKED, Rows.STACKED, {})
    for name, shape in shapes.items():
        home = re.sub(r".*blocks\.\d+\.(?=attn|mlp)", "", name)
        if home not in shared:
            shared[home], end = (name, end), end + math.prod(shape) * dtype.itemsize
        start = shared[home][1]
        header[name] = {
            "dtype": kind,
            "shape": shape,
            "data_offsets": (start, start + math.prod(shape) * dtype.itemsize),
        }
    text, generator = json.dumps(header).encode(), torch.Generator().manual_seed(0)
    text += b" " * (-len(text) % 64 + 56)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, _ in shared.values():
            file.write(_values(name, shapes[name], generator).to(dtype).view(torch.uint8).numpy().data)
    return path


def _values(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(shape, generator=generator)
    if name == "adaln_t_table":  # a smooth curve, as a trained one is
        return torch.cos(torch.linspace(0, 1, shape[0])[:, None] * torch.arange(shape[1]))
    if len(shape) == 1:
        return 0.1 * noise + (not name.endswith("bias"))
    return noise.div_(math.sqrt(shape[1]) * (4 if "adaln" in name else 1))
