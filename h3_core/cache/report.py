"""What the cache did in one run, for the report and for people."""

from collections.abc import Sequence
from typing import Any

from .config import CacheConfig
from .decision import Decision

COMPUTED = "■"
SKIPPED = "□"


def cache_report(config: CacheConfig | None, decisions: Sequence[Decision], blocks: int) -> dict[str, Any]:
    """Return the cache's entries in a run's report. A run without a cache has them too."""
    steps = len(decisions)
    cached = [step for step, decision in enumerate(decisions) if decision.reused]
    computed = [step for step, decision in enumerate(decisions) if not decision.reused]
    report: dict[str, Any] = {"cached_steps": cached, "computed_steps": computed, "blocks_saved": 0.0, "cache": None}
    if config is None:
        return report

    saved = config.share_saved(len(cached), steps, blocks)
    for_audio = [step for step in computed if _only_audio_changed(decisions[step], config.threshold)]
    lines = [
        f"Computed {len(computed)} of {steps} steps; saved {saved:.0%} of the blocks.",
        "".join(SKIPPED if decision.reused else COMPUTED for decision in decisions),
    ]
    if for_audio:
        lines.append(f"{len(for_audio)} computed only because the sound changed.")
    planned_steps = len(config.flags) or steps  # a cancelled run has fewer decisions than its mask has entries
    details = {
        "method": config.method,
        "summary": "\n".join(lines + config.notices(planned_steps, blocks)),
        "computed_for_audio": for_audio,
        "changes": [decision.change for decision in decisions],
    }
    return report | {"blocks_saved": saved, "cache": details}


def _only_audio_changed(computed: Decision, threshold: float) -> bool:
    change = computed.change
    return change is not None and max(change["all"], change["video"]) < threshold
