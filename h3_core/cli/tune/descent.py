"""The order in which settings are tried: one at a time, each from the best so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...attention.registry import BACKENDS, FAST, KERNELS
from ...parallel.layout import EXCHANGES
from ...planner.search import ParallelConfig, layouts
from ...runtime.devices import library_of
from .bench import Settings, Timing

MARGIN = 1.02  # by which other settings must win, so that noise does not displace the defaults
HEAD_CHUNKS = (1, 2, 4, 7)
INEXACT = (*(name for name in BACKENDS if any(k.backend == name and not k.exact for k in KERNELS)), FAST)
EXACT = tuple(name for name in BACKENDS if name not in INEXACT)

Timer = Callable[[Settings], Timing | None]


@dataclass(frozen=True)
class Winners:
    """The fastest settings of each kind. None where nothing ran."""

    exact: Timing | None
    inexact: Timing | None


def is_exact(timing: Timing) -> bool:
    return timing.settings.get("attention") not in INEXACT


def find_best(time: Timer, devices: Sequence[str], heads: int) -> Winners:
    """Tune the best exact kernel and the best inexact one apart: a faster kernel leaves less time to hide the link."""
    exact = _fastest(time({} if name == "auto" else {"attention": name}) for name in EXACT)
    # An inexact choice may come to an exact kernel, on devices that have no other.
    inexact_timings = [time({"attention": name}) for name in INEXACT]
    inexact = _fastest(timing for timing in inexact_timings if timing and not is_exact(timing))
    if len(devices) == 1:
        return Winners(exact, inexact)

    # Each change of transport or devices starts new workers, so both kinds share each pool.
    best = [timing and _best_layout(time, timing, heads) for timing in (exact, inexact)]
    used_transports = {timing.transport for timing in best if timing}
    for transport in (library_of(devices[0]), "host"):
        if transport not in used_transports:
            best = [timing and _improved(time, timing, [{"transport": transport}]) for timing in best]
    best = [timing and _fastest([timing, time(_alone(timing, devices[0]))]) for timing in best]
    return Winners(*best)


def _best_layout(time: Timer, start: Timing, heads: int) -> Timing | None:
    """Try every set of degrees, and then the exchanges and head chunks of the fastest one that has Ulysses."""
    takes_ring = start.settings.get("attention") not in INEXACT  # no inexact kernel gives the log-sum-exp
    by_degrees = []
    for layout in layouts(start.layout.size, heads, ParallelConfig(), takes_ring):
        degrees = {"tensor": layout.tensor, "ulysses": layout.ulysses, "ring": layout.ring}
        by_degrees.append(time({**start.settings, **degrees}))
    with_ulysses = _fastest(timing for timing in by_degrees if timing and timing.layout.ulysses > 1)
    if with_ulysses:
        layout = with_ulysses.layout
        degrees = {"tensor": layout.tensor, "ulysses": layout.ulysses, "ring": layout.ring}
        with_ulysses = _improved(time, with_ulysses, [degrees | {"exchange": exchange} for exchange in EXCHANGES])
        if layout.ring == 1:
            counts = [count for count in HEAD_CHUNKS if count <= heads // layout.size]
            with_ulysses = _improved(time, with_ulysses, [degrees | {"head_chunks": count} for count in counts])
    return _fastest([start, *by_degrees, with_ulysses])


def _improved(time: Timer, start: Timing, changes: Iterable[Settings]) -> Timing:
    """Try each change by itself, and return the fastest timing."""
    return _fastest([start, *(time({**start.settings, **change}) for change in changes)]) or start


def _alone(timing: Timing, device: str) -> Settings:
    """Return the settings for the same attention on one device."""
    kept = {name: value for name, value in timing.settings.items() if name == "attention"}
    return kept | {"devices": device}


def _fastest(timings: Iterable[Timing | None]) -> Timing | None:
    """Return the first timing that is within the margin of the fastest."""
    succeeded = [timing for timing in timings if timing]
    if not succeeded:
        return None
    least_seconds = min(timing.seconds for timing in succeeded)
    return next(timing for timing in succeeded if timing.seconds <= least_seconds * MARGIN)
