"""A rank's memory budget, and the rules for keeping to it that the planner and the workers share."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..errors import H3Error

GIB = 2**30
MAX_RESERVE = 5 * GIB // 2
CHUNK_TOKENS = 8192  # the same under every budget, because a matmul may round differently with more rows
STREAM_SLOTS = 2  # the streamed block in use, and the one arriving
SPARSE_HEADS = 8  # that sparse attention copies into tiles at once
LEAST_BYTES = 4096  # a bare number below this counts GiB; from here on it can only mean bytes

Budget = str | float | Sequence[str | float] | None

_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def budgets(memory: Budget) -> tuple[int, ...]:
    """Parse the `memory` setting to bytes: one figure for all ranks, one for each, or none."""
    if memory is None or (isinstance(memory, str) and memory.strip().lower() in ("", "auto")):
        return ()
    if isinstance(memory, str):
        entries: Sequence[str | float] = memory.split(",")
    else:
        entries = memory if isinstance(memory, Sequence) else [memory]
    sizes = tuple(_bytes(str(entry)) for entry in entries)
    if not sizes or not all(sizes):
        raise H3Error(f'memory is {memory!r:.60}. Give a size like "14GiB", or one for each device like "14GiB,22GiB".')
    return sizes


def _bytes(text: str) -> int:
    """Parse one size, or return 0 if the text is not one."""
    match = re.fullmatch(r"\s*([0-9]{0,15}\.?[0-9]{1,24}(?:e-[0-9]{1,2})?)\s*([a-z]*)\s*", text.lower())
    if not match:
        return 0
    number = float(match[1])
    unit = match[2] or ("gib" if number < LEAST_BYTES else "b")
    return math.ceil(number * _UNITS.get(unit, 0))


def size_text(count: float) -> str:
    unit = next((unit for unit in ("GiB", "MiB") if count >= _UNITS[unit.lower()] / 10), "KiB")
    return f"{count / _UNITS[unit.lower()]:.1f} {unit}" if count else "0"


def usable(budget: int) -> int:
    """Return the budget less a reserve for the libraries' buffers and for fragmentation."""
    return budget - min(budget // 10, MAX_RESERVE)


def resident_count(sizes: Sequence[float], room: float) -> int:
    """Count the blocks, taken in order, that stay on the device. The rest need room to stream through."""
    if sum(sizes) <= room or len(sizes) <= STREAM_SLOTS:
        return len(sizes)
    return sum(total + STREAM_SLOTS * max(sizes) <= room for total in accumulate(sizes))


def chunks(tokens: int, most: int | None = None) -> list[slice]:
    """Split the tokens evenly. Working on one at a time keeps temporaries small however long the clip is."""
    count = max(1, math.ceil(tokens / (most or CHUNK_TOKENS)))
    return [slice(start, stop) for start, stop in pairwise(tokens * index // count for index in range(count + 1))]
