"""What a simulated worker writes down, and the counts that follow from it."""

from collections import Counter
from typing import NamedTuple

KERNELS = ("matmul", "convolution", "attention", "pass")  # a pass is any other kernel: memory bounds its speed
FALLBACKS = ("kitchen eager", "math")


class Access(NamedTuple):
    """A kernel's or a copy's use of memory: rows of `width` bytes, `pitch` apart, from `start` to `stop`."""

    space: object  # names one segment of a card's memory, or one pinned host buffer
    start: int
    stop: int
    pitch: int
    width: int
    writes: bool


class Work(NamedTuple):
    """One kernel or copy."""

    name: str
    kind: str  # one of KERNELS, or "upload", "download" or "host copy"
    backend: str
    bytes: int
    operations: int = 0
    bits: int = 16  # of a matmul's or a convolution's operands
    quantised_rows: int = 0
    accesses: tuple[Access, ...] = ()
    allocated: int = 0  # the bytes of all tensors on the card when it was queued
    source: str = ""  # the line that asked for it


class Step(NamedTuple):
    """What a host thread or a stream does next, once the steps named in `after` are complete."""

    actor: tuple
    name: tuple
    after: tuple = ()
    work: Work | None = None
    # "launch" where a thread queues work, "synchronise" where it waits for the card, "reuse" where it is given memory
    # that another thread has freed, and "shortage" where it is refused memory.
    host: str = ""


class Record:
    """The steps of one or more workers."""

    def __init__(self, steps):
        self.steps = steps
        self.work = [step.work for step in steps if step.work]

    def on_card(self, index):
        return Record([step for step in self.steps if step.actor[0] == index])

    @property
    def launches(self):
        return sum(work.kind in KERNELS for work in self.work)

    @property
    def synchronisations(self):
        return sum(step.host == "synchronise" for step in self.steps)

    @property
    def shortages(self):
        return sum(step.host == "shortage" for step in self.steps)

    @property
    def quantised_rows(self):
        return sum(work.quantised_rows for work in self.work)

    @property
    def peak_bytes(self):
        return max(work.allocated for work in self.work)

    def bytes(self, kind):
        return sum(work.bytes for work in self.work if work.kind == kind)

    def int8_operations(self):
        return sum(work.operations for work in self.work if work.kind == "matmul" and work.bits == 8)

    def backends(self, kind):
        return Counter(work.backend for work in self.work if work.kind == kind)

    @property
    def fallbacks(self):
        return Counter((work.backend, work.source) for work in self.work if work.backend in FALLBACKS)
