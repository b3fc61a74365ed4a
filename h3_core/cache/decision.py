"""What a cache did in one step. Workers send it back with each prediction."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    reused: bool  # blocks were skipped
    change: dict[str, float] | None = None  # of "all", "audio" and "video" tokens, if Cache-DiT measured it
