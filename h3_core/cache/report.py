"""What the cache did in one run, for the report and for people."""

from collections.abc import Sequence
from typing import Any

from .block_cache import Decision
from .config import CacheConfig

COMPUTED, REUSED = "■", "□"


def cache_report(config: CacheConfig | None, decisions: Sequence[Decision], blocks: int) -> dict[str, Any]:
    steps, cached = len(decisions), [step for step, decision in enumerate(decisions) if decision.reused]
    saved = config.share_saved(len(cached), steps, blocks) if config else 0.0
    report: dict[str, Any] = {
        "cached_steps": cached,
        "computed_steps": [step for step in range(steps) if not decisions[step].reused],
        "blocks_saved": saved,
        "cache": None,
    }
    if config is None:
        return report
    for_sound = [
        step
        for step, decision in enumerate(decisions)
        if not decision.reused
        and (change := decision.change)
        and max(change["all"], change["video"]) < config.threshold
    ]
    marks = "".join(REUSED if decision.reused else COMPUTED for decision in decisions)
    lines = [f"Computed {steps - len(cached)} of {steps} steps; saved {saved:.0%} of the blocks.", marks]
    lines += [f"{len(for_sound)} computed only because the sound changed."] if for_sound else []
    report["cache"] = {
        "summary": "\n".join(lines + config.notices(steps, blocks)),
        "computed_for_audio": for_sound,
        "changes": [decision.change for decision in decisions],
    }
    return report
