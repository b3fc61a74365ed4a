"""What one forward costs each rank of a layout, in memory, bytes sent and time. Every figure is an estimate."""

from dataclasses import dataclass, replace

from ..parallel.layout import Layout
from ..runtime.memory import STREAM_SLOTS, resident_count
from .activations import activation_bytes
from .controlnet_room import controlnet_room
from .hardware import DISK_RATE, Hardware
from .step_time import StepTime, step_time
from .traffic import block_traffic, layout_for
from .workload import ControlNetWork, Share, Workload


@dataclass(frozen=True)
class RankCost:
    """One rank's costs in a step. Sizes are in bytes."""

    weights: int  # on the device, with those that are passing through
    activations: int
    streamed_blocks: int
    streamed: int
    sent: int
    time: StepTime

    @property
    def memory(self) -> int:
        return self.weights + self.activations

    @property
    def seconds(self) -> float:
        return self.time.total


@dataclass(frozen=True)
class Estimate:
    """A layout with its costs."""

    layout: Layout
    ranks: tuple[RankCost, ...]
    load: float  # the fullest device's memory as a share of its room
    from_host: int  # bytes of the files that every step reads
    warnings: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        """The time of a step, which is the slowest rank's."""
        return max(rank.seconds for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.load <= 1


def estimate(layout: Layout, work: Workload, hardware: Hardware) -> Estimate:
    """Estimate a layout on the first of these cards, or on all of them."""
    costs = tuple(_rank_cost(layout, rank, work, hardware) for rank in range(layout.size))
    load = max(cost.memory / card.room for cost, card in zip(costs, hardware.cards, strict=False))
    from_host = max(cost.streamed_blocks for cost in costs) * work.whole_block_bytes
    return Estimate(layout, costs, load, from_host)


def _rank_cost(layout: Layout, rank: int, work: Workload, hardware: Hardware) -> RankCost:
    dit = work.dit
    card = hardware.cards[rank]
    share = Share.of(layout, rank, work)
    block_bytes = _shard_bytes(layout, rank, work)
    activations = activation_bytes(layout, share, work, card)
    control_sizes = [
        [_shard_bytes(layout, rank, controlnet.blocks) + controlnet.skip_bytes] * controlnet.blocks.dit.blocks
        for controlnet in work.controlnets
    ]
    room = card.room - activations
    control_room = controlnet_room(room, block_bytes, control_sizes)
    streamed_blocks = dit.blocks - resident_count([block_bytes] * dit.blocks, room - control_room.taken)

    upload_seconds = card.upload_seconds(streamed_blocks * block_bytes)
    read_from_host = streamed_blocks * work.whole_block_bytes
    if card.ram is not None and read_from_host > card.ram:  # the page cache cannot hold them
        upload_seconds = max(upload_seconds, read_from_host / DISK_RATE)

    traffic = block_traffic(layout, rank, share, work)
    dit_weights = block_bytes * (dit.blocks - streamed_blocks + (STREAM_SLOTS if streamed_blocks else 0))
    cost = RankCost(
        weights=dit_weights + control_room.taken,
        activations=activations,
        streamed_blocks=streamed_blocks,
        streamed=streamed_blocks * block_bytes,
        sent=dit.blocks * traffic.total,
        time=step_time(layout, rank, work, hardware, traffic, upload_seconds),
    )
    for controlnet, sizes, resident in zip(work.controlnets, control_sizes, control_room.resident, strict=True):
        cost = _with_controlnet(cost, layout_for(controlnet, layout), rank, controlnet, sizes[resident:], hardware)
    return cost


def _shard_bytes(layout: Layout, rank: int, work: Workload) -> int:
    """Return the size of a rank's shard of one block."""
    dit = work.dit
    heads = len(layout.heads(rank, dit.heads))
    unprojected = heads - len(layout.projected_heads(rank, dit.heads))
    return work.block_bytes(heads, len(layout.ffn(rank, dit.ffn)), unprojected)


def _with_controlnet(
    cost: RankCost, layout: Layout, rank: int, controlnet: ControlNetWork, streamed: list[int], hardware: Hardware
) -> RankCost:
    """Add a ControlNet's time and traffic in the mean step. `streamed` are the sizes of its offloaded blocks."""
    work = controlnet.blocks
    card = hardware.cards[rank]
    share = Share.of(layout, rank, work)
    traffic = block_traffic(layout, rank, share, work)
    # A square layer opens the stream, and one follows each block. Nothing hides the arrival of an offloaded block.
    projections = card.matmul_seconds((1 + work.dit.blocks) * 2 * share.tokens * work.dit.hidden**2)
    around_blocks = StepTime(attention=0.0, linear=projections, waiting=card.upload_seconds(sum(streamed)))
    one_pass = step_time(layout, rank, work, hardware, traffic, upload_seconds=0.0).plus(around_blocks, 1)
    return replace(
        cost,
        streamed_blocks=cost.streamed_blocks + len(streamed),
        streamed=cost.streamed + round(controlnet.passes * sum(streamed)),
        sent=cost.sent + round(controlnet.passes * work.dit.blocks * traffic.total),
        time=cost.time.plus(one_pass, controlnet.passes),
    )
