"""Ulysses: trade all heads of some tokens for some heads of all tokens, and back. Shares are uneven; nothing is padded.

The heads go in head chunks, so that one head chunk travels while another is attended to.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from ..runtime.memory import chunks
from .comm.communicator import Communicator
from .layout import divide


class Projection(Protocol):
    """One block's way from its input to q, k and v. Asking for the input late lets it be freed early."""

    def input(self) -> Tensor:
        """[own tokens, width], in the form in which it travels."""

    def qkv(self, h: Tensor, start: int, room: Tensor | None = None) -> Sequence[Tensor]:
        """Three of [tokens, projected heads, D], from token `start` on of those that this rank projects.

        Given a `room`, the tokens go to their place in it, and the result is all of its tokens.
        """

    def room(self, tokens: int) -> Tensor:
        """For the q, k and v of all tokens that this rank projects."""


class Ulysses:
    """`tokens` and `heads` are each member's counts."""

    def __init__(self, link: Communicator, tokens: Sequence[int], heads: Sequence[int], head_chunks: int) -> None:
        self._link, self._tokens = link, tokens
        firsts = accumulate(heads, initial=0)
        by_member = [
            [slice(first + own.start, first + own.stop) for own in divide(count, [1] * min(head_chunks, *heads))]
            for first, count in zip(firsts, heads, strict=False)
        ]
        self.head_chunks: list[Sequence[slice]] = list(zip(*by_member, strict=True))  # each member's heads in each

    def exchanging_qkv(self, projection: Projection) -> Iterator[Sequence[Tensor]]:
        """Project own tokens for all heads, and send each member its heads. Gives each head chunk's q, k and v."""
        projected = projection.qkv(projection.input(), 0)
        coming = self._send_heads(projected, self.head_chunks[0])
        for head_chunk in self.head_chunks[1:]:
            arrived, coming = coming, self._send_heads(projected, head_chunk)
            yield arrived()
            del arrived
        del projected
        last = coming()
        del coming
        yield last

    def _send_heads(self, projected: Sequence[Tensor], head_chunk: Sequence[slice]) -> Callable[[], Sequence[Tensor]]:
        local_tokens, _, width = projected[-1].shape
        counts = [heads.stop - heads.start for heads in head_chunk]
        own, sizes = counts[self._link.rank], [local_tokens * 3 * count * width for count in counts]
        send = projected[0].new_empty(sum(sizes))
        for packet, heads in zip(send.split(sizes), head_chunk, strict=True):
            for target, x in zip(packet.view(local_tokens, 3, -1, width).unbind(1), projected, strict=True):
                target.copy_(x[:, heads])
        arrival = self._link.all_to_all_async(send, sizes, [tokens * 3 * own * width for tokens in self._tokens])
        return lambda: arrival().view(-1, 3, own, width).unbind(1)

    def gathering_input(self, projection: Projection) -> Iterator[Sequence[Tensor]]:
        """Send own tokens to every member, and project all tokens for own heads: fewer bytes, for a few members."""
        link, own = self._link, projection.input()
        width, theirs = own.shape[1], [tokens * (member != link.rank) for member, tokens in enumerate(self._tokens)]
        sizes = [own.numel() * (member != link.rank) for member in range(link.size)]
        arrival = link.all_to_all_async(
            own.expand(link.size - 1, -1, -1).reshape(-1), sizes, [tokens * width for tokens in theirs]
        )
        starts, whole = list(accumulate(self._tokens, initial=0)), list[Tensor]()
        room = projection.room(starts[-1])

        def project(h: Tensor, start: int) -> None:
            for part in chunks(len(h)):
                whole[:] = projection.qkv(h[part], start + part.start, room)

        project(own, starts[link.rank])  # while the others' tokens travel
        received = arrival().view(-1, width)
        del own, arrival
        for member, (first, stop) in enumerate(pairwise(accumulate(theirs, initial=0))):
            if member != link.rank:
                project(received[first:stop], starts[member])
        del received
        first = self.head_chunks[0][link.rank].start
        for head_chunk in self.head_chunks:
            yield [x[:, head_chunk[link.rank].start - first : head_chunk[link.rank].stop - first] for x in whole]

    def send_back(self, out: Tensor, head_chunk: Sequence[slice], tokens: Sequence[int]) -> Callable[[Tensor], None]:
        """`out` is [all tokens, own heads, D]. The result waits, and fills in [own tokens, all heads, D]."""
        (_, own, width), local_tokens = out.shape, tokens[self._link.rank]
        sizes = [local_tokens * (heads.stop - heads.start) * width for heads in head_chunk]
        arrival = self._link.all_to_all_async(
            out.contiguous().view(-1), [count * own * width for count in tokens], sizes
        )

        def place(result: Tensor) -> None:
            for packet, heads in zip(arrival().split(sizes), head_chunk, strict=True):
                result[:, heads] = packet.view(local_tokens, heads.stop - heads.start, width)

        return place
