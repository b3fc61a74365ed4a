"""Ulysses sequence parallelism: trade all heads of some tokens for some heads of all tokens, and back.

Shares may be uneven, and nothing is padded. Everything travels in chunks, of heads or of tokens, so that one chunk is
on the link while another is computed.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime.memory import chunks
from .comm.communicator import Communicator
from .layout import divide

Spans = Sequence[slice]  # one for each member of the group
HeadChunks = Iterator[Sequence[Tensor]]  # of q, k and v, each [the group's tokens, a head chunk, D]
Arrival = Callable[[Tensor], None]  # waits for a transfer, and writes it to its place in [local tokens, all heads, D]


def _length(span: slice) -> int:
    return span.stop - span.start


def _cut_shares(counts: Sequence[int], pieces: int) -> list[Spans]:
    """Cut each member's share of an axis into equally many pieces. Returns, for each piece, every member's span."""
    by_member = [
        [slice(first + piece.start, first + piece.stop) for piece in divide(count, [1] * min(pieces, *counts))]
        for first, count in zip(accumulate(counts, initial=0), counts, strict=False)
    ]
    return list(zip(*by_member, strict=True))


def _joined(packets: Sequence[Tensor]) -> Tensor:
    """Return one flat tensor. Between two members there is a single packet, which needs no copy."""
    flat = [packet.reshape(-1) for packet in packets]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


class Ulysses:
    """One rank's side of the exchanges. `tokens` and `heads` give each member's count."""

    def __init__(
        self, comm: Communicator, tokens: Sequence[int], heads: Sequence[int], head_chunks: int, token_chunks: int
    ) -> None:
        self._comm = comm
        self._tokens = tokens
        self._peers = [member for member in range(comm.size) if member != comm.rank]
        self.head_chunks = _cut_shares(heads, head_chunks)
        self.token_chunks = _cut_shares(tokens, token_chunks)
        [self.all_tokens] = _cut_shares(tokens, 1)
        # A long clip's input goes in more pieces, so that projecting one never needs much memory.
        self._input_chunks = _cut_shares(tokens, max(token_chunks, len(chunks(max(tokens)))))

    def local(self, spans: Spans) -> slice:
        """Return this rank's span of tokens, counted from its own first token."""
        first, span = self.all_tokens[self._comm.rank].start, spans[self._comm.rank]
        return slice(span.start - first, span.stop - first)

    def _exchange(self, packets: Sequence[Tensor], lengths: Sequence[int]) -> Callable[[], Sequence[Tensor]]:
        """Start sending a packet to each peer. The result waits for theirs, which have these lengths."""
        send_sizes, receive_sizes = [packet.numel() for packet in packets], list(lengths)
        for sizes in (send_sizes, receive_sizes):
            sizes.insert(self._comm.rank, 0)
        wait = self._comm.all_to_all_async(_joined(packets), send_sizes, receive_sizes)
        return lambda: wait().split(list(lengths))

    def gather_input(
        self, pack: Callable[[slice], Tensor], packet_length: Callable[[int], int]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Send this rank's tokens to every member. Yields every span of the group's tokens with its flat packet.

        `pack` makes the packet for a span of the local tokens. Those are yielded first, while the others travel.
        """
        local, arriving = deque[tuple[slice, Tensor]](), deque[Callable[[], Sequence[Tensor]]]()
        for spans in self._input_chunks:
            local.append((spans[self._comm.rank], pack(self.local(spans))))
            lengths = [packet_length(_length(spans[peer])) for peer in self._peers]
            arriving.append(self._exchange([local[-1][1]] * len(self._peers), lengths))
        while local:
            yield local.popleft()  # popping frees each packet as soon as it has been used
        for spans in self._input_chunks:
            yield from zip((spans[peer] for peer in self._peers), arriving.popleft()(), strict=True)

    def select_heads(self, qkv: Sequence[Tensor]) -> HeadChunks:
        """Yield q, k and v for each head chunk, where they already hold all tokens of this rank's heads."""
        first = self.head_chunks[0][self._comm.rank].start
        for spans in self.head_chunks:
            heads = spans[self._comm.rank]
            yield [x[:, heads.start - first : heads.stop - first] for x in qkv]

    def exchange_heads(self, qkv: Sequence[Tensor]) -> HeadChunks:
        """Yield q, k and v for each head chunk, where they hold all heads of this rank's tokens."""
        arriving = self._send_heads(qkv, self.head_chunks[0])
        for spans in self.head_chunks[1:]:
            arrived, arriving = arriving, self._send_heads(qkv, spans)
            yield arrived()
            del arrived  # it holds the buffers of a transfer that is over
        last = arriving()
        del arriving
        yield last

    def _send_heads(self, qkv: Sequence[Tensor], heads: Spans) -> Callable[[], Sequence[Tensor]]:
        local_tokens, _, head_dim = qkv[0].shape
        local_heads = _length(heads[self._comm.rank])
        send_sizes = [local_tokens * 3 * _length(span) * head_dim for span in heads]
        send = qkv[0].new_empty(sum(send_sizes))
        for packet, span in zip(send.split(send_sizes), heads, strict=True):
            for target, x in zip(packet.view(local_tokens, 3, -1, head_dim).unbind(1), qkv, strict=True):
                target.copy_(x[:, span])
        receive_sizes = [tokens * 3 * local_heads * head_dim for tokens in self._tokens]
        wait = self._comm.all_to_all_async(send, send_sizes, receive_sizes)
        return lambda: wait().view(-1, 3, local_heads, head_dim).unbind(1)

    def return_tokens(self, out: Tensor, heads: Spans, tokens: Spans) -> Arrival:
        """Start sending each member these of its tokens from `out` [the group's tokens, a head chunk, D]."""
        kept, head_dim = out[tokens[self._comm.rank]], out.shape[2]
        lengths = [len(kept) * _length(heads[peer]) * head_dim for peer in self._peers]
        wait = self._exchange([out[tokens[peer]] for peer in self._peers], lengths)

        def arrive(result: Tensor) -> None:
            target = result[self.local(tokens)]
            target[:, heads[self._comm.rank]] = kept
            for peer, packet in zip(self._peers, wait(), strict=True):
                target[:, heads[peer]] = packet.view(len(kept), -1, head_dim)

        return arrive

    def share_tiles(self, coarse: Tensor, heads: Spans) -> Arrival:
        """Start sending VSA's coarse result, [tiles, a head chunk, D], whole to every member."""
        tiles, _, head_dim = coarse.shape
        lengths = [tiles * _length(heads[peer]) * head_dim for peer in self._peers]
        wait = self._exchange([coarse] * len(self._peers), lengths)

        def arrive(result: Tensor) -> None:
            result[:, heads[self._comm.rank]] = coarse
            for peer, packet in zip(self._peers, wait(), strict=True):
                result[:, heads[peer]] = packet.view(tiles, -1, head_dim)

        return arrive
