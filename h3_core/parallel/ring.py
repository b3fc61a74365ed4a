"""Ring attention: queries stay, while each chunk of keys and values visits every member."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention.kernel import Attend
from .link import Link


def ring_attention(link: Link, attend: Attend, q: Tensor, k: Tensor, v: Tensor, rows: Sequence[int]) -> Tensor:
    """[own rows, H, D] each; `rows` is every member's count. Holds the chunk in use and the one arriving."""
    if link.size == 1:
        return attend(q, k, v, False)[0]
    chunk = torch.stack((k, v))
    merged: tuple[Tensor, Tensor] | None = None
    for hop in range(1, link.size + 1):
        next_size = 2 * rows[(link.rank - hop) % link.size] * q[0].numel()
        arrival = link.pass_on(chunk.view(-1), next_size) if hop < link.size else None
        merged = _merge(merged, *attend(q, chunk[0], chunk[1], True))
        if arrival is not None:
            chunk = arrival().view(2, -1, *q.shape[1:])
            del arrival  # it holds the chunk just sent
    assert merged is not None
    return merged[0].to(q.dtype)


def _merge(so_far: tuple[Tensor, Tensor] | None, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """Softmax over two sets of keys from the softmax over each, in float32."""
    assert lse is not None
    if so_far is None:
        return out.float(), lse
    total, total_lse = so_far
    weight = torch.sigmoid(lse - total_lse)[..., None]
    return total.mul_(1 - weight).addcmul_(out, weight), torch.logaddexp(total_lse, lse)
