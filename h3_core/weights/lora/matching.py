"""Turns the tensors of a LoRA file into changes to the transformer's, one layer at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...architecture import DiTConfig
from ...errors import H3Error
from ..key_maps import is_attention_hint
from ..safetensors_file import Header, Stored
from ..variants import REF2VA
from .alpha import AlphaScaling
from .changes import AdapterKind, Change, FullChange, MisfitError
from .dora import DoraChange
from .key_formats import UNSUPPORTED, Key, parse_key
from .kinds import adapter_kinds
from .roles import Role
from .row_order import RowOrders

VSA_GATE_LAYER = "to_gate_compress"

Shapes = dict[str, tuple[int, ...]]


class Entry(NamedTuple):
    """One tensor of a LoRA file."""

    name: str  # as in the file
    key: Key
    stored: Stored


Entries = Mapping[str, Entry]  # one layer's tensors, by role


def group_by_layer(path: Path, header: Header, variant: str) -> tuple[Mapping[str, Entries], list[str]]:
    """Group a file's tensors by layer. Also return the names that are no LoRA keys, or are for the other variant."""
    names = [name for name in header.tensors if not is_attention_hint(name)]
    for pattern, kind in UNSUPPORTED.items():
        if found := next((name for name in names if re.search(pattern, name)), None):
            raise H3Error(f"{path} is {kind} ({found}), which H3 Pool does not apply. Use a LoRA, LoKr, LoHa or DoRA.")
    keys = {name: key for name in names if (key := parse_key(name))}
    if len({key.for_references for key in keys.values()}) > 1:  # the file holds a LoRA for each variant
        keys = {name: key for name, key in keys.items() if key.for_references == (variant == REF2VA)}
    layers = defaultdict[str, dict[str, Entry]](dict)
    for name, key in keys.items():
        entries = layers[key.layer]
        if key.role in entries:
            raise H3Error(f"{path} has both {entries[key.role].name} and {name}. Export it with one adapter, once.")
        entries[key.role] = Entry(name, key, header.tensors[name])
    return layers, [name for name in names if name not in keys]


class WideLayer(NamedTuple):
    """An AdaLN layer of a LoRA that is left out for want of a time basis."""

    inputs: int
    keys: tuple[str, ...]


class Matcher:
    """Collects what one LoRA does to a transformer. `basis_width` is that of the time basis that came with it, or 0."""

    def __init__(
        self,
        dit: DiTConfig,
        shapes: Shapes,
        basis_width: int,
        strength: float,
        scaling: AlphaScaling,
        orders: RowOrders,
    ) -> None:
        self._dit = dit
        self._shapes = shapes
        self._convertible_widths = {dit.time_basis, basis_width}
        self._strength = strength
        self._scaling = scaling
        self._orders = orders
        self.changes: dict[str, list[Change]] = {}  # by the internal name of the tensor that they change
        self.unmatched: list[str] = []  # the names of tensors that the transformer has no place for
        self.too_wide: dict[str, WideLayer] = {}  # by its name in the file
        self.problems: dict[str, str] = {}  # why a layer does not fit, by its name in the file

    def match(self, layer: str, entries: Entries) -> None:
        """Take in one layer's tensors."""
        groups = [(kind, kind.roles, "weight") for kind in adapter_kinds()]
        groups += [(FullChange, (Role.VSA_GATE,), "weight"), (FullChange, (Role.DIFF_BIAS,), "bias")]
        unused = {role: entry for role, entry in entries.items() if role != Role.ALPHA}
        for kind, roles, tensor in groups:
            own = {role: unused.pop(role) for role in roles if role in unused}
            if not own:
                continue
            magnitude = None
            if kind is not FullChange:
                magnitude = unused.pop(Role.DORA_SCALE, None) or unused.pop(Role.DORA_MAGNITUDE, None)
            try:
                self._add(f"{layer}.{tensor}", kind, own, magnitude, entries.get(Role.ALPHA))
            except MisfitError as error:
                self.problems[next(iter(own.values())).key.layer_in_file] = str(error)
        self.unmatched += [entry.name for entry in unused.values()]

    def _add(
        self, target: str, kind: type[AdapterKind], own: Entries, magnitude: Entry | None, alpha: Entry | None
    ) -> None:
        entries = [*own.values(), magnitude] if magnitude else [*own.values()]
        name, key, _ = entries[0]
        try:
            change = kind.of({role: entry.stored for role, entry in own.items()}, self._orders.of(key))
        except KeyError:
            raise MisfitError(f"It has {name} without its other half. Export it again") from None
        if key.role == Role.VSA_GATE and self._dit.has_vsa_gates:
            raise MisfitError("It brings FastH3's gates, and this one has its own. Use MiniMax-H3 itself")
        changes_absent_gate = VSA_GATE_LAYER in target and not self._dit.has_vsa_gates and key.role != Role.VSA_GATE
        if target not in self._shapes or changes_absent_gate:
            self.unmatched += [entry.name for entry in entries]
            return
        if not all(entry.stored.dtype.is_floating_point and entry.stored.nbytes for entry in entries):
            raise MisfitError("Its values are not floating-point numbers: use the LoRA's unquantised file")
        if self._needs_time_basis(target, change.shape):
            if magnitude:  # DoRA divides by the norms of the unpruned weight, which no basis brings back
                self.unmatched += [entry.name for entry in entries]
                return
            if change.shape[1] not in self._convertible_widths:
                self.too_wide[key.layer_in_file] = WideLayer(change.shape[1], tuple(entry.name for entry in entries))
                return
        scale = self._scaling.scale(key, change.rank, alpha.stored if alpha else None) if change.rank else 1.0
        if magnitude is None:
            change = replace(change, scale=self._strength * scale)
        elif target.endswith("_out.weight") and self._dit.output_heads > 1:
            raise MisfitError("A DoRA cannot rescale PDD's output heads. Use it on MiniMax-H3 itself")
        else:
            is_pefts = magnitude.key.role == Role.DORA_MAGNITUDE
            change = DoraChange.around(replace(change, scale=scale), magnitude.stored, self._strength, is_pefts)
        self.changes.setdefault(target, []).append(change)

    def _needs_time_basis(self, target: str, given: tuple[int, ...]) -> bool:
        """Return whether a change was made for the unpruned form of `target`. Raises unless it is that, or fits."""
        wanted = self._shapes[target]
        if given == wanted:
            return False
        if ".adaln_proj." in target and len(given) == len(wanted) == 2 and given[0] == wanted[0]:
            # Only the width of AdaLN's input differs, as it does between pruned and unpruned transformers.
            if self._dit.time_table and given[1] > wanted[1]:
                return True
            if given[1] < wanted[1]:
                raise MisfitError(
                    "It was trained on a pruned transformer. Use that one, or the LoRA's version for unpruned ones"
                )
        raise MisfitError(
            f"It has {list(given)} where the transformer has {list(wanted)}. Choose a LoRA that was made for this one"
        )
