"""What the loader tells a run's adapters about the linear layer that it is building."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...ops.linear import OutputParts
from ...ops.lora import Place, Widen
from .changes import Change, Projection


@dataclass(frozen=True)
class StoredLayer:
    """The whole layer as the transformer's file has it. Only DoRA reads it."""

    rows: Callable[[int, range], Tensor]  # (part, units) -> float32 [units, unit, inputs] on the device
    bias: Callable[[], Tensor] | None  # that of the shard's rows, on the device
    is_meta: bool  # the layer is built only to measure it, so no value is needed


@dataclass(frozen=True)
class LayerShard:
    """The part of a linear layer that a rank holds: these `units` of each of its `parts`, and these input `columns`."""

    name: str
    parts: OutputParts
    units: range
    columns: slice
    place: Place
    widen: Widen | None = None  # set for AdaLN's projections
    stored: StoredLayer | None = None  # None for a layer that is not read from the file as it is


class Patch(NamedTuple):
    """One change as it meets one part of a layer."""

    source: Hashable  # identifies the change within a run. All parts of a fused change have the same.
    change: Change
    part: int
    projection: Projection  # which rows of the change are this part's
