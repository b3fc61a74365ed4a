"""A network's blocks under a memory budget: as many as fit stay on the device, and the rest stream through it."""

import math
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..runtime.memory import resident_count
from .loader import Weights
from .lora.sharding import Patches

T = TypeVar("T")

GOLDEN = (math.sqrt(5) - 1) / 2


def size_of(value: object) -> int:
    """The bytes of the tensors in a layer or a block."""
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value if isinstance(value, (list, tuple)) else vars(value).values() if hasattr(value, "__dict__") else ()
    return sum(size_of(part) for part in parts if not isinstance(part, type))


class OffloadedBlocks(Generic[T]):
    """A streamed block is simply built again from the mapped files for each use, so it needs no copy on the host."""

    def __init__(self, weights: Weights, count: int, build: Callable[[Weights], T]) -> None:
        self._weights, self._build = weights, build
        # First those that the step cache runs at every step. However many of the rest stay, the others lie evenly
        # between them, which leaves the most time for transfers.
        self._order = sorted(range(count), key=lambda index: (1 < index < count - 1) * (index * GOLDEN % 1))
        self._sizes: list[int] = []  # in that order
        self._bases: dict[int, dict[Hashable, Any]] = {}  # the resident blocks' layers, which outlast any LoRA
        self._blocks: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._order)

    @property
    def streamed(self) -> int:
        return len(self) - len(self._blocks)

    @property
    def held(self) -> int:
        """Bytes on the device between uses."""
        return sum(size for index, size in zip(self._order, self._sizes, strict=False) if index in self._bases)

    def measure(self) -> int:
        """What `held` would be with nothing streamed."""
        if not self._sizes:
            hollow = replace(self._weights, device=torch.device("meta"))
            self._sizes = [size_of(self._build(hollow.at(str(index)))) for index in self._order]
        return sum(self._sizes)

    def patch(self, patches: Patches) -> None:
        """Takes effect with the next `fill`."""
        pattern = rf"^{self._weights.prefix}\d+\.(?!adaln_proj)"
        if patches.identity(pattern) != self._weights.patches.identity(pattern):
            self._weights, self._sizes = replace(self._weights, patches=patches), []
            self._blocks.clear()

    def shrink(self, room: float) -> None:
        for index in reversed(self._order):
            if self._bases and (room <= 0 or self.held > room):
                self._drop(index)

    def fill(self, room: float = math.inf) -> None:
        """Keep as many blocks as `room` allows. Those that are there already are not read again."""
        self.measure()
        count = resident_count(self._sizes, room)
        for index in self._order[count:]:
            self._drop(index)
        for index in self._order[:count]:
            if index not in self._blocks:
                own = replace(self._weights.at(str(index)), kept=self._bases.setdefault(index, {}))
                self._blocks[index] = self._build(own)
                if not own.in_place:
                    own.forget()

    def _drop(self, index: int) -> None:
        self._blocks.pop(index, None)
        if self._bases.pop(index, None) is not None:
            self._weights.at(str(index)).forget()

    def run(self, use: Callable[[int, T], None], indices: Iterable[int] | None = None) -> None:
        """Use these blocks in turn, while another thread fetches the next streamed one. No other is transferred."""
        wanted = list(range(len(self)) if indices is None else indices)
        to_fetch = (index for index in wanted if index not in self._blocks)
        with ThreadPoolExecutor(1) as loader:
            coming = self._fetch(loader, next(to_fetch, None))
            for index in wanted:
                if index in self._blocks:
                    use(index, self._blocks[index])
                    continue
                assert coming is not None
                # The order matters. The last block is let go only when no copy is under way, and the next copy, which
                # may be given its memory, waits for all the work that was queued on it.
                block = coming.result()
                coming = self._fetch(loader, next(to_fetch, None))
                use(index, block)
                self._weights.at(str(index)).used()

    def _fetch(self, loader: ThreadPoolExecutor, index: int | None) -> Future[T] | None:
        if index is None:
            return None
        side_stream = self._weights.side_stream()

        def build() -> T:
            with side_stream():
                return self._build(self._weights.at(str(index)))

        return loader.submit(build)
