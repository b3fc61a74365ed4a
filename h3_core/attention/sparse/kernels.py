"""The kernels of sparse attention, and the trial that each must pass on a device before it is used."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from ...runtime.devices import Device
from ...runtime.kernel_probe import Failure, probe, require_close
from ..backends import sdpa
from ..kernel import GPUS, Attend
from ..pattern import Segment, token_count
from . import kitchen, portable
from .routing import Routing
from .tiled import AttendTiles, SparseAttend, TiledAttention

log = logging.getLogger("h3_pool")

TRIAL_GRID = (31, 8, 16)  # no whole number of cubes
TRIAL_SEGMENTS = (70, 58, TRIAL_GRID)
TRIAL_TOPICS = 4
TRIAL_KEEP = 0.4  # enough for all the tiles of one topic


@dataclass(frozen=True)
class SparseKernel:
    label: str
    build: Callable[[Routing, Attend, torch.device], SparseAttend]
    tolerance: float = 0.02  # the relative error allowed in the trial
    has_extra_tokens: bool = False


class Router(Protocol):
    """A pattern whose routing a kernel is tried with."""

    def routing(self, segments: Sequence[Segment]) -> Routing: ...


def tiled_kernel(label: str, attend_tiles: AttendTiles) -> SparseKernel:
    return SparseKernel(label, functools.partial(TiledAttention, attend_tiles))


def _load_kitchen(dtype: torch.dtype) -> SparseKernel:
    sol_attn = kitchen.load()
    build = functools.partial(kitchen.build, sol_attn)
    return SparseKernel(KITCHEN, build, tolerance=0.1, has_extra_tokens=kitchen.has_extra_tokens(sol_attn))


def _load_triton(dtype: torch.dtype) -> SparseKernel:
    if dtype.itemsize != 2:
        raise TypeError(f"it does not compute in {dtype}")
    return tiled_kernel(TRITON, importlib.import_module(".triton_tiles", __package__).attend_tiles)


KITCHEN, TRITON = "comfy-kitchen int8", "Triton"
GPU_KERNELS = {KITCHEN: _load_kitchen, TRITON: _load_triton}
PORTABLE = tiled_kernel("portable", portable.attend_tiles)


@functools.cache
def choose(labels: tuple[str, ...], router: Router, device: Device, dtype: torch.dtype, head_dim: int) -> SparseKernel:
    """Return the first of these GPU kernels that passes its trial, or else the portable one."""
    if device.vendor not in GPUS:
        return PORTABLE

    def load_and_try(label: str) -> SparseKernel:
        kernel = GPU_KERNELS[label](dtype)
        attend = kernel.build(router.routing(TRIAL_SEGMENTS), sdpa.plain, device.torch)
        run_trial(attend, kernel.tolerance, device.torch, dtype, head_dim)
        return kernel

    for label in labels:
        result = probe(f"Sparse attention in {label}", device, functools.partial(load_and_try, label))
        if not isinstance(result, Failure):
            return result
        log.info("Passing over sparse attention in %s on %s: %s", label, device.name, result.reason)
    return PORTABLE


def run_trial(attend: SparseAttend, tolerance: float, device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Compare sparse attention over TRIAL_SEGMENTS with the dense formula, on strided views like those of a run.

    On plain noise, rounding would flip the choice of tiles and change the result. So frames take turns among a few
    topics, and a query has almost no weight on keys of another topic. Any routing that works then matches the formula.
    """
    generator = torch.Generator().manual_seed(0)
    frames, height, width = TRIAL_GRID
    prefix_topics = torch.full((token_count(TRIAL_SEGMENTS[:-1]),), TRIAL_TOPICS)
    video_topics = (torch.arange(frames) // 4 % TRIAL_TOPICS).repeat_interleave(height * width)
    topics = torch.cat((prefix_topics, video_topics))
    directions = torch.randn(TRIAL_TOPICS + 1, 1, 2, head_dim, generator=generator).sign() * 1.1
    packed = torch.randn(len(topics), 3, 2, head_dim, generator=generator)
    packed[:, :2] += directions[topics]
    packed = packed.to(dtype)

    q, k, v = packed.float().unbind(1)
    checked = slice(None, None, 31)
    scores = torch.einsum("qhd,khd->qhk", q[checked], k) * head_dim**-0.5
    out, _ = attend(*packed.to(device).unbind(1))
    require_close(out[checked], torch.einsum("qhk,khd->qhd", scores.softmax(-1), v), tolerance)
