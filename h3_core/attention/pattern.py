"""An attention pattern says which keys each query sees. The kernel that computes dense attention is chosen apart."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ..runtime.devices import Device
from .kernel import Attend

Grid = tuple[int, int, int]  # of a video's tokens: frames, down, across
Segment = (
    int | Grid
)  # of the packed sequence: that many tokens, or a video. The last two are the clip's audio and video.

SIGMA_ROUNDING = 1e-6


def sigma_within(sigma: float, first: float, last: float) -> bool:
    """Tell whether a sigma lies from `first` down to `last`. One on an edge does, also if it went through float32."""
    return last - SIGMA_ROUNDING <= sigma <= first + SIGMA_ROUNDING


def token_count(segments: Sequence[Segment]) -> int:
    return sum(segment if isinstance(segment, int) else math.prod(segment) for segment in segments)


class Position(NamedTuple):
    """Where in a run an attention call is."""

    step: int = 0
    sigma: float = 1.0  # the video's
    block_index: int = 0


class PatternKernel(NamedTuple):
    """The kernel that a worker chose for a pattern."""

    label: str | None  # what the report calls it; None if attention stays dense on this device
    notices: tuple[str, ...] = ()  # for the user: where it departs from the settings

    @property
    def in_int8(self) -> bool:
        """Whether it multiplies in int8, which a kernel's label always says."""
        return "int8" in (self.label or "")


class PatternAttention(Protocol):
    """A pattern, built for one sequence on one device."""

    tile_of_token: Tensor | None  # which row of the coarse result each token takes, for a pattern that has one

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, position: Position) -> tuple[Tensor, Tensor | None]:
        """Attend over the whole sequence, for some heads. Each is [tokens, heads, D], and so is the result.

        The second result is VSA's coarse one, [tiles, heads, D], which a block's gate adds to the first.
        """


class Pattern(ABC):
    """The settings of a pattern. A subclass is a frozen dataclass, which travels whole to the workers."""

    supports_ring: ClassVar[bool] = False  # Ring sees only a part of the keys at a time
    prefers_int8: ClassVar[bool] = False  # it takes an int8 kernel on a card that has every kernel

    @abstractmethod
    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> PatternKernel:
        """Choose the pattern's own kernel on a worker."""

    @abstractmethod
    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> PatternAttention | None:
        """Prepare for one sequence. `dense` serves the queries, steps and blocks that see every key."""

    @abstractmethod
    def density(self, segments: Sequence[Segment]) -> float:
        """Return its work as a share of dense attention's, averaged over the run, for the planner."""

    @abstractmethod
    def workspace_bytes(
        self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int, in_int8: bool
    ) -> int:
        """Return the memory that a call needs beside q, k, v and the result. `in_int8` is PatternKernel's."""

    @abstractmethod
    def report(self, sigmas: Sequence[float]) -> dict[str, Any]:
        """Return its entries in a run's report. `sigmas` has each step's, or is empty if attention stayed dense."""

    def dense_reason(self, segments: Sequence[Segment]) -> str | None:
        """Return why a sparse pattern leaves this sequence dense, if it does."""
        return None

    @property
    def covers_controlnets(self) -> bool:
        """Whether a ControlNet's blocks take it too. Under VSA they stay dense: they were not trained with it."""
        return False


@dataclass(frozen=True)
class Dense(Pattern):
    """Every query sees every key. The dense kernel does it all, so there is nothing to build."""

    supports_ring: ClassVar[bool] = True

    def describe(self, device: Device, dtype: torch.dtype, head_dim: int) -> PatternKernel:
        return PatternKernel(None)

    def build(
        self, segments: Sequence[Segment], dense: Attend, device: Device, dtype: torch.dtype, head_dim: int
    ) -> None:
        return None

    def density(self, segments: Sequence[Segment]) -> float:
        return 1.0

    def workspace_bytes(
        self, segments: Sequence[Segment], heads: int, head_dim: int, value_bytes: int, in_int8: bool
    ) -> int:
        return 0

    def report(self, sigmas: Sequence[float]) -> dict[str, Any]:
        return {}


DENSE = Dense()
