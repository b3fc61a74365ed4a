"""Files in the pool's temporary folder, through which tensors that ComfyUI has loaded reach the workers."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...h3_core.errors import H3Error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], what: str, alternative: str) -> Path:
    """Write a file whole or not at all. An error names `what` it holds, and an `alternative` that needs no copy."""
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
    except (OSError, SafetensorError) as error:
        path.unlink(missing_ok=True)
        raise H3Error(
            f"Could not write the MODEL's {what} to {path.parent} for the workers: {error}. Free some space there, or "
            f"{alternative}."
        ) from error
    return path


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        pass  # Windows refuses while a worker maps the file. It is removed later, with the pool's folder.
