"""Transformers that are pruned and quantised like the published files."""

import torch
from safetensors.torch import load_file

from benchmarks.quantise import GROUPED, MAIN_LINEARS, file, layer

__all__ = ["GROUPED", "MAIN_LINEARS", "file", "layer", "transformer"]


def transformer(path, kind):
    """Like the published files: "pruned", "int8", "pruned fp8" and so on."""
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    if "pruned" in kind:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("time_embedder")}
        tensors["adaln_t_table"] = torch.randn(1025, 8, generator=generator).cumsum(0) / 30
        tensors |= {
            name: (x[:, :8] if x.ndim == 2 else x).half() for name, x in tensors.items() if "adaln_proj" in name
        }
    pattern = MAIN_LINEARS + (r"|blocks\.\d+\.adaln_proj\.linear" if kind == "int8" else "")
    return tensors if kind == "pruned" else file(tensors, {pattern: kind.removeprefix("pruned ")})[0]
