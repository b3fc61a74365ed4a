"""What a run did, as plain data."""

from collections.abc import Sequence
from typing import Any

from ..cache.decision import Decision
from ..cache.report import cache_report
from ..parallel.layout import Layout
from .dit_run import DiTRun
from .params import ResolvedParams


def run_report(params: ResolvedParams, run: DiTRun, decisions: Sequence[Decision]) -> dict[str, Any]:
    schedule = params.schedule
    return {
        **cache_report(params.cache, decisions, params.checkpoint.dit.blocks),
        "worker_pids": [member.pid for member in run.workers.group.members],
        "variant": params.checkpoint.variant,
        "steps": schedule.steps,
        "sigmas": list(schedule.sigmas),
        "video_shift": schedule.video_shift,
        "audio_shift": schedule.audio_shift,
        "loras": [
            {"path": lora.address.path, "strength": lora.address.strength, "left_out": list(lora.left_out)}
            for lora in params.loras
        ],
        "controls": [control.report(schedule) for control in params.controls],
        "vsa": None,
        "sparse": None,
        **run.config.attention.pattern.report(schedule.sigmas[:-1] if run.kernels.sparse else ()),
        "streamed_blocks": [rank.streamed_blocks for rank in run.loaded],
        "layout": _layout_report(run.config.layout),
        "attention": run.kernels.label,
        "kernels": [rank.op_providers for rank in run.loaded],
        "transport": run.workers.transport,
        "dtype": str(run.config.dtype).removeprefix("torch."),
    }


def _layout_report(layout: Layout) -> dict[str, Any]:
    return {
        "tensor": layout.tensor,
        "ulysses": layout.ulysses,
        "ring": layout.ring,
        "shares": list(layout.shares),
        "exchange": layout.exchange,
        "waves": layout.head_chunks,
    }
