"""Ulysses: trade all heads of some rows for some heads of all rows, and back. Shares are uneven; nothing is padded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .link import Link

Project = Callable[[], Sequence[Tensor]]  # computes q, k and v, [own rows, heads, D] each


def to_heads(link: Link, project: Project, rows: Sequence[int], heads: Sequence[int]) -> Sequence[Tensor]:
    """Three of [own rows, all heads, D] -> three of [all rows, own heads, D], in one collective."""
    q, k, v = project()
    if link.size == 1:
        return q, k, v
    own_rows, _, head_dim = q.shape
    own_heads = heads[link.rank]
    sizes = [own_rows * 3 * count * head_dim for count in heads]
    send = q.new_empty(sum(sizes))
    for packet, *pieces in zip(send.split(sizes), *(x.split(list(heads), dim=1) for x in (q, k, v)), strict=True):
        torch.stack(pieces, dim=1, out=packet.view(own_rows, 3, -1, head_dim))
    del q, k, v, pieces
    received = link.all_to_all(send, sizes, [count * 3 * own_heads * head_dim for count in rows])
    return received.view(-1, 3, own_heads, head_dim).unbind(1)


def to_rows(link: Link, out: Tensor, rows: Sequence[int], heads: Sequence[int]) -> Tensor:
    """[all rows, own heads, D] -> [own rows, all heads × D], in one collective."""
    if link.size == 1:
        return out.flatten(1)
    _, own_heads, head_dim = out.shape
    own_rows = rows[link.rank]
    sizes = [own_rows * count * head_dim for count in heads]
    received = link.all_to_all(out.contiguous().view(-1), [count * own_heads * head_dim for count in rows], sizes)
    return torch.cat([packet.view(own_rows, -1) for packet in received.split(sizes)], dim=1)
