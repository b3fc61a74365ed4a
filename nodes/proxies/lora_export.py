"""Writing the patches of ComfyUI's LoRA loaders out as files, which then reach the workers like any other LoRA."""

import secrets
import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...h3_core.checkpoint.loras import Lora
from ...h3_core.weights.key_maps import is_attention_hint
from .compatibility import refusal
from .scratch_files import remove, write_tensors

PREFIX = "diffusion_model."
# For each of ComfyUI's adapter classes, what a file calls the items of its `weights`.
ADAPTER_FIELDS = {
    "lora": "lora_up.weight lora_down.weight alpha lora_mid.weight dora_scale reshape_weight",
    "lokr": "lokr_w1 lokr_w2 alpha lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2 dora_scale",
    "loha": "hada_w1_a hada_w1_b alpha hada_w2_a hada_w2_b hada_t1 hada_t2 dora_scale",
}
TUCKER_FIELDS = {"lora_mid.weight", "lokr_t2", "hada_t1", "hada_t2"}

Entries = dict[str, Any]  # a file's tensors by key; alphas and shapes are still plain values
Region = tuple[int, int, int] | None  # the axis, start and length of a patch within its weight; None for all of it


class _Patch(NamedTuple):
    """One patch of one weight, as it goes into a file."""

    entries: Entries
    region: Region
    weight_shape: tuple[int, ...]


class _File(NamedTuple):
    strength: float
    patches: dict[str, _Patch]  # by weight


# The files, by the identity of their tensors. Each is kept for as long as ComfyUI keeps those tensors, so that changing
# a LoRA's strength writes nothing.
_written: dict[object, Path] = {}


def as_loras(patches: Mapping[str, Sequence[Any]], weights: Mapping[str, Tensor], folder: Path) -> list[Lora]:
    """Write a ModelPatcher's patches into `folder` as LoRA files. Only the shapes of `weights` are used.

    Patches of the same strength share a file, which holds only one patch for each weight.
    """
    files: list[_File] = []
    for key, weight_patches in patches.items():
        if is_attention_hint(key):
            continue  # the pool chooses its own attention kernel
        earliest = 0
        has_dora = False
        for strength, patch, model_strength, region, function in weight_patches:
            if model_strength != 1 or function is not None or not key.startswith(PREFIX):
                raise refusal(f"a merge or a computed patch at {key}")
            entries = _entries(key, patch, region)
            # A DoRA rescales the patches before it and not those after it, so around one the files keep their order.
            has_dora = has_dora or any(name.endswith(".dora_scale") for name in entries)
            number = _file_for(files, key, strength, earliest if has_dora else 0)
            files[number].patches[key] = _Patch(entries, region, tuple(weights[key].shape))
            earliest = max(earliest, number + 1)
    return [Lora(_file_of(list(file.patches.values()), folder), file.strength) for file in files if file.strength]


def checksum_of(lora: Lora) -> str:
    """Return the checksum of all the values of one of these LoRAs, which is the same on every pool."""
    return Path(lora.path).stem.rpartition("_")[2]


def _file_for(files: list[_File], key: str, strength: float, earliest: int) -> int:
    """Return the number of the first file from `earliest` on that has room for a patch. It adds one if none has."""
    for number in range(earliest, len(files)):
        if files[number].strength == strength and key not in files[number].patches:
            return number
    files.append(_File(strength, {}))
    return len(files) - 1


def _entries(key: str, patch: Any, region: Region) -> Entries:
    """Name a patch's tensors as a LoRA file would."""
    layer = key.removesuffix(".weight")
    match patch:
        case (Tensor() as difference,) | ("diff", (Tensor() as difference,)):
            if key.endswith(".bias"):
                return {f"{key.removesuffix('.bias')}.diff_b": difference}
            return {f"{layer}.diff": difference}
        case object(name=str() as kind, weights=weights) if kind in ADAPTER_FIELDS:
            fields = ADAPTER_FIELDS[kind].split()
            values = {name: value for name, value in zip(fields, weights, strict=False) if value is not None}
            if len(weights) != len(fields) or values.keys() & TUCKER_FIELDS:
                what = f"a '{kind}' adapter for convolutions, or of a newer form,"
            elif region is not None and (kind != "lora" or "dora_scale" in values):
                what = "an adapter other than a plain LoRA on part of a weight"
            else:
                return {f"{layer}.{name}": value for name, value in values.items()}
        case (str() as kind, *_) | object(name=str() as kind):
            what = f"a patch of the kind '{kind}'"
        case _:
            what = "a merge"
    raise refusal(f"{what} at {key}", "Use a LoRA, LoKr, LoHa or DoRA.")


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
            tensor = _padded(name, torch.as_tensor(value).detach().cpu(), patch).contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared storage
            storages.add(storage)
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), checksum))
    path = folder / f"from-comfyui-{secrets.token_hex(4)}_{checksum:08x}.safetensors"
    return write_tensors(path, tensors, "LoRA", "use H3 LoRA, which reads the file in place")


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
        remove(path)
