"""Ring attention: queries stay, while each chunk of keys and values visits every member."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention.kernel import Attend, merge
from .comm.communicator import Communicator


def ring_attention(
    link: Communicator, attend: Attend, q: Tensor, k: Tensor, v: Tensor, tokens: Sequence[int]
) -> Tensor:
    """[own tokens, H, D] each; `tokens` is every member's count. Holds the chunk in use and the one arriving."""
    if link.size == 1:
        return attend(q, k, v, False)[0]
    chunk = torch.stack((k, v))
    merged: tuple[Tensor, Tensor] | None = None
    for hop in range(1, link.size + 1):
        next_size = 2 * tokens[(link.rank - hop) % link.size] * q[0].numel()
        arrival = link.ring_send_recv(chunk.view(-1), next_size) if hop < link.size else None
        merged = merge(merged, *attend(q, chunk[0], chunk[1], True))
        if arrival is not None:
            chunk = arrival().view(2, -1, *q.shape[1:])
            del arrival  # it holds the chunk just sent
    assert merged is not None
    return merged[0].to(q.dtype)
