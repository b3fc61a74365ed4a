"""A pool's state as plain data, for the pool panel. It sends no request, so any thread may read it at any time."""

from typing import Any

from ..runtime.devices import DeviceFacts
from .pool import Pool
from .worker_group import WorkerHandle

QUIET_SECONDS = 5.0  # without a message, after which a worker is shown as "silent"
LAST_RUN_KEYS = ("computed_steps", "cached_steps", "blocks_saved", "restarts", "forwards")


def status(pool: Pool) -> dict[str, Any]:
    """Return the body of the `/h3_pool/status` route."""
    # Each of these is read only once, since the thread that uses the pool may replace it at any moment.
    workers = pool.workers
    progress = pool.activity.progress
    last_run = pool.activity.last_run

    state = "idle" if workers else "stopped"
    result: dict[str, Any] = {
        "state": progress.stage if progress else state,
        "workers": [{"device": device, "state": "starting" if progress else "stopped"} for device in pool.devices],
        "seconds": pool.activity.seconds,
        "problem": pool.activity.problem,
        **pool.activity.plan,
    }
    if workers:
        result["transport"] = workers.transport
        result["workers"] = [
            _worker_status(facts, member) for facts, member in zip(workers.facts, workers.group.members, strict=True)
        ]
    if progress and progress.total:
        result["progress"] = {
            "done": progress.done,
            "total": progress.total,
            "pace": progress.pace,
            "left": progress.left,
        }
    if last_run:
        result["last_run"] = {key: last_run[key] for key in LAST_RUN_KEYS}
    return result


def _worker_status(facts: DeviceFacts, member: WorkerHandle) -> dict[str, Any]:
    return {
        "device": facts.device,
        "model": facts.model,
        "pid": member.pid,
        "state": _worker_state(member),
        "used": member.heartbeat.used,
        "weights": member.heartbeat.held,
        "capacity": facts.capacity,
    }


def _worker_state(member: WorkerHandle) -> str:
    if member.lost:
        return "lost"
    if member.silence > QUIET_SECONDS:
        return "silent"
    return member.heartbeat.state or "idle"
