"""Timing one choice of settings, through the workers and the code that a real run uses."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...engine.execution import ExecutionConfig
from ...engine.params import SamplingParams
from ...engine.workload import ModelSummary, RunSummary
from ...errors import H3Error
from ...geometry import ClipShape
from ...model.conditioning import Conditioning, Modality
from ...parallel.layout import Layout
from ...pipeline import H3
from ...planner import search
from ...planner.cost_model import Estimate, estimate
from ...planner.hardware import Hardware
from ...planner.search import ParallelConfig
from ...planner.workload import Workload
from ...pool.joining import transport_for
from ...pool.pool import Pool

STEPS = 3  # the first one warms up, and the faster of the others counts
PROMPT_TOKENS = 256

Settings = Mapping[str, Any]  # arguments of H3.load. What they leave out is chosen as in a real run.


@dataclass(frozen=True)
class Timing:
    """What some settings came to, and how long a step of the whole transformer takes with them."""

    settings: Settings
    attention: str  # the kernels' label
    layout: Layout
    transport: str
    timed_seconds: float  # the made-up blocks' time, scaled to all the blocks
    streamed_blocks: int  # of the whole transformer, on the rank with the most
    stall_seconds: float  # an estimate of the wait for those, which a few blocks cannot show

    @property
    def seconds(self) -> float:
        return self.timed_seconds + self.stall_seconds


class Bench:
    """Times settings one after another. It keeps one pool at a time, so that each has the devices to itself."""

    def __init__(
        self, checkpoint: Checkpoint, blocks: int, shape: ClipShape, devices: str, execution: ExecutionConfig
    ) -> None:
        """`checkpoint` has the made-up blocks, and stands for a transformer with `blocks` of them."""
        self.timings: list[Timing] = []
        self.problems: list[tuple[Settings, H3Error]] = []
        self._checkpoint = checkpoint
        self._whole = replace(ModelSummary.of(checkpoint), dit=replace(checkpoint.dit, blocks=blocks))
        self._shape = shape
        self._devices = devices
        self._execution = execution
        text = torch.randn(PROMPT_TOKENS, checkpoint.dit.text_dim, generator=torch.Generator().manual_seed(0))
        self._conditioning = Conditioning(text, torch.full((PROMPT_TOKENS,), Modality.TEXT))
        self._pool: Pool | None = None
        self._pool_arguments: tuple[str, str] | None = None
        self._start_errors: dict[tuple[str, str], H3Error] = {}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._pool_arguments = None

    def time(self, settings: Settings) -> Timing | None:
        """Time these settings, unless they come to a run that was timed before. A failure is noted, and gives None."""
        try:
            return self._time(settings)
        except H3Error as error:
            self.problems.append((settings, error))
            return None

    def _time(self, settings: Settings) -> Timing:
        degrees = {name: settings[name] for name in vars(ParallelConfig()) if name in settings}
        execution = replace(
            self._execution, parallel=ParallelConfig.checked(**degrees), attention=settings.get("attention", "auto")
        )
        pool = self._started_pool(settings.get("devices", self._devices), settings.get("transport", "auto"))
        if len(execution.memory) > len(pool.devices):  # the first device runs alone
            execution = replace(execution, memory=execution.memory[: len(pool.devices)])
        params = H3(self._checkpoint, pool, execution).sampling(SamplingParams(steps=STEPS))
        run = RunSummary(self._conditioning.segments(self._shape), params.attention)

        # The layout is planned for the whole transformer, whose blocks may not all fit.
        with pool.use() as workers:
            kernels, work, hardware = execution.assess(workers, self._whole, run)
        plan = search.plan(work, hardware, execution.parallel, kernels.supports_ring)
        if not plan.fits:
            raise H3Error("With the whole transformer, this clip would not fit in memory.")
        for timing in self.timings:
            if (timing.attention, timing.layout, timing.transport) == (kernels.label, plan.layout, workers.transport):
                return timing

        transport = f", over {workers.transport}" if plan.layout.size > 1 else ""
        print(f"Timing {kernels.label}, {describe_layout(plan.layout)}{transport}...", file=sys.stderr)
        pinned = replace(execution, parallel=ParallelConfig(**vars(plan.layout)))
        _, report = H3(self._checkpoint, pool, pinned, progress=False).sample(self._conditioning, self._shape, params)
        if report["restarts"]:
            raise H3Error(f"The workers had to be restarted. {pool.activity.problem}")
        timing = Timing(
            settings=settings,
            attention=kernels.label,
            layout=plan.layout,
            transport=workers.transport,
            timed_seconds=min(report["forward_seconds"][1:]) * work.dit.blocks / self._checkpoint.dit.blocks,
            streamed_blocks=max(cost.streamed_blocks for cost in plan.ranks),
            stall_seconds=_stall_seconds(plan, work, hardware),
        )
        self.timings.append(timing)
        return timing

    def _started_pool(self, devices: str, transport: str) -> Pool:
        """Return a running pool. One that has failed to start is not tried again, since that can take minutes."""
        arguments = devices, transport
        if arguments in self._start_errors:
            raise self._start_errors[arguments]
        if self._pool is not None and arguments == self._pool_arguments:
            return self._pool
        if self._pool is not None and self._pool.workers is not None and transport != "auto":
            workers = self._pool.workers
            transport_for(transport, workers.facts, workers.machines)  # it refuses without starting new workers
        self.close()
        pool = Pool(devices, transport)
        try:
            with pool.use():
                self._pool = pool
                self._pool_arguments = arguments
        except H3Error as error:
            self._start_errors[arguments] = error
            pool.close()
            raise
        return pool


def _stall_seconds(plan: Estimate, work: Workload, hardware: Hardware) -> float:
    instant_uploads = replace(hardware, cards=tuple(replace(card, upload=None, ram=None) for card in hardware.cards))
    return plan.seconds - estimate(plan.layout, work, instant_uploads).seconds


def describe_layout(layout: Layout) -> str:
    if layout.ulysses == 1:
        return str(layout)
    return f"{layout} ({layout.exchange}, {layout.head_chunks} head chunk{'s' if layout.head_chunks > 1 else ''})"
