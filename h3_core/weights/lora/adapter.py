"""One LoRA file, matched against a transformer's layers from its header: what it changes, and by how much."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...architecture import DiTConfig
from ...errors import H3Error
from ..component import declared_order
from ..json_config import Settings, number
from ..key_maps import FusedOrder
from ..safetensors_file import Header, Mapper, Stored, file_stamp, parse_json, read_header
from .key_formats import UNSUPPORTED, Key, Role, parse_key
from .pdd_heads import CarriedHeads, take_heads

# lightx2v's names, which are all that records how its files were trained.
TURBO_NAME = re.compile(r"minimax.?h3.(?:fl2v|ref2v)a?.turbo.(?P<steps>[1-9][0-9]?).?step(?P<rest>.*)", re.IGNORECASE)
TURBO_ALPHA = 8.0  # what lightx2v's own script applies to a file that declares none

Shapes = dict[str, tuple[int, ...]]
Group = dict[Role, tuple[str, Key]]  # one layer's keys, each with its name in the file


@dataclass(frozen=True)
class LoraAddress:
    """How the caller names a LoRA to a worker, which opens it for itself."""

    path: str
    strength: float
    alpha: float | None
    variant: str
    digest: str = ""


@dataclass(frozen=True)
class Change:
    """`scale · up · down`, or `scale · up`, is added to one tensor."""

    up: Stored
    down: Stored | None
    scale: float
    order: FusedOrder


@dataclass(frozen=True)
class Adapter:
    address: LoraAddress
    changes: dict[str, list[Change]]  # by tensor
    heads: CarriedHeads | None
    left_out: tuple[str, ...]  # keys that name nothing in the transformer
    made_for: str | None  # the variant, where the file tells
    metadata: dict[str, str]
    stamp: tuple[int, int] | None

    @property
    def name(self) -> str:
        return file_name(self.address.path)

    @property
    def gates(self) -> bool:
        return any("to_gate_compress" in name for name in self.changes)

    def bytes_in(self, prefix: str) -> int:
        """Of its changes to the tensors whose names match."""
        changes = (change for name, own in self.changes.items() if re.match(prefix, name) for change in own)
        return sum(change.up.nbytes + (change.down.nbytes if change.down else 0) for change in changes)


def file_name(path: str) -> str:
    """The path may be another machine's."""
    return re.split(r"[/\\]", path)[-1]


def listed(names: Collection[str], most: int = 5) -> str:
    return ", ".join([*names][:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def open_adapter(path: Path, address: LoraAddress, dit: DiTConfig, shapes: Shapes) -> Adapter:
    """`path` is this machine's copy. `shapes` are the transformer's tensors, with q, k and v both fused and apart."""
    stamp, header = file_stamp(path), read_header(path)
    heads = take_heads(path, header, shapes)
    _refuse_other_kinds(path, header)
    groups, left_out = _by_layer(path, header, address.variant)
    scale_of, order = _scaling(path, header, address), declared_order(path, header.metadata)
    changes, misfits = defaultdict[str, list[Change]](list), dict[str, str]()
    for layer, group in groups.items():
        stored = {role: header.tensors[name] for role, (name, _) in group.items()}
        for role in group.keys() - {Role.ALPHA, Role.DOWN}:
            (name, key), target = group[role], f"{layer}.{'bias' if role is Role.DIFF_BIAS else 'weight'}"
            down = stored.get(Role.DOWN) if role is Role.UP else None
            if role is Role.GATE and dit.gated:
                misfits[key.spelled] = "It brings FastH3's gates, and this one has its own. Use MiniMax-H3 itself"
            elif target not in shapes or ("to_gate_compress" in target and not dit.gated and role is not Role.GATE):
                left_out += [name, *([group[Role.DOWN][0]] if down else [])]
            elif problem := _misfit(target, stored[role], down, shapes[target], dit):
                misfits[key.spelled] = problem
            else:
                scale = address.strength * (scale_of(key, down.shape[0], stored.get(Role.ALPHA)) if down else 1.0)
                rows = order if order and layer.endswith("qkv_proj") else key.order
                changes[target].append(Change(stored[role], down, scale, rows))
    if misfits:
        problem = min(misfits.items())[1]
        raise H3Error(f"{path} does not fit this transformer at {listed(sorted(misfits))}. {problem}.")
    if not changes and not heads:
        raise H3Error(
            f"{path} changes no layer of H3's transformer: its keys are {listed(header.tensors, 3) or 'none'}. Choose "
            "a LoRA that was made for MiniMax-H3."
        )
    digest = hashlib.sha256(b"".join(up.first_bytes(64) for up, _ in heads.tensors.values()) if heads else b"")
    for target, own in sorted(changes.items()):
        for change in sorted(own, key=lambda change: change.down is None):
            digest.update(repr((target, change.up.shape, change.scale, change.order)).encode())
            digest.update(change.up.first_bytes(64))
            digest.update(change.down.first_bytes(64) if change.down else b"")
    address = LoraAddress(address.path, address.strength, address.alpha, address.variant, digest.hexdigest())
    return Adapter(
        address, dict(changes), heads, tuple(sorted(left_out)), _made_for(address, groups), header.metadata, stamp
    )


def _refuse_other_kinds(path: Path, header: Header) -> None:
    for pattern, kind in UNSUPPORTED.items():
        if found := next((name for name in header.tensors if re.search(pattern, name)), None):
            raise H3Error(f"{path} is {kind} ({found}), which H3 Pool does not apply. Use a plain LoRA.")


def _by_layer(path: Path, header: Header, variant: str) -> tuple[dict[str, Group], list[str]]:
    keys = {name: key for name in header.tensors if (key := parse_key(name))}
    if len({key.for_references for key in keys.values()}) > 1:  # it holds a LoRA for each transformer
        keys = {name: key for name, key in keys.items() if key.for_references == (variant == "ref2va")}
    groups = defaultdict[str, Group](dict)
    for name, key in keys.items():
        if key.role in (group := groups[key.layer]):
            raise H3Error(f"{path} has both {group[key.role][0]} and {name}. Export it with one adapter, once.")
        group[key.role] = name, key
    for group in groups.values():
        if (Role.UP in group) != (Role.DOWN in group):
            name, _ = group.get(Role.UP) or group[Role.DOWN]
            raise H3Error(f"{path} has {name} without its other half. Export or download it again.")
    return groups, [name for name in header.tensors if name not in keys]


def _made_for(address: LoraAddress, groups: Mapping[str, Group]) -> str | None:
    if any(key.for_references for group in groups.values() for _, key in group.values()):
        return "ref2va"
    return next((kind for kind in ("ref2va", "fl2va") if kind[:-1] in file_name(address.path).lower()), None)


def _misfit(target: str, up: Stored, down: Stored | None, wanted: tuple[int, ...], dit: DiTConfig) -> str | None:
    if not all(stored.dtype.is_floating_point and stored.nbytes for stored in (up, down or up)):
        return "Its values are not floating-point numbers: use the LoRA's unquantised file"
    if down is not None and not (len(up.shape) == len(down.shape) == 2 and up.shape[1] == down.shape[0]):
        return f"Its halves are {list(up.shape)} and {list(down.shape)}: export or download it again"
    given = up.shape if down is None else (up.shape[0], down.shape[1])
    if given == wanted:
        return None
    if ".adaln_proj." in target and len(given) == 2 and given[:1] == wanted[:1]:
        if given[1] == dit.time_basis:
            return None
        if dit.time_table and given[1] > dit.time_dim:
            return (
                "It was trained on an unpruned transformer, and this pruned one has no adaln_basis to convert it with. "
                "Use an unpruned transformer, or the LoRA's version for pruned ones"
            )
        if given[1] < dit.time_dim:
            return "It was trained on a pruned transformer. Use that one, or the LoRA's version for unpruned ones"
    return f"It has {list(given)} where the transformer has {list(wanted)}. Choose a LoRA that was made for this one"


def _scaling(path: Path, header: Header, address: LoraAddress) -> Callable[[Key, int, Stored | None], float]:
    """Gives `alpha / rank` for a layer, from its key, its rank and its own alpha tensor."""
    peft, mapper = _peft_settings(path, header, address.variant), Mapper()
    declared = Settings([(f"The metadata of {path}", header.metadata)])
    turbo = TURBO_NAME.search(file_name(address.path))
    usual = TURBO_ALPHA if turbo and "comfy" not in turbo["rest"].lower() else None  # conversions state or fold theirs

    def text_number(text: str) -> float | None:
        return None if text == "None" else number(float(text))

    def patterns(values: Any) -> dict[str, float]:
        return {pattern: number(alpha) for pattern, alpha in dict(**values).items()}

    def scale(key: Key, rank: int, own: Stored | None) -> float:
        if address.alpha is None and own is not None:
            values = mapper.view(own).flatten()[:2].float().tolist()
            if len(values) != 1 or not math.isfinite(values[0]):
                raise H3Error(f"{path} has an unusable alpha for {key.spelled}. Set alpha, or download it again.")
            return values[0] / rank
        if key.layer.endswith("qkv_proj") and header.metadata.get("qkv_fusion", "").startswith("block diagonal"):
            rank = max(1, rank // 3)  # three LoRAs side by side
        alpha = address.alpha
        if alpha is None:
            special = peft.get(patterns, dict[str, float](), "alpha_pattern")
            alpha = next((value for pattern, value in special.items() if _names(pattern, key.spelled)), None)
        if alpha is None:
            alpha = peft.get(number, None, "lora_alpha")
        if alpha is None:
            alpha = declared.get(text_number, usual, "alpha", "lora_alpha", "ss_network_alpha")
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if peft.get(bool, False, "use_rslora") else rank)

    return scale


def _names(pattern: str, layer: str) -> bool:
    """PEFT's patterns are regular expressions, but in practice a name or its ending. A file's are never run."""
    name = pattern.replace("\\", "").removeprefix(".*").removesuffix("$")
    return layer == name.removeprefix("^") or layer.endswith(f".{name.removeprefix('.')}")


def _peft_settings(path: Path, header: Header, variant: str) -> Settings:
    """diffusers keeps PEFT's configuration in the metadata, and PEFT itself in a file beside the weights."""
    if "lora_adapter_metadata" not in header.metadata:
        return Settings.read(*([path.with_name("adapter_config.json")] if path.stem == "adapter_model" else []))
    source = f"The lora_adapter_metadata of {path}"
    values = parse_json(header.metadata["lora_adapter_metadata"], source)
    prefixes = ("transformer.", "transformer_ref.")[:: -1 if variant == "ref2va" else 1]
    return Settings(
        (source, {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)})
        for prefix in (*prefixes, "")
    )
