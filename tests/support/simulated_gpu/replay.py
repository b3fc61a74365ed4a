"""Replay a record in the order that its streams, events and threads allow, to find its races and estimate its time."""

import heapq
from collections import defaultdict, deque

from .machine import LAUNCH_SECONDS
from .record import KERNELS


def schedule(steps, machine):
    """Yield each step with the time at which it ends, never before a step that it waits for.

    A card runs one kernel, one upload and one download at a time, each in the order in which they become ready.
    Waits for anything outside the record count as over.
    """
    names = {step.name for step in steps}
    queues = defaultdict(deque)
    for step in steps:
        queues[step.actor].append(step)
    ends, blocked, ready = {}, defaultdict(list), []
    actor_free, engine_free = defaultdict(float), defaultdict(float)

    def consider(actor):
        if not queues[actor]:
            return
        awaited = [name for name in queues[actor][0].after if name in names]
        if unfinished := [name for name in awaited if name not in ends]:
            blocked[unfinished[0]].append(actor)
        else:
            heapq.heappush(ready, (max([actor_free[actor], *(ends[name] for name in awaited)]), actor))

    for actor in queues:
        consider(actor)
    while ready:
        now, actor = heapq.heappop(ready)
        step = queues[actor].popleft()
        if step.work:
            engine = actor[0], "kernels" if step.work.kind in KERNELS else step.work.kind
            now = engine_free[engine] = max(now, engine_free[engine]) + machine.seconds(step.work)
        elif step.host == "launch":
            now += LAUNCH_SECONDS
        ends[step.name] = actor_free[actor] = now
        yield step, now
        for woken in (actor, *blocked.pop(step.name, ())):
            consider(woken)
    assert not blocked, f"the record waits in a circle: {dict(blocked)}"


def estimated_seconds(record, machine):
    """A thread never waits for memory to be freed: had it come sooner, it would have been given other memory."""
    steps = [step for step in record.steps if step.host != "reuse"]
    return max(end for _, end in schedule(steps, machine))


def races(record, machine):
    """Describe each pair of lines that use the same memory, at least one by writing, with nothing to order them.

    Vector clocks decide this, so the answer holds for any speed of the cards, and not only for the stated rates.
    """
    clocks, clock_after = defaultdict(dict), {}  # a clock counts each actor's work that is known to be complete
    history = defaultdict(lambda: defaultdict(list))  # by space and then by actor
    descriptions = set()
    for step, _ in schedule(record.steps, machine):
        clock = clocks[step.actor]
        for name in step.after:
            if news := {actor: n for actor, n in clock_after.get(name, {}).items() if n > clock.get(actor, 0)}:
                clock = clock | news
        if step.work:
            clock = clock | {step.actor: clock.get(step.actor, 0) + 1}
            for access in step.work.accesses:
                for other_access, other_work in _unordered(history[access.space], clock):
                    if _conflict(access, other_access):
                        uses = sorted([_describe(access, step.work), _describe(other_access, other_work)])
                        descriptions.add(" while ".join(uses))
                history[access.space][step.actor].append((clock[step.actor], access, step.work))
        clocks[step.actor] = clock_after[step.name] = clock
    return sorted(descriptions)


def _unordered(history, clock):
    for actor, uses in history.items():
        for count, access, work in reversed(uses):
            if count <= clock.get(actor, 0):
                break
            yield access, work


def _conflict(a, b):
    if not (a.writes or b.writes) or a.stop <= b.start or b.stop <= a.start:
        return False
    if a.pitch != b.pitch:
        return True
    shift = (b.start - a.start) % a.pitch  # they may be different columns of one matrix
    return shift < a.width or shift + b.width > a.pitch


def _describe(access, work):
    return f"{work.name} {'writes' if access.writes else 'reads'} at {work.source}"
