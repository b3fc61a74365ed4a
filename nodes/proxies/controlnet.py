"""Apply MiniMax H3 Fun ControlNet, as the controls of a run.

ComfyUI's own code still fits and encodes the hint. The ControlNet itself runs in the workers, which read its file.
"""

import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import folder_paths
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...h3_core.geometry import Latents
from ...h3_core.inputs.control import EncodedControl
from .compatibility import refusal
from .scratch_files import remove, write_tensors
from .stock_patches import active_range

FOLDER = "model_patches"
FORMAT_MARKER = ".comfy_quant"  # a file may declare its quantisation in its metadata instead

# The file of each ControlNet that ComfyUI has loaded. Its loader records no path.
_files: weakref.WeakKeyDictionary[torch.nn.Module, Path] = weakref.WeakKeyDictionary()


def is_control_wrapper(wrapper: Callable[..., Any]) -> bool:
    """Tell whether a wrapper around the transformer is the one with which a ControlNet encodes its hint."""
    match wrapper:
        case object(__self__=object(model_patch=object(model=object(injection_layers=_)), control_latent=_)):
            return True
    return False


def encode_hint(wrapper: Any, x: Latents) -> None:
    """Have a ControlNet's wrapper encode its hint for one clip, by calling it as in the first step in which it acts."""
    sigmas = torch.tensor([wrapper.__self__.sigma_start], dtype=torch.float64)
    wrapper(lambda *arguments, **options: None, list(x), 1000 * sigmas, None, {"sigmas": sigmas})


def encoded_controls(patches: Sequence[Any], sigmas: Sequence[float], scratch: Path) -> list[EncodedControl]:
    """Describe each ControlNet that acts at all, once its hint is encoded."""
    controls = []
    for patch in patches:
        highest, lowest = active_range(patch, sigmas)
        if highest < lowest:
            continue
        if patch.control_latent is None:
            raise refusal("a ControlNet that has not encoded its hint")
        network = patch.model_patch.model
        hint = patch.control_latent.to("cpu", torch.float32)
        places = tuple(network.injection_layers)
        controls.append(EncodedControl(_file_of(network, scratch), hint, patch.strength, highest, lowest, places))
    return controls


def _file_of(network: torch.nn.Module, scratch: Path) -> Path:
    """Return a file with a loaded ControlNet's weights: the one that it came from, or else a copy in `scratch`."""
    weights = network.state_dict()
    names = folder_paths.get_filename_list(FOLDER)
    listed = [Path(folder_paths.get_full_path_or_raise(FOLDER, name)) for name in names]
    candidates = [_files[network], *listed] if network in _files else listed
    path = next((path for path in candidates if _holds(path, weights)), None)
    if path is None:
        path = scratch / f"controlnet-{secrets.token_hex(4)}.safetensors"
        write_tensors(path, weights, "ControlNet", f"put its file in models/{FOLDER}, where it is read in place")
        weakref.finalize(network, remove, path)
    _files[network] = path
    return path


def _holds(path: Path, weights: Mapping[str, Tensor]) -> bool:
    """Tell whether a file has the same tensors, by their names, their shapes and the first row of each."""
    names = {name for name in weights if not name.endswith(FORMAT_MARKER)}
    try:
        with safe_open(path, "pt") as file:
            if {name for name in file.keys() if not name.endswith(FORMAT_MARKER)} != names:  # noqa: SIM118
                return False
            return all(_starts_alike(file.get_slice(name), weights[name]) for name in names)
    except (OSError, SafetensorError):  # the folder holds other models' patches too, in any format
        return False


def _starts_alike(stored: Any, loaded: Tensor) -> bool:
    if tuple(stored.get_shape()) != loaded.shape:
        return False
    first_row = slice(1) if loaded.ndim > 1 else ...  # a vector counts as one row
    # ComfyUI may have rounded the weights as it loaded them.
    return torch.equal(stored[first_row].to(loaded.dtype).float(), loaded[first_row].cpu().float())
