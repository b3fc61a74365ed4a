"""Writing the patches of ComfyUI's LoRA loaders out as files, which then reach the workers like any other LoRA."""

import secrets
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...h3_core.checkpoint.loras import Lora
from ...h3_core.errors import H3Error
from .compatibility import refusal

PREFIX = "diffusion_model."
USE_PLAIN_LORA = "Use a plain LoRA, or load this one with H3 LoRA."

Entries = dict[str, Any]  # a file's tensors by key; alphas and shapes are still plain values
Region = tuple[int, int, int] | None  # the axis, start and length of a patch within its weight; None for all of it


class _Patch(NamedTuple):
    """One patch of one weight, as it goes into a file."""

    entries: Entries
    region: Region
    weight_shape: tuple[int, ...]


# The files, by the identity of their tensors. Each is kept for as long as ComfyUI keeps those tensors, so that changing
# a LoRA's strength writes nothing.
_written: dict[object, Path] = {}


def as_loras(patches: Mapping[str, Sequence[Any]], weights: Mapping[str, Tensor], folder: Path) -> list[Lora]:
    """Write a ModelPatcher's patches into `folder` as LoRA files. Only the shapes of `weights` are used.

    Patches of the same strength share a file. A file holds only one patch for each weight, so a second patch of the
    same weight and strength goes into a second file, and so on.
    """
    files: defaultdict[tuple[float, int], list[_Patch]] = defaultdict(list)  # by strength and file number
    patch_counts: Counter[tuple[str, float]] = Counter()  # by weight and strength
    for key, weight_patches in patches.items():
        for strength, patch, model_strength, region, function in weight_patches:
            if model_strength != 1 or function is not None or not key.startswith(PREFIX):
                raise refusal(f"a merge or a computed patch at {key}")
            patch_counts[key, strength] += 1
            file_number = patch_counts[key, strength]
            files[strength, file_number].append(_Patch(_entries(key, patch), region, tuple(weights[key].shape)))
    return [Lora(_file_of(contents, folder), strength) for (strength, _), contents in files.items() if strength]


def _entries(key: str, patch: Any) -> Entries:
    """Name a patch's tensors as a LoRA file would. Only plain LoRAs and full differences are accepted."""
    layer = key.removesuffix(".weight")
    match patch:
        case (Tensor() as difference,) | ("diff", (Tensor() as difference,)):
            if key.endswith(".bias"):
                return {f"{key.removesuffix('.bias')}.diff_b": difference}
            return {f"{layer}.diff": difference}
        case object(name="lora", weights=(up, down, alpha, None, None, shape)):
            values = {"lora_up.weight": up, "lora_down.weight": down, "alpha": alpha, "reshape_weight": shape}
            return {f"{layer}.{name}": value for name, value in values.items() if value is not None}
        case object(name="lora"):
            what = "a DoRA or LoCon"
        case (str() as kind, *_) | object(name=str() as kind):
            what = f"a patch of the kind '{kind}'"
        case _:
            what = "a merge"
    raise refusal(f"{what} at {key}", USE_PLAIN_LORA)


def _file_of(patches: Sequence[_Patch], folder: Path) -> Path:
    """Return a file that holds these patches, writing it unless an earlier run did."""
    identity = tuple(
        (name, id(value) if isinstance(value, Tensor) else repr(value), patch.region)
        for patch in patches
        for name, value in patch.entries.items()
    )
    if identity in _written and _written[identity].is_file():
        return _written[identity]
    path = _written[identity] = _write(patches, folder)
    for patch in patches:
        for value in patch.entries.values():
            if isinstance(value, Tensor):
                weakref.finalize(value, _forget, identity, path)
    return path


def _write(patches: Sequence[_Patch], folder: Path) -> Path:
    tensors = {}
    storages = set()
    for patch in patches:
        for name, value in patch.entries.items():
            tensor = _padded(name, torch.as_tensor(value).cpu(), patch).contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared storage
            storages.add(storage)
    path = folder / f"from-comfyui-{secrets.token_hex(4)}.safetensors"
    try:
        save_file(tensors, path)
    except (OSError, SafetensorError) as error:
        path.unlink(missing_ok=True)
        raise H3Error(
            f"Could not write the MODEL's LoRA to {folder} for the workers: {error}. Free some space there, or use H3 "
            "LoRA, which reads the file in place."
        ) from error
    return path


def _padded(name: str, tensor: Tensor, patch: _Patch) -> Tensor:
    """Pad a tensor of a patch for part of a weight, such as q within qkv, with zeros so that it covers all of it."""
    if patch.region is None:
        return tensor
    axis, start, length = patch.region
    factor_with_axis = ".lora_down.weight" if axis else ".lora_up.weight"
    if not name.endswith((".diff", ".diff_b", factor_with_axis)):
        return tensor
    later_axes = [0, 0] * (tensor.ndim - 1 - axis)  # F.pad lists the last axis first
    return F.pad(tensor, [*later_axes, start, patch.weight_shape[axis] - start - length])


def _forget(identity: object, path: Path) -> None:
    if _written.pop(identity, None) is not None:
        try:
            path.unlink(missing_ok=True)
        except PermissionError:
            pass  # Windows refuses while a worker maps the file. It is removed later, with the pool's folder.
