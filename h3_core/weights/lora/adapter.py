"""One LoRA file, matched against a transformer's layers from its header: what it changes, and by how much."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ...architecture import DiTConfig
from ...errors import H3Error
from ..component import declared_order
from ..safetensors_file import Header, Stored, file_stamp, read_header
from ..variants import REF2VA, variant_from_name
from .alpha import AlphaScaling
from .changes import Change, FullChange, LowRankChange
from .key_formats import UNSUPPORTED, Key, Role, parse_key
from .pdd_heads import CarriedHeads, take_heads

# The names of lightx2v's Turbo LoRAs. The name is the only record of how such a file was trained.
TURBO_NAME = re.compile(r"minimax.?h3.(?:fl2v|ref2v)a?.turbo.(?P<steps>[1-9][0-9]?).?step(?P<rest>.*)", re.IGNORECASE)
TURBO_ALPHA = 8.0  # what lightx2v's own script applies to a file that declares none
VSA_GATE_LAYER = "to_gate_compress"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class LoraAddress:
    """What a worker needs to open a LoRA for itself, and to check that it has the same file as the caller."""

    path: str
    strength: float
    alpha: float | None
    variant: str  # that of the transformer which it is applied to
    digest: str = ""


@dataclass(frozen=True)
class Adapter:
    """A LoRA file that has been checked against one transformer."""

    address: LoraAddress
    changes: dict[str, list[Change]]  # by the internal name of the tensor that they change
    pdd_heads: CarriedHeads | None
    left_out: tuple[str, ...]  # keys that name nothing in the transformer
    made_for: str | None  # the variant that it was trained on, if its keys or its name say
    metadata: dict[str, str]
    stamp: tuple[int, int] | None  # its `file_stamp` when it was opened

    @property
    def name(self) -> str:
        return file_name(self.address.path)

    @property
    def has_vsa_gates(self) -> bool:
        """Whether it adds or changes the gates of video sparse attention."""
        return any(VSA_GATE_LAYER in name for name in self.changes)

    def changes_in(self, prefix: str) -> list[Change]:
        """List its changes to the tensors whose names start with `prefix`, a regular expression."""
        return [change for name, changes in self.changes.items() if re.match(prefix, name) for change in changes]

    def bytes_in(self, prefix: str) -> int:
        """Return the total size of the changes that `changes_in` lists."""
        return sum(stored.nbytes for change in self.changes_in(prefix) for stored in change.tensors)


class _Entry(NamedTuple):
    """One tensor of a LoRA file."""

    name: str  # as in the file
    key: Key
    stored: Stored


_Layers = Mapping[str, Mapping[Role, _Entry]]  # a file's tensors, by internal layer name and then by role


def file_name(path: str) -> str:
    """Return the last part of a path, which may come from a machine with the other kind of slash."""
    return re.split(r"[/\\]", path)[-1]


def listed(names: Collection[str], most: int = 5) -> str:
    """Join names for a message. Those beyond the first `most` are only counted."""
    shown = ", ".join(list(names)[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def open_adapter(path: Path, address: LoraAddress, dit: DiTConfig, shapes: Shapes) -> Adapter:
    """Match a LoRA's tensors to the transformer's, or raise if it does not fit.

    `path` is this machine's copy of the file. `shapes` lists the transformer's tensors, with q, k and v both fused
    and separate.
    """
    stamp = file_stamp(path)
    header = read_header(path)
    pdd_heads = take_heads(path, header, shapes)
    _refuse_unsupported(path, header)
    layers, unparsed = _group_by_layer(path, header, address.variant)
    changes, unmatched = _match_layers(path, header, address, layers, dit, shapes)
    if not changes and not pdd_heads:
        raise H3Error(
            f"{path} changes no layer of H3's transformer: its keys are {listed(header.tensors, 3) or 'none'}. Choose "
            "a LoRA that was made for MiniMax-H3."
        )
    return Adapter(
        address=replace(address, digest=_digest(changes, pdd_heads)),
        changes=changes,
        pdd_heads=pdd_heads,
        left_out=tuple(sorted(unparsed + unmatched)),
        made_for=_made_for(address, layers),
        metadata=header.metadata,
        stamp=stamp,
    )


def _refuse_unsupported(path: Path, header: Header) -> None:
    for pattern, kind in UNSUPPORTED.items():
        for name in header.tensors:
            if re.search(pattern, name):
                raise H3Error(f"{path} is {kind} ({name}), which H3 Pool does not apply. Use a plain LoRA.")


def _group_by_layer(path: Path, header: Header, variant: str) -> tuple[_Layers, list[str]]:
    """Group a file's tensors by layer. Also return the names that are no LoRA keys, or are for the other variant."""
    keys = {}
    for name in header.tensors:
        if key := parse_key(name):
            keys[name] = key
    if len({key.for_references for key in keys.values()}) > 1:  # the file holds a LoRA for each variant
        keys = {name: key for name, key in keys.items() if key.for_references == (variant == REF2VA)}
    layers = defaultdict[str, dict[Role, _Entry]](dict)
    for name, key in keys.items():
        entries = layers[key.layer]
        if key.role in entries:
            raise H3Error(f"{path} has both {entries[key.role].name} and {name}. Export it with one adapter, once.")
        entries[key.role] = _Entry(name, key, header.tensors[name])
    for entries in layers.values():
        halves = [entries[role] for role in (Role.UP, Role.DOWN) if role in entries]
        if len(halves) == 1:
            raise H3Error(f"{path} has {halves[0].name} without its other half. Export or download it again.")
    return layers, [name for name in header.tensors if name not in keys]


def _match_layers(
    path: Path, header: Header, address: LoraAddress, layers: _Layers, dit: DiTConfig, shapes: Shapes
) -> tuple[dict[str, list[Change]], list[str]]:
    """Return the changes to each tensor, and the names of the LoRA's tensors that the transformer has no layer for."""
    scaling = AlphaScaling(path, header, address.variant, address.alpha, _default_alpha(address))
    qkv_order = declared_order(path, header.metadata)
    changes: dict[str, list[Change]] = {}
    unmatched: list[str] = []
    problems: dict[str, str] = {}  # why a layer does not fit, by its name in the file
    for layer, entries in layers.items():
        # DOWN and ALPHA are no changes by themselves: they belong to UP.
        for role in (Role.UP, Role.DIFF, Role.DIFF_BIAS, Role.VSA_GATE):
            if role not in entries:
                continue
            name, key, up = entries[role]
            down = entries[Role.DOWN].stored if role is Role.UP else None
            target = f"{layer}.bias" if role is Role.DIFF_BIAS else f"{layer}.weight"
            changes_absent_gate = VSA_GATE_LAYER in target and not dit.has_vsa_gates and role is not Role.VSA_GATE
            if role is Role.VSA_GATE and dit.has_vsa_gates:
                problems[key.layer_in_file] = (
                    "It brings FastH3's gates, and this one has its own. Use MiniMax-H3 itself"
                )
            elif target not in shapes or changes_absent_gate:
                unmatched.append(name)
                if down:
                    unmatched.append(entries[Role.DOWN].name)
            elif problem := _why_it_does_not_fit(target, up, down, shapes[target], dit):
                problems[key.layer_in_file] = problem
            else:
                order = qkv_order if qkv_order and layer.endswith("qkv_proj") else key.order
                change: Change = FullChange(difference=up, scale=address.strength, order=order)
                if down:
                    alpha_tensor = entries[Role.ALPHA].stored if Role.ALPHA in entries else None
                    scale = address.strength * scaling.scale(key, down.shape[0], alpha_tensor)
                    change = LowRankChange(up=up, down=down, scale=scale, order=order)
                changes.setdefault(target, []).append(change)
    if problems:
        names = sorted(problems)
        raise H3Error(f"{path} does not fit this transformer at {listed(names)}. {problems[names[0]]}.")
    return changes, unmatched


def _default_alpha(address: LoraAddress) -> float | None:
    """Return the alpha for a file that declares none, if its name implies one."""
    turbo = TURBO_NAME.search(file_name(address.path))
    # A conversion for ComfyUI either states its alpha or has it multiplied into the weights.
    return TURBO_ALPHA if turbo and "comfy" not in turbo["rest"].lower() else None


def _digest(changes: Mapping[str, list[Change]], pdd_heads: CarriedHeads | None) -> str:
    """Hash what the LoRA changes and by how much, with the first values of each of its matrices."""
    digest = hashlib.sha256()
    if pdd_heads:
        for up, _ in pdd_heads.tensors.values():
            digest.update(up.first_bytes(64))
    for target in sorted(changes):
        for change in changes[target]:
            digest.update(repr((target, change.scale, change.order)).encode())
            for stored in change.tensors:
                digest.update(repr(stored.shape).encode() + stored.first_bytes(64))
    return digest.hexdigest()


def _made_for(address: LoraAddress, layers: _Layers) -> str | None:
    if any(entry.key.for_references for entries in layers.values() for entry in entries.values()):
        return REF2VA
    return variant_from_name(file_name(address.path), abbreviated=True)


def _why_it_does_not_fit(
    target: str, up: Stored, down: Stored | None, wanted: tuple[int, ...], dit: DiTConfig
) -> str | None:
    """Return the cause and the remedy if a change cannot be added to `target`, whose shape is `wanted`. Else None."""
    matrices = [up] if down is None else [up, down]
    if not all(stored.dtype.is_floating_point and stored.nbytes for stored in matrices):
        return "Its values are not floating-point numbers: use the LoRA's unquantised file"
    if down is not None and not (len(up.shape) == len(down.shape) == 2 and up.shape[1] == down.shape[0]):
        return f"Its halves are {list(up.shape)} and {list(down.shape)}: export or download it again"
    given = up.shape if down is None else (up.shape[0], down.shape[1])
    if given == wanted:
        return None
    if ".adaln_proj." in target and len(given) == 2 and given[:1] == wanted[:1]:
        # Only the width of AdaLN's input differs, as it does between pruned and unpruned transformers.
        inputs = given[1]
        if inputs == dit.time_basis:
            return None  # the transformer's basis recovers the unpruned input
        if dit.time_table and inputs > dit.time_dim:
            return (
                "It was trained on an unpruned transformer, and this pruned one has no adaln_basis to convert it with. "
                "Use an unpruned transformer, or the LoRA's version for pruned ones"
            )
        if inputs < dit.time_dim:
            return "It was trained on a pruned transformer. Use that one, or the LoRA's version for unpruned ones"
    return f"It has {list(given)} where the transformer has {list(wanted)}. Choose a LoRA that was made for this one"
