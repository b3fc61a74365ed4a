"""Whether a batch is done sooner with one clip on each device, or with all devices on each clip in turn."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..parallel.layout import Layout
from ..runtime.memory import size_text
from .cost_model import Estimate, estimate
from .hardware import Hardware
from .job_time import Job, job_time, text_encoder_bytes, video_decoder_bytes
from .search import MARGIN
from .workload import Workload

ONE_RANK = Layout(1, 1, 1, (1.0,))


@dataclass(frozen=True)
class BatchPlan:
    """How to run a batch. The times are estimates for all its clips, without starting and the first load."""

    per_device: bool  # each device makes clips of its own
    reason: str  # a sentence for the log
    seconds_together: float | None = None
    seconds_apart: float | None = None  # None where a device cannot make a clip alone


def compare(job: Job, together: Estimate, work: Workload, hardware: Hardware, clips: int) -> BatchPlan:
    """Plan `clips` jobs like this one. `together` is the layout in which all devices would make each."""
    seconds_together = clips * job_time(job, together, work, hardware).later_clip
    seconds_by_device = []
    for card in hardware.cards:
        one_card = replace(hardware, cards=(card,))
        alone = estimate(ONE_RANK, work, one_card)
        decoder = video_decoder_bytes(job, work.value_bytes) - job.networks.decoder_bytes  # its blocks can stream
        needed = max(alone.ranks[0].memory, text_encoder_bytes(job, work.value_bytes), decoder)
        if needed > card.room:
            reason = f"One {card.model} cannot hold a clip, which needs {size_text(needed)}."
            return BatchPlan(False, reason, seconds_together)
        if card.ram is not None and alone.from_host > card.ram:
            reason = f"Alone, each device would read {size_text(alone.from_host)} from the disk at every step."
            return BatchPlan(False, reason, seconds_together)
        seconds_by_device.append(job_time(job, alone, work, one_card).later_clip)

    seconds_apart = _seconds_from_one_queue(seconds_by_device, clips)
    reason = (
        f"{clips} clip(s) take an estimated {seconds_apart:.0f} s with one on each device, and "
        f"{seconds_together:.0f} s with all devices on each."
    )
    return BatchPlan(seconds_apart * MARGIN < seconds_together, reason, seconds_together, seconds_apart)


def _seconds_from_one_queue(seconds_by_device: Sequence[float], clips: int) -> float:
    """Return when the last clip is done, if each device takes the next as soon as it is free."""
    free_at = [(0.0, seconds) for seconds in sorted(seconds_by_device)]
    for _ in range(clips):
        start, seconds = free_at[0]
        heapq.heapreplace(free_at, (start + seconds, seconds))
    return max(time for time, _ in free_at)
