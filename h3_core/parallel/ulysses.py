"""Ulysses: trade all heads of some rows for some heads of all rows, and back. Shares are uneven; nothing is padded.

The heads go in waves, so that one wave travels while another is attended to.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from ..runtime.memory import chunks
from .comm.communicator import Link
from .layout import divide


class Projection(Protocol):
    """One block's way from its input to q, k and v. Asking for the input late lets it be freed early."""

    def input(self) -> Tensor:
        """[own rows, width], in the form in which it travels."""

    def qkv(self, h: Tensor, start: int, room: Tensor | None = None) -> Sequence[Tensor]:
        """Three of [rows, projected heads, D], from row `start` on of those that this rank projects.

        Given a `room`, the rows go to their place in it, and the result is all of its rows.
        """

    def room(self, rows: int) -> Tensor:
        """For the q, k and v of all rows that this rank projects."""


class Ulysses:
    """`rows` and `heads` are each member's counts."""

    def __init__(self, link: Link, rows: Sequence[int], heads: Sequence[int], waves: int) -> None:
        self._link, self._rows = link, rows
        firsts = accumulate(heads, initial=0)
        by_member = [
            [slice(first + own.start, first + own.stop) for own in divide(count, [1] * min(waves, *heads))]
            for first, count in zip(firsts, heads, strict=False)
        ]
        self.waves: list[Sequence[slice]] = list(zip(*by_member, strict=True))  # each member's heads in each

    def exchanging_qkv(self, projection: Projection) -> Iterator[Sequence[Tensor]]:
        """Project own rows for all heads, and send each member its heads. Gives each wave's q, k and v."""
        projected = projection.qkv(projection.input(), 0)
        coming = self._send_heads(projected, self.waves[0])
        for wave in self.waves[1:]:
            arrived, coming = coming, self._send_heads(projected, wave)
            yield arrived()
            del arrived
        del projected
        last = coming()
        del coming
        yield last

    def _send_heads(self, projected: Sequence[Tensor], wave: Sequence[slice]) -> Callable[[], Sequence[Tensor]]:
        own_rows, _, width = projected[-1].shape
        counts = [heads.stop - heads.start for heads in wave]
        own, sizes = counts[self._link.rank], [own_rows * 3 * count * width for count in counts]
        send = projected[0].new_empty(sum(sizes))
        for packet, heads in zip(send.split(sizes), wave, strict=True):
            for target, x in zip(packet.view(own_rows, 3, -1, width).unbind(1), projected, strict=True):
                target.copy_(x[:, heads])
        arrival = self._link.start(send, sizes, [rows * 3 * own * width for rows in self._rows])
        return lambda: arrival().view(-1, 3, own, width).unbind(1)

    def gathering_input(self, projection: Projection) -> Iterator[Sequence[Tensor]]:
        """Send own rows to every member, and project all rows for own heads: fewer bytes, for a few members."""
        link, own = self._link, projection.input()
        width, theirs = own.shape[1], [rows * (member != link.rank) for member, rows in enumerate(self._rows)]
        sizes = [own.numel() * (member != link.rank) for member in range(link.size)]
        arrival = link.start(own.expand(link.size - 1, -1, -1).reshape(-1), sizes, [rows * width for rows in theirs])
        starts, whole = list(accumulate(self._rows, initial=0)), list[Tensor]()
        room = projection.room(starts[-1])

        def project(h: Tensor, start: int) -> None:
            for part in chunks(len(h)):
                whole[:] = projection.qkv(h[part], start + part.start, room)

        project(own, starts[link.rank])  # while the others' rows travel
        received = arrival().view(-1, width)
        del own, arrival
        for member, (first, stop) in enumerate(pairwise(accumulate(theirs, initial=0))):
            if member != link.rank:
                project(received[first:stop], starts[member])
        del received
        first = self.waves[0][link.rank].start
        for wave in self.waves:
            yield [x[:, wave[link.rank].start - first : wave[link.rank].stop - first] for x in whole]

    def send_back(self, out: Tensor, wave: Sequence[slice], rows: Sequence[int]) -> Callable[[Tensor], None]:
        """`out` is [all rows, own heads, D]. The result waits, and fills in this wave of [own rows, all heads, D]."""
        (_, own, width), own_rows = out.shape, rows[self._link.rank]
        sizes = [own_rows * (heads.stop - heads.start) * width for heads in wave]
        arrival = self._link.start(out.contiguous().view(-1), [count * own * width for count in rows], sizes)

        def place(result: Tensor) -> None:
            for packet, heads in zip(arrival().split(sizes), wave, strict=True):
                result[:, heads] = packet.view(own_rows, heads.stop - heads.start, width)

        return place
