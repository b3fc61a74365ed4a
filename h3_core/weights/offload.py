"""Block offload under a memory budget: as many as fit stay on the device, and the rest stream through it."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..runtime.memory import resident_count
from .loader import Weights
from .lora.sharding import Patches

T = TypeVar("T")

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def size_of(value: object) -> int:
    """Return the bytes of the tensors in a layer or a block. One that it refers to twice counts once."""
    return sum({id(tensor): tensor.nbytes for tensor in _tensors_in(value)}.values())


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, partial):
        yield from _tensors_in([value.args, value.keywords])
    elif hasattr(value, "__dict__") and not isinstance(value, (type, Enum)):
        yield from _tensors_in(vars(value))


def _residency_order(count: int) -> list[int]:
    """Return the blocks in the order in which they earn a place on the device.

    The first two and the last lead, because the step cache runs them at every step. The rest follow a low-discrepancy
    sequence: however many stay, the offloaded ones lie evenly between them, which leaves the most time for transfers.
    """
    always_run = [index for index in range(count) if index < 2 or index == count - 1]
    others = [index for index in range(count) if index not in always_run]
    return always_run + sorted(others, key=lambda index: index * GOLDEN_RATIO % 1)


class OffloadedBlocks(Generic[T]):
    """A network's blocks, of which some are resident on the device and the others are streamed to it for each use.

    A streamed block is simply built again from the mapped files, so it needs no copy on the host.
    """

    def __init__(self, weights: Weights, count: int, build: Callable[[Weights], T]) -> None:
        self._weights = weights
        self._build = build
        self._order = _residency_order(count)
        self._sizes: list[int] = []  # in that order
        self._bases: dict[int, dict[Hashable, Any]] = {}  # the resident blocks' layers, which outlast any LoRA
        self._resident: dict[int, T] = {}
        self._visiting: dict[int, T] = {}  # the streamed block that is in use

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> T:
        """Return a block that `prefetched` has just yielded. Keeping it would keep its memory."""
        return self._resident[index] if index in self._resident else self._visiting[index]

    @property
    def streamed(self) -> int:
        return len(self) - len(self._resident)

    @property
    def held(self) -> int:
        """The bytes that stay on the device between uses."""
        return sum(size for index, size in zip(self._order, self._sizes, strict=False) if index in self._bases)

    def measure(self) -> int:
        """Return what `held` would be with nothing streamed."""
        if not self._sizes:
            on_meta = replace(self._weights, device=torch.device("meta"))
            self._sizes = [size_of(self._build(on_meta.at(str(index)))) for index in self._order]
        return sum(self._sizes)

    def patch(self, patches: Patches) -> None:
        """Change the LoRAs. It takes effect with the next `fill`."""
        pattern = rf"^{self._weights.prefix}\d+\.(?!adaln_proj)"
        if patches.identity(pattern) != self._weights.patches.identity(pattern):
            self._weights = replace(self._weights, patches=patches)
            self._sizes = []
            self._resident.clear()

    def shrink(self, budget_bytes: float) -> None:
        """Offload blocks until the rest fit the budget."""
        for index in reversed(self._order):
            if self._bases and (budget_bytes <= 0 or self.held > budget_bytes):
                self._drop(index)

    def fill(self, budget_bytes: float = math.inf) -> None:
        """Keep as many blocks resident as the budget allows. Those that are there already are not read again."""
        self.measure()
        count = resident_count(self._sizes, budget_bytes)
        for index in self._order[count:]:
            self._drop(index)
        for index in self._order[:count]:
            if index not in self._resident:
                weights = replace(self._weights.at(str(index)), kept=self._bases.setdefault(index, {}))
                self._resident[index] = self._build(weights)
                if not weights.in_place:
                    weights.forget()

    def _drop(self, index: int) -> None:
        self._resident.pop(index, None)
        if self._bases.pop(index, None) is not None:
            self._weights.at(str(index)).forget()

    def prefetched(self, indices: Iterable[int] | None = None) -> Iterator[int]:
        """Yield each index once its block is on the device, while another thread fetches the next streamed one."""
        wanted = list(range(len(self)) if indices is None else indices)
        to_fetch = (index for index in wanted if index not in self._resident)
        try:
            with ThreadPoolExecutor(1) as loader:
                arriving = self._fetch(loader, next(to_fetch, None))
                for index in wanted:
                    if index in self._resident:
                        yield index
                        continue
                    assert arriving is not None
                    # The order matters. The previous streamed block is freed only when no copy is under way, and the
                    # next copy, which may be given its memory, waits for all the work that was queued on it.
                    self._visiting = {index: arriving.result()}
                    arriving = self._fetch(loader, next(to_fetch, None))
                    yield index
                    self._weights.at(str(index)).used()
        finally:
            self._visiting = {}

    def _fetch(self, loader: ThreadPoolExecutor, index: int | None) -> Future[T] | None:
        if index is None:
            return None
        side_stream = self._weights.side_stream()

        def build() -> T:
            with side_stream():
                return self._build(self._weights.at(str(index)))

        return loader.submit(build)
