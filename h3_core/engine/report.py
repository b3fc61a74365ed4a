"""What a run did, as plain data."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..cache.block_cache import Decision
from ..cache.report import cache_report
from ..parallel.layout import Layout
from ..pool.pool import Workers
from .dit_run import DiTRun
from .params import ResolvedParams


def run_report(
    sampling: ResolvedParams, run: DiTRun, decisions: Sequence[Decision], workers: Workers, attention: str
) -> dict[str, Any]:
    schedule, work = sampling.schedule, run.work
    return {
        **cache_report(sampling.cache, decisions, sampling.checkpoint.dit.blocks),
        "worker_pids": [member.pid for member in workers.group.members],
        "variant": sampling.checkpoint.variant,
        "steps": schedule.steps,
        "sigmas": list(schedule.sigmas),
        "video_shift": schedule.video_shift,
        "audio_shift": schedule.audio_shift,
        "loras": [
            {"path": lora.address.path, "strength": lora.address.strength, "left_out": list(lora.left_out)}
            for lora in sampling.loras
        ],
        "vsa": asdict(work.sparsity) if work.sparsity else None,
        "streamed_blocks": run.streamed_blocks,
        "layout": _layout_report(work.layout),
        "attention": attention,
        "transport": workers.transport,
        "dtype": str(work.dtype).removeprefix("torch."),
    }


def _layout_report(layout: Layout) -> dict[str, Any]:
    fields = asdict(layout)
    fields["waves"] = fields.pop("head_chunks")  # the released name
    return fields | {"shares": list(layout.shares)}
