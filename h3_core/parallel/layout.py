"""Who holds what in a `tensor × ulysses × ring` mesh. Pure arithmetic: every rank derives the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

# What Ulysses sends: q, k and v; the block's input, for each rank to project its own heads; or that input in int8.
QKV, INPUT, INT8_INPUT = "qkv", "input", "int8 input"
EXCHANGES = (QKV, INPUT, INT8_INPUT)
PACKET_ALIGNMENT = 16  # bytes, for the kernels that read a packet's sections in place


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


def int8_packet_sections(tokens: int, width: int, lora_rank: int, value_bytes: int) -> tuple[int, int, int]:
    """Return the bytes that the `int8 input` exchange sends: for codes, float32 scales and low-rank activations."""

    def aligned(count: int) -> int:
        return count + -count % PACKET_ALIGNMENT

    return aligned(tokens * width), aligned(tokens * 4), aligned(tokens * lora_rank * value_bytes)


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism, and how the work is shared out."""

    tensor: int
    ulysses: int
    ring: int
    shares: tuple[float, ...]  # each rank's part of the work, in any unit
    exchange: str = QKV
    head_chunks: int = 1  # groups of heads, of which one travels while another is attended to

    @property
    def size(self) -> int:
        return self.tensor * self.ulysses * self.ring

    @property
    def token_chunks(self) -> int:
        """The pieces in which a rank's tokens travel under Ulysses, so that one is computed while the next is sent."""
        # Tensor parallelism would all-reduce meanwhile, and two of NCCL's groups at once can deadlock.
        return self.head_chunks if self.tensor == 1 else 1

    def __str__(self) -> str:
        degrees = (("TP", self.tensor), ("Ulysses", self.ulysses), ("Ring", self.ring))
        text = " x ".join(f"{name} {degree}" for name, degree in degrees if degree > 1) or "one rank"
        return text if len(set(self.shares)) == 1 else f"{text}, shares {','.join(f'{s:g}' for s in self.shares)}"

    def place(self, rank: int) -> Place:
        shard, tensor = divmod(rank, self.tensor)
        return Place(tensor, shard % self.ulysses, shard // self.ulysses)

    def groups(self, axis: str) -> tuple[tuple[int, ...], ...]:
        """Return the ranks, parted into the groups that differ only along `axis`."""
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
        """Return the tokens of the packed sequence that `rank` carries through the blocks."""
        return self._shards(tokens)[rank // self.tensor]

    def ulysses_tokens(self, ring: int, tokens: int) -> list[int]:
        """Return how many tokens each member of a Ulysses group brings. Their sum is that group's chunk of the ring."""
        return [len(shard) for shard in self._shards(tokens)[ring * self.ulysses : (ring + 1) * self.ulysses]]

    def group_tokens(self, rank: int, tokens: int) -> range:
        """Return the tokens of the rank's whole Ulysses group."""
        first, shards = self.place(rank).ring * self.ulysses, self._shards(tokens)
        return range(shards[first].start, shards[first + self.ulysses - 1].stop)

    def projected_tokens(self, rank: int, tokens: int) -> range:
        """Return the tokens whose q, k and v `rank` computes."""
        return self.tokens(rank, tokens) if self.exchange == QKV else self.group_tokens(rank, tokens)

    def projected_heads(self, rank: int, heads: int) -> range:
        """Return the heads whose q, k and v `rank` computes."""
        held = self.heads(rank, heads)
        if self.exchange == QKV:
            return held
        projected = divide(len(held), self._shares_along("ulysses"))[self.place(rank).ulysses]
        return held[projected.start : projected.stop]

    def ring_tokens(self, tokens: int) -> list[int]:
        """Return how many tokens each member of a ring holds after Ulysses' exchange."""
        shards = self._shards(tokens)
        return [sum(map(len, shards[first : first + self.ulysses])) for first in range(0, len(shards), self.ulysses)]

    def heads(self, rank: int, heads: int) -> range:
        """Return the heads whose weights `rank` holds."""
        return divide(heads, self._shares_along("tensor"), least=self.ulysses)[self.place(rank).tensor]

    def ulysses_heads(self, rank: int, heads: int) -> list[int]:
        """Return how many of those heads each member of the rank's Ulysses group attends over."""
        return [len(run) for run in divide(len(self.heads(rank, heads)), self._shares_along("ulysses"))]

    def ffn(self, rank: int, width: int) -> range:
        """Return the feed-forward channels whose weights `rank` holds, cut where matrix kernels stay aligned."""
        unit = next(unit for unit in (256, 8, 1) if unit == 1 or (width % unit == 0 and width >= unit * self.tensor))
        run = divide(width // unit, self._shares_along("tensor"))[self.place(rank).tensor]
        return range(run.start * unit, run.stop * unit)
