"""What a run did, as plain data."""

from dataclasses import asdict
from typing import Any

from .pool.run import Run, Work
from .pool.supervisor import Workers
from .request import Sampling
from .sampling.cache_report import cache_report


def run_report(sampling: Sampling, work: Work, run: Run, workers: Workers, attention: str) -> dict[str, Any]:
    schedule = sampling.schedule
    return {
        "forwards": len(run.decisions),
        **cache_report(sampling.cache, run.decisions, sampling.checkpoint.dit.blocks),
        "worker_pids": [member.pid for member in workers.crew.members],
        "variant": sampling.checkpoint.variant,
        "tokens": work.conditioning.rows(work.shape),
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
        "layout": asdict(work.layout) | {"shares": list(work.layout.shares)},
        "attention": attention,
        "transport": workers.transport,
        "dtype": str(work.dtype).removeprefix("torch."),
    }
