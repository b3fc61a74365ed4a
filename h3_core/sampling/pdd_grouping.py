"""Grouping PDD heads into steps, for a file that does not record how they were grouped in training."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace

from ..errors import whole_number
from .distillation import DistillSpec, PDDHeads
from .schedule import make_schedule, shifted


@dataclass(frozen=True)
class UngroupedHeads(PDDHeads):
    """PDD heads whose `edges` are only a default. As in ComfyUI, a step may span any of them."""


def even_edges(head_count: int, steps: int) -> tuple[int, ...]:
    """Return the edges that share the heads among the steps as evenly as possible."""
    return tuple(round(step * head_count / steps) for step in range(steps + 1))


def regrouped(spec: DistillSpec, steps: int | None, sigmas: Iterable[float] | None) -> DistillSpec:
    """Return `spec` with its heads grouped for these steps or sigmas, if it leaves that open."""
    if not isinstance(spec.heads, UngroupedHeads):
        return spec
    assert spec.video_shift is not None
    count = spec.heads.edges[-1]
    if steps is not None:
        edges = even_edges(count, whole_number("steps", steps, 1, count))
    elif isinstance(sigmas, Sized):  # an iterator would be used up
        grid = [shifted(1 - head / count, spec.video_shift) for head in range(count + 1)]
        asked = make_schedule(None, sigmas, spec.video_shift, spec.audio_shift).sigmas
        nearest = {min(range(count + 1), key=lambda head: abs(grid[head] - sigma)) for sigma in asked}
        edges = tuple(sorted({0, *nearest, count}))
    else:
        return spec
    heads = replace(spec.heads, edges=edges)
    return replace(spec, heads=heads, base_sigmas=heads.base_sigmas)
