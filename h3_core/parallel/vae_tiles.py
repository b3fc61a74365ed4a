"""Dealing a VAE's tiles out to all ranks, and collecting them on one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .comm.communicator import Communicator


def spread(
    comm: Communicator, turn: int, count: int, compute: Callable[[range], Tensor], like: Tensor, batch: int = 1
) -> list[Tensor] | None:
    """Share the computing of `count` tiles among the ranks. One rank gets them all, in order, and the others None.

    `compute` takes up to `batch` tile indices. Each tile has the shape and dtype of `like`.
    `turn` numbers the calls for one clip. Each call deals on from the rank where the last one stopped, and collects on
    the next rank, which evens out the work.
    """
    collector = turn % comm.size
    tiles_by_rank = [range((rank - turn * count) % comm.size, count, comm.size) for rank in range(comm.size)]
    local_indices = tiles_by_rank[comm.rank]
    local_tiles = like.new_empty(len(local_indices), *like.shape)
    for first in range(0, len(local_indices), batch):
        local_tiles[first : first + batch] = compute(local_indices[first : first + batch])
    collects = comm.rank == collector
    send_sizes = [local_tiles.numel() if rank == collector else 0 for rank in range(comm.size)]
    receive_sizes = [len(indices) * math.prod(like.shape) if collects else 0 for indices in tiles_by_rank]
    received = comm.all_to_all(local_tiles.view(-1), send_sizes, receive_sizes)
    if not collects:
        return None
    arrival_order = [index for indices in tiles_by_rank for index in indices]
    tiles = dict(zip(arrival_order, torch.unbind(received.view(count, *like.shape)), strict=True))
    return [tiles[index] for index in range(count)]
