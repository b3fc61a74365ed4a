"""One LoRA file, matched against a transformer's layers from its header: what it changes, and by how much."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from ...architecture import DiTConfig
from ...errors import H3Error
from ..safetensors_file import Stored, file_stamp, read_header
from ..variants import REF2VA
from .alpha import AlphaScaling
from .changes import Change
from .matching import VSA_GATE_LAYER, Entries, Matcher, Shapes, WideLayer, group_by_layer
from .metadata import LoraMetadata
from .names import file_name as file_name
from .names import listed as listed
from .pdd_heads import CarriedHeads, take_heads
from .roles import Role
from .row_order import RowOrders
from .trained_order import trained_order


@dataclass(frozen=True)
class LoraAddress:
    """What a worker needs to open a LoRA for itself, and to check that it has the same file as the caller."""

    path: str
    strength: float
    alpha: float | None
    variant: str  # that of the transformer which it is applied to
    digest: str = ""
    qkv_layout: str = "auto"
    # What turns a pruned transformer's time embedding into the unpruned one: a matrix [narrow, wide], with the mean as
    # one more row. It comes from a file that a worker need not have, and the digest covers it.
    time_basis: Tensor | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Adapter:
    """A LoRA file that has been checked against one transformer."""

    address: LoraAddress
    changes: dict[str, list[Change]]  # by the internal name of the tensor that they change
    pdd_heads: CarriedHeads | None
    unmatched: tuple[str, ...]  # keys that the transformer has no place for
    too_wide: dict[str, WideLayer]  # by its name in the file
    guesses: tuple[str, ...]  # warnings about what the file does not state clearly, each to follow its name
    made_for: str | None  # the variant that it was trained on, if its keys, its metadata or its name say
    metadata: LoraMetadata
    stamp: tuple[int, int] | None  # its `file_stamp` when it was opened

    @property
    def name(self) -> str:
        return file_name(self.address.path)

    @property
    def left_out(self) -> tuple[str, ...]:
        """All its keys that are not applied."""
        return tuple(sorted([*self.unmatched, *(key for layer in self.too_wide.values() for key in layer.keys)]))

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


def open_adapter(path: Path, address: LoraAddress, dit: DiTConfig, shapes: Shapes) -> Adapter:
    """Match a LoRA's tensors to the transformer's, or raise if it does not fit.

    `path` is this machine's copy of the file. `shapes` lists the transformer's tensors, with q, k and v both fused
    and separate.
    """
    stamp = file_stamp(path)
    header = read_header(path)
    pdd_heads = take_heads(path, header, shapes)
    layers, unparsed = group_by_layer(path, header, address.variant)
    keys = [entry.key for entries in layers.values() for entry in entries.values()]
    own_keys = [key for key in keys if f"{key.layer}.weight" in shapes]  # and not a text encoder's, say
    metadata = LoraMetadata(path, file_name(address.path), header.metadata, address.variant)
    trained = None if metadata.qkv_is_block_diagonal else trained_order(_fused_ups(layers, shapes), dit.heads, stamp)
    orders = RowOrders(metadata, own_keys, address.qkv_layout, trained)
    scaling = AlphaScaling(metadata, own_keys, address.alpha, trusted=orders.follows_metadata)
    basis_width = 0 if address.time_basis is None else address.time_basis.shape[1]
    matcher = Matcher(dit, shapes, basis_width, address.strength, scaling, orders)
    for layer, entries in layers.items():
        matcher.match(layer, entries)

    if matcher.problems:
        names = sorted(matcher.problems)
        raise H3Error(f"{path} does not fit this transformer at {listed(names)}. {matcher.problems[names[0]]}.")
    if not (matcher.changes or pdd_heads or matcher.too_wide):
        raise H3Error(
            f"{path} changes no layer of H3's transformer: its keys are {listed(header.tensors, 3) or 'none'}. Choose "
            "a LoRA that was made for MiniMax-H3."
        )
    guesses = [*orders.notices, *sorted(scaling.notices)]
    if address.alpha is not None and not any(change.rank for found in matcher.changes.values() for change in found):
        guesses.append("has no low-rank matrices for alpha to scale. Use its strength instead.")
    return Adapter(
        address=replace(address, digest=_digest(matcher.changes, pdd_heads, address.time_basis)),
        changes=matcher.changes,
        pdd_heads=pdd_heads,
        unmatched=tuple(sorted(unparsed + matcher.unmatched)),
        too_wide=matcher.too_wide,
        guesses=tuple(guesses),
        made_for=REF2VA if any(key.for_references for key in keys) else metadata.variant,
        metadata=metadata,
        stamp=stamp,
    )


def _fused_ups(layers: Mapping[str, Entries], shapes: Shapes) -> tuple[Stored, ...]:
    """Return the `up` matrices of the fused q, k and v. Any that does not fit is left for the matcher to report."""
    ups = {name: entries[Role.UP].stored for name, entries in layers.items() if Role.UP in entries}
    return tuple(
        up
        for name, up in ups.items()
        if name.endswith("qkv_proj") and len(up.shape) == 2 and up.shape[0] == shapes.get(f"{name}.weight", [None])[0]
    )


def _digest(changes: Mapping[str, list[Change]], pdd_heads: CarriedHeads | None, time_basis: Tensor | None) -> str:
    """Hash what the LoRA changes and by how much, with the first values of each of its matrices."""
    digest = hashlib.sha256(b"" if time_basis is None else time_basis.numpy().tobytes())
    if pdd_heads:
        for up, _ in pdd_heads.tensors.values():
            digest.update(up.first_bytes(64))
    for target in sorted(changes):
        for change in changes[target]:
            digest.update(repr((target, change.scale, change.order)).encode())
            for stored in change.tensors:
                digest.update(repr(stored.shape).encode() + stored.first_bytes(64))
    return digest.hexdigest()
