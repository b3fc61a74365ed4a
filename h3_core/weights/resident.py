"""A small network that stays on the device as a whole, until another needs the room."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .loader import Weights
from .offload import size_of

T = TypeVar("T")


class Resident(Generic[T]):
    """Builds a network at its first use, and again after it was evicted."""

    def __init__(self, weights: Weights, build: Callable[[Weights], T]) -> None:
        self._weights = weights
        self._build = build
        self._network: T | None = None

    @property
    def held(self) -> int:
        """Bytes on the device between uses."""
        return size_of(self._network)

    def get(self) -> T:
        if self._weights.in_place:  # keeping it would save no upload
            return self._build(self._weights)
        if self._network is None:
            self._network = self._build(self._weights)
        return self._network

    def shrink(self, room: float) -> None:
        if self.held > room:
            self._network = None
