"""How a device's room for weights is divided between ControlNets and the DiT. Workers follow the same rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..runtime.memory import STREAM_SLOTS, resident_count


@dataclass(frozen=True)
class ControlNetRoom:
    budgets: list[float]  # for each ControlNet's blocks
    resident: list[int]  # how many of them then stay on the device
    taken: int  # the bytes of those, and of one block that passes through


def controlnet_room(room: float, dit_block: float, block_sizes: Sequence[Sequence[int]]) -> ControlNetRoom:
    """Give ControlNets, whose blocks have these sizes, all the room that they need beside the DiT's streaming.

    They come first because the DiT's streamed blocks arrive behind compute, and theirs do not.
    """
    spare = room - STREAM_SLOTS * dit_block
    whole = sum(map(sum, block_sizes))
    if not block_sizes or whole <= spare:
        return ControlNetRoom([math.inf] * len(block_sizes), list(map(len, block_sizes)), whole)
    taken = max(map(max, block_sizes))
    budgets, resident = [], []
    for sizes in block_sizes:
        budgets.append(spare - taken)
        resident.append(resident_count(sizes, budgets[-1]))
        taken += sum(sizes[: resident[-1]])
    return ControlNetRoom(budgets, resident, taken)
