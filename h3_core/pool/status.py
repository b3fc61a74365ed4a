"""A pool's state as plain data. Looking asks nothing of the workers, so any thread may, at any time."""

from typing import Any

from .pool import Pool
from .worker_group import WorkerHandle

QUIET_SECONDS = 5.0


def status(pool: Pool) -> dict[str, Any]:
    workers, activity = pool.workers, pool.activity
    progress, last = activity.progress, activity.last_run
    found: dict[str, Any] = {
        "state": progress.stage if progress else "idle" if workers else "stopped",
        "workers": [{"device": device, "state": "starting" if progress else "stopped"} for device in pool.devices],
        "seconds": activity.seconds,
        "problem": activity.problem,
        **activity.plan,
    }
    if workers:
        found["transport"] = workers.transport
        found["workers"] = [
            {"device": facts.device, "model": facts.model, "pid": member.pid, "state": _state(member)}
            | {"used": member.heartbeat.used, "weights": member.heartbeat.held, "capacity": facts.capacity}
            for facts, member in zip(workers.facts, workers.group.members, strict=True)
        ]
    if progress and progress.total:
        found["progress"] = {
            "done": progress.done,
            "total": progress.total,
            "pace": progress.pace,
            "left": progress.left,
        }
    if last:
        found["last_run"] = {
            name: last[name] for name in ("computed_steps", "cached_steps", "blocks_saved", "restarts")
        }
    return found


def _state(member: WorkerHandle) -> str:
    if member.lost or member.silence > QUIET_SECONDS:
        return "lost" if member.lost else "silent"
    return member.heartbeat.state or "idle"
