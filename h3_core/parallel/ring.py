"""Ring attention: each rank keeps its queries, while the keys and values are passed round all the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention.kernel import Attend, merge
from .comm.communicator import Communicator


def ring_attention(
    comm: Communicator, attend: Attend, q: Tensor, k: Tensor, v: Tensor, tokens: Sequence[int]
) -> Tensor:
    """Attend from this rank's queries to every rank's keys and values.

    `q`, `k` and `v` are [local tokens, heads, head_dim], and `tokens` is each rank's number of tokens. Only two chunks
    of keys and values are held at a time: the one in use and the one that is arriving.
    """
    if comm.size == 1:
        return attend(q, k, v, False)[0]
    chunk = torch.stack((k, v))
    merged: tuple[Tensor, Tensor] | None = None
    for hop in range(1, comm.size + 1):
        next_size = 2 * tokens[(comm.rank - hop) % comm.size] * q[0].numel()
        wait_for_next = comm.ring_send_recv(chunk.view(-1), next_size) if hop < comm.size else None
        merged = merge(merged, *attend(q, chunk[0], chunk[1], True))
        if wait_for_next is not None:
            chunk = wait_for_next().view(2, -1, *q.shape[1:])
            del wait_for_next  # it holds the chunk just sent
    assert merged is not None
    return merged[0].to(q.dtype)
