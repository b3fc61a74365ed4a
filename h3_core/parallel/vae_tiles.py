"""Dealing a VAE's tiles out to all ranks, and collecting them on one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .comm.communicator import Communicator


def spread(
    link: Communicator, turn: int, count: int, compute: Callable[[range], Tensor], like: Tensor, batch: int = 1
) -> list[Tensor] | None:
    """Compute `count` tiles shaped and typed as `like`, a `batch` at a time.

    One rank gets them all, in order, and the others None.
    Successive turns go on dealing where the last one stopped and collect on the next rank, which evens out the work.
    """
    collector = turn % link.size
    dealt = [range((rank - turn * count) % link.size, count, link.size) for rank in range(link.size)]
    own = like.new_empty(len(dealt[link.rank]), *like.shape)
    for first in range(0, len(own), batch):
        own[first : first + batch] = compute(dealt[link.rank][first : first + batch])
    collects = link.rank == collector
    send_sizes = [own.numel() if rank == collector else 0 for rank in range(link.size)]
    receive_sizes = [len(indices) * math.prod(like.shape) if collects else 0 for indices in dealt]
    received = link.all_to_all(own.view(-1), send_sizes, receive_sizes)
    if not collects:
        return None
    order = [index for indices in dealt for index in indices]
    tiles = dict(zip(order, torch.unbind(received.view(count, *like.shape)), strict=True))
    return [tiles[index] for index in range(count)]
