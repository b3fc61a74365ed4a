"""Who holds what in a `tensor × ulysses × ring` mesh. Pure arithmetic: every rank derives the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

# What Ulysses sends: q, k and v; the block's input, for each rank to project its own heads; or that input in int8.
QKV, INPUT, INT8_INPUT = EXCHANGES = "qkv", "input", "int8 input"


class Place(NamedTuple):
    """A rank's index along each axis. Tensor neighbours talk most, so they get adjacent ranks."""

    tensor: int
    ulysses: int
    ring: int


def divide(total: int, shares: Sequence[float], least: int = 1) -> list[range]:
    """Cut `range(total)` into one run per share, in proportion, and none shorter than `least`."""
    if total < least * len(shares):
        raise ValueError(f"{total} cannot be cut into {len(shares)} runs of at least {least}")
    ideal = [total * share / sum(shares) for share in shares]
    sizes = [max(least, int(size)) for size in ideal]
    parts = range(len(shares))
    while sum(sizes) < total:
        sizes[max(parts, key=lambda i: ideal[i] - sizes[i])] += 1
    while sum(sizes) > total:
        sizes[max((i for i in parts if sizes[i] > least), key=lambda i: sizes[i] - ideal[i])] -= 1
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@dataclass(frozen=True)
class Layout:
    tensor: int
    ulysses: int
    ring: int
    shares: tuple[float, ...]  # each rank's part of the work, in any unit
    exchange: str = QKV
    head_chunks: int = 1  # groups of heads, of which one travels while another is attended to

    @property
    def size(self) -> int:
        return self.tensor * self.ulysses * self.ring

    def __str__(self) -> str:
        degrees = (("TP", self.tensor), ("Ulysses", self.ulysses), ("Ring", self.ring))
        text = " x ".join(f"{name} {degree}" for name, degree in degrees if degree > 1) or "one rank"
        return text if len(set(self.shares)) == 1 else f"{text}, shares {','.join(f'{s:g}' for s in self.shares)}"

    def place(self, rank: int) -> Place:
        shard, tensor = divmod(rank, self.tensor)
        return Place(tensor, shard % self.ulysses, shard // self.ulysses)

    def groups(self, axis: str) -> tuple[tuple[int, ...], ...]:
        """The ranks, parted into the groups that differ only along `axis`."""
        stride, count = {
            "tensor": (1, self.tensor),
            "ulysses": (self.tensor, self.ulysses),
            "ring": (self.tensor * self.ulysses, self.ring),
        }[axis]
        firsts = (rank for rank in range(self.size) if rank // stride % count == 0)
        return tuple(tuple(range(first, first + stride * count, stride)) for first in firsts)

    def _shares_along(self, axis: str) -> list[float]:
        which = Place._fields.index(axis)
        shares = [0.0] * (self.tensor, self.ulysses, self.ring)[which]
        for rank, share in enumerate(self.shares):
            shares[self.place(rank)[which]] += share
        return shares

    def _shards(self, tokens: int) -> list[range]:
        return divide(tokens, [sum(self.shares[rank] for rank in group) for group in self.groups("tensor")])

    def tokens(self, rank: int, tokens: int) -> range:
        """The packed tokens that `rank` carries through the blocks."""
        return self._shards(tokens)[rank // self.tensor]

    def ulysses_tokens(self, ring: int, tokens: int) -> list[int]:
        """How many tokens each member of a Ulysses group brings. Their sum is that group's chunk of the ring."""
        return [len(shard) for shard in self._shards(tokens)[ring * self.ulysses : (ring + 1) * self.ulysses]]

    def group_tokens(self, rank: int, tokens: int) -> range:
        """Those of the rank's whole Ulysses group."""
        first, shards = self.place(rank).ring * self.ulysses, self._shards(tokens)
        return range(shards[first].start, shards[first + self.ulysses - 1].stop)

    def projected_tokens(self, rank: int, tokens: int) -> range:
        return self.tokens(rank, tokens) if self.exchange == QKV else self.group_tokens(rank, tokens)

    def projected_heads(self, rank: int, heads: int) -> range:
        held = self.heads(rank, heads)
        if self.exchange == QKV:
            return held
        own = divide(len(held), self._shares_along("ulysses"))[self.place(rank).ulysses]
        return held[own.start : own.stop]

    def ring_tokens(self, tokens: int) -> list[int]:
        shards = self._shards(tokens)
        return [sum(map(len, shards[first : first + self.ulysses])) for first in range(0, len(shards), self.ulysses)]

    def heads(self, rank: int, heads: int) -> range:
        """The heads whose weights `rank` holds."""
        return divide(heads, self._shares_along("tensor"), least=self.ulysses)[self.place(rank).tensor]

    def ulysses_heads(self, rank: int, heads: int) -> list[int]:
        """How many of those heads each member of the rank's Ulysses group attends over."""
        return [len(run) for run in divide(len(self.heads(rank, heads)), self._shares_along("ulysses"))]

    def ffn(self, rank: int, width: int) -> range:
        """The feed-forward channels whose weights `rank` holds, cut where matrix kernels stay aligned."""
        unit = next(unit for unit in (256, 8, 1) if unit == 1 or (width % unit == 0 and width >= unit * self.tensor))
        run = divide(width // unit, self._shares_along("tensor"))[self.place(rank).tensor]
        return range(run.start * unit, run.stop * unit)
