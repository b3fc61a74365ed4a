"""The patches of ComfyUI's LoRA loaders. Written out as files, they reach the workers like any other LoRA."""

import secrets
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...h3_core.checkpoint.loras import Lora
from ...h3_core.errors import H3Error
from .compatibility import refusal

PREFIX = "diffusion_model."
PLAIN = "Use a plain LoRA, or load this one with H3 LoRA."

Entries = dict[str, Any]  # a file's tensors by key; alphas and shapes are still plain values
Place = tuple[int, int, int] | None  # the axis, start and length of a patch within its tensor

_written: dict[object, Path] = {}  # for as long as ComfyUI keeps the tensors, so a new strength writes nothing


def as_loras(patches: Mapping[str, Sequence[Any]], shapes: Mapping[str, Tensor], folder: Path) -> list[Lora]:
    """One for each strength, and another wherever two patches of one strength meet on a tensor."""
    files, met = defaultdict[tuple[float, int], list[Any]](list), Counter[tuple[str, float]]()
    for key, own in patches.items():
        for strength, patch, kept, place, function in own:
            if kept != 1 or function is not None or not key.startswith(PREFIX):
                raise refusal(f"a merge or a computed patch at {key}")
            met[key, strength] += 1
            files[strength, met[key, strength]].append((_entries(key, patch), place, tuple(shapes[key].shape)))
    return [Lora(_file(parts, folder), strength) for (strength, _), parts in files.items() if strength]


def _entries(key: str, patch: Any) -> Entries:
    layer = key.removesuffix(".weight")
    match patch:
        case (Tensor() as difference,) | ("diff", (Tensor() as difference,)):
            return {f"{key.removesuffix('.bias')}.diff_b" if key.endswith(".bias") else f"{layer}.diff": difference}
        case object(name="lora", weights=(up, down, alpha, None, None, shape)):
            found = {"lora_up.weight": up, "lora_down.weight": down, "alpha": alpha, "reshape_weight": shape}
            return {f"{layer}.{name}": value for name, value in found.items() if value is not None}
        case object(name="lora"):
            what = "a DoRA or LoCon"
        case (str() as kind, *_) | object(name=str() as kind):
            what = f"a patch of the kind '{kind}'"
        case _:
            what = "a merge"
    raise refusal(f"{what} at {key}", PLAIN)


def _file(parts: Sequence[tuple[Entries, Place, tuple[int, ...]]], folder: Path) -> Path:
    identity = tuple(
        (name, id(value) if isinstance(value, Tensor) else repr(value), place)
        for entries, place, _ in parts
        for name, value in entries.items()
    )
    if identity in _written and _written[identity].is_file():
        return _written[identity]
    tensors, seen = {}, set()
    for entries, place, shape in parts:
        for name, value in entries.items():
            tensor = _placed(name, torch.as_tensor(value).cpu(), place, shape).contiguous()
            tensors[name] = tensor.clone() if (storage := tensor.untyped_storage().data_ptr()) in seen else tensor
            seen.add(storage)  # safetensors refuses tensors that share one
    path = folder / f"from-comfyui-{secrets.token_hex(4)}.safetensors"
    try:
        save_file(tensors, path)
    except (OSError, SafetensorError) as error:
        path.unlink(missing_ok=True)
        raise H3Error(
            f"Could not write the MODEL's LoRA to {folder} for the workers: {error}. Free some space there, or use H3 "
            "LoRA, which reads the file in place."
        ) from error
    _written[identity] = path
    for value in (value for entries, _, _ in parts for value in entries.values() if isinstance(value, Tensor)):
        weakref.finalize(value, _forget, identity, path)
    return path


def _placed(name: str, tensor: Tensor, place: Place, shape: tuple[int, ...]) -> Tensor:
    """A patch for part of a tensor, such as q within qkv, is padded with zeros."""
    if place is None:
        return tensor
    axis, start, length = place
    if not name.endswith((".diff", ".diff_b", ".lora_down.weight" if axis else ".lora_up.weight")):
        return tensor
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [start, shape[axis] - start - length])


def _forget(identity: object, path: Path) -> None:
    if _written.pop(identity, None) is not None:
        try:
            path.unlink(missing_ok=True)
        except PermissionError:
            pass  # on Windows, while a worker maps it. It goes with the pool's folder.
