"""What the planner knows about the devices and the links between them. It is measured, or described by the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from ..runtime.memory import usable

DISK_RATE = 1.5e9  # bytes a second, assumed for files that are not in the page cache
TERA = 1e12


@dataclass(frozen=True)
class Card:
    """One rank's device."""

    model: str
    free: int | None  # bytes that the rank could use; None for no limit
    tflops: float  # of a large matmul in bfloat16, or in float32 where the device lacks that
    machine: int = 0
    upload: float | None = None  # bytes a second from the host; None where weights are used in place
    ram: int | None = None  # bytes available on its machine
    budget: int | None = None  # the user's limit, in bytes
    int8: bool = False  # it has comfy-kitchen's int8 kernels, which need little memory and take int8 input
    int8_tops: float | None = None  # of its int8 matmul; None where int8 layers are dequantised
    memory_rate: float | None = None  # bytes a second, read and written; None leaves memory passes uncounted
    attention_tflops: float | None = None  # of the run's dense kernel; None takes the matmul's rate
    dense_backend: str = "sdpa"  # that kernel's backend, which decides the memory that it needs
    sparse_in_int8: bool = False  # the run's sparse kernel multiplies in int8, whatever the dense one does

    @property
    def memory(self) -> int | None:
        """The lower of the free memory and the user's budget."""
        return min((limit for limit in (self.free, self.budget) if limit is not None), default=None)

    @property
    def room(self) -> float:
        """The bytes for weights and activations, after the reserve."""
        return math.inf if self.memory is None else max(1, usable(self.memory))

    def matmul_seconds(self, operations: float, int8: bool = False) -> float:
        """Estimate a matmul's time. `int8` says that its weights are stored so."""
        rate = self.int8_tops if int8 and self.int8_tops else self.tflops
        return operations / (rate * TERA)

    def attention_seconds(self, operations: float, sparse: bool = False) -> float:
        """Estimate attention's time. A sparse kernel is taken to be as fast as a dense one on the work that it does."""
        rate = self.attention_tflops or self.tflops
        if sparse and self.sparse_in_int8:
            rate = max(rate, self.int8_tops or 0)
        return operations / (rate * TERA)

    def pass_seconds(self, moved_bytes: float) -> float:
        """Estimate the time of kernels that only read and write memory, such as norms."""
        return moved_bytes / self.memory_rate if self.memory_rate else 0.0

    def upload_seconds(self, moved_bytes: float) -> float:
        return moved_bytes / self.upload if self.upload else 0.0


@dataclass(frozen=True)
class Hardware:
    """All the ranks' devices, and their links."""

    cards: tuple[Card, ...]
    link: float  # bytes a second that a rank can send within a machine
    network: float  # and between machines
    overlaps: bool = True  # transfers proceed during compute; on CPUs they take the same cores

    def within(self, budgets: Sequence[int]) -> "Hardware":
        """Apply the user's budgets: one for all cards, one for each, or none."""
        if not budgets:
            return self
        cards = (replace(card, budget=budget) for card, budget in zip(self.cards, cycle(budgets), strict=False))
        return replace(self, cards=tuple(cards))

    def send_rate(self, ranks: Sequence[int]) -> float:
        """Return the bytes a second that each of these ranks can send to the others."""
        machines = {self.cards[rank].machine for rank in ranks}
        return self.link if len(machines) == 1 else self.network
