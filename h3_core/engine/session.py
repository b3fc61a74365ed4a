"""One run of the transformer, for our samplers and for ComfyUI's. Whoever steps holds the latents, so it can resume."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..architecture import Part
from ..cache.decision import Decision
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens, tokens_to_latents
from ..parallel.layout import Layout
from ..planner.cost_model import Estimate
from ..planner.search import ParallelConfig
from ..pool.pool import Pool, RestartHistory, Workers
from ..rpc.run_config import RunConfig
from ..sampling.noise import with_noised_conditions
from .dit_run import DiTRun, Timestep
from .execution import ExecutionConfig
from .params import ResolvedParams
from .report import run_report
from .workload import ModelSummary, RunSummary

log = logging.getLogger("h3_pool")

SLOTS = 8  # sequences that stay planned on the workers at once
PLANNED_MASK_TIMES = 256  # beyond that many, a soft mask's modulation is computed step by step


@dataclass
class _Sequence:
    """One packed sequence of the run: a prompt, its negative, or one clip of a batch."""

    conditioning: Conditioning
    shape: ClipShape
    batch_item: int
    slot: int
    step: int = -1  # the last one predicted

    @property
    def tokens(self) -> int:
        return self.conditioning.tokens(self.shape)


class Session:
    """A run that has the pool to itself from entry to exit. Nothing is loaded until the first prediction."""

    def __init__(self, pool: Pool, execution: ExecutionConfig, sampling: ResolvedParams) -> None:
        self.sampling = sampling
        self._pool = pool
        self._execution = execution
        self._sequences: list[_Sequence] = []  # the latest used is last
        self._run: DiTRun | None = None
        self._decisions: list[Decision] = []  # of the first sequence, which under guidance is the positive prompt
        self._forward_seconds: list[float] = []
        self._restarts = 0
        self._restart_history = RestartHistory()
        self._exit_stack = ExitStack()
        self._expected_step_seconds = 0.0
        self._load_seconds = 0.0
        self._started = 0.0

    def __enter__(self) -> Session:
        self._exit_stack.enter_context(self._pool.stage("sample", self.sampling.schedule.steps))
        self._started = time.perf_counter()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._exit_stack:
            if self._run is not None:
                self._run.end()
            if self.forwards:
                self._pool.activity.last_run = self.report()

    @property
    def forwards(self) -> int:
        return len(self._forward_seconds)

    def predict(self, conditioning: Conditioning, x: Latents, sigma: float, batch_item: int = 0) -> Latents:
        """Return the velocities, `clean − noise`, at any sigma. A cache and PDD heads allow only the next planned one.

        `batch_item` tells apart the clips of a batch, which share their conditioning.
        """
        shape = ClipShape.of(x)
        velocity = self.predict_tokens(conditioning, shape, latents_to_tokens(x), sigma, batch_item=batch_item)
        return tokens_to_latents(*velocity, shape)

    def predict_tokens(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        x: Latents,
        video_sigma: float,
        audio_sigma: float | None = None,
        batch_item: int = 0,
    ) -> Latents:
        """Do the same for latents in the form of the DiT's tokens. The next call overwrites the result."""
        schedule = self.sampling.schedule
        sequence = self._sequence(conditioning, shape, batch_item)
        step = schedule.step_at(video_sigma)
        self._check_order(sequence, step)
        if step is None:  # a second-order sampler is between two steps
            step = max(0, sum(sigma > video_sigma for sigma in schedule.sigmas[:-1]) - 1)
        else:
            video_sigma = schedule.sigmas[step]  # to the last bit, so that its modulation is found in the table
            self._pool.activity.advance(step)
        times = conditioning.timesteps(video_sigma, audio_sigma or schedule.audio_sigma(video_sigma))
        attempt = partial(self._predict, sequence, x, Timestep(step, video_sigma, times))
        velocity, decision = self._pool.run_with_restarts(attempt, self._restart_history)
        if sequence.slot == 0:
            self._decisions.append(decision)
        sequence.step = step
        return velocity

    def report(self) -> dict[str, Any]:
        assert self._run is not None
        sample_seconds = time.perf_counter() - self._started - self._load_seconds
        return run_report(self.sampling, self._run, self._decisions) | {
            "forwards": self.forwards,
            "tokens": max(sequence.tokens for sequence in self._sequences),
            "restarts": self._restarts,
            "seconds": {"load": self._load_seconds, "sample": sample_seconds},
            "forward_seconds": list(self._forward_seconds),
        }

    def _check_order(self, sequence: _Sequence, step: int | None) -> None:
        in_order = step is not None and (sequence.step < 0 or step == sequence.step + 1)
        has_pdd_heads = self.sampling.recipe.heads is not None
        if not in_order and (has_pdd_heads or self.sampling.working_cache):
            raise H3Error(
                f"{'A PDD model' if has_pdd_heads else 'The cache'} needs the model to be called once a step, "
                "and this sampler calls it more often or between steps. Use euler."
            )

    def _sequence(self, conditioning: Conditioning, shape: ClipShape, batch_item: int) -> _Sequence:
        """Return the sequence for this call. A new one takes a free slot, or that of the least recently used."""
        known = self._sequences
        for index, sequence in enumerate(known):
            same_clip = sequence.shape == shape and sequence.batch_item == batch_item
            if same_clip and _same(sequence.conditioning, conditioning):
                known.append(known.pop(index))
                return sequence
        conditioning.check(self.sampling.checkpoint.dit, shape)
        slot = len(known) if len(known) < SLOTS else known.pop(0).slot
        if self._run is not None:
            self._run.shards.pop(slot, None)
        known.append(_Sequence(conditioning, shape, batch_item, slot))
        return known[-1]

    def _predict(self, sequence: _Sequence, x: Latents, at: Timestep, workers: Workers) -> tuple[Latents, Decision]:
        run = self._run
        if run is None or run.workers is not workers or sequence.slot not in run.shards:
            started = time.perf_counter()
            with self._pool.activity.stage("load"):
                run = self._begin(sequence, workers)
            self._load_seconds += time.perf_counter() - started
        velocity, decision, seconds = run.predict(sequence.slot, x, at, self._expected_step_seconds)
        self._expected_step_seconds = max(self._expected_step_seconds, seconds)
        self._forward_seconds.append(seconds)
        return velocity, decision

    def _begin(self, sequence: _Sequence, workers: Workers) -> DiTRun:
        """Plan the run, load the DiT if these workers lack it, and set the sequence up on them."""
        sampling = self.sampling
        longest = max(self._sequences, key=lambda known: known.tokens)
        segments = longest.conditioning.segments(longest.shape)
        summary = RunSummary(segments, sampling.attention, sampling.loras, sampling.working_cache, len(self._sequences))
        kernels, plan = self._execution.plan(workers, ModelSummary.of(sampling.checkpoint), summary)
        self._expected_step_seconds = max(self._expected_step_seconds, plan.seconds)
        if self._run is None:
            self._run = DiTRun(workers, self._run_config(plan.layout, workers), kernels)
            self._announce(self._run, longest, plan)
            # Another layout would round differently, and could not share the blocks that are loaded.
            self._execution = replace(self._execution, parallel=ParallelConfig(**vars(plan.layout)))
        elif self._run.workers is not workers:
            self._run = DiTRun(workers, self._run.config, kernels)
            self._restarts += 1
        run = self._run
        # Each time that the run has lost its workers to a lack of memory, it leaves more of it free.
        activation_bytes = [rank.activations * (1 + self._restart_history.shortages) for rank in plan.ranks]
        if run.loaded:
            run.reserve(activation_bytes)
        else:
            run.load(self._planned_times(sequence.conditioning), self._pdd_mix(), activation_bytes)
        if streamed := max(rank.streamed_blocks for rank in run.loaded):
            log.info("%d blocks stream from host memory.", streamed)
        run.begin(sequence.slot, with_noised_conditions(sequence.conditioning, sampling.seed), sequence.shape)
        return run

    def _run_config(self, layout: Layout, workers: Workers) -> RunConfig:
        dit = self.sampling.checkpoint.components[Part.DIT]
        return RunConfig(
            model=dit.address,
            loras=tuple(lora.address for lora in self.sampling.loras),
            dtype=self._execution.precision(workers, dit.dtype),
            layout=layout,
            attention=self.sampling.attention,
            cache=self.sampling.working_cache,
        )

    def _announce(self, run: DiTRun, sequence: _Sequence, plan: Estimate) -> None:
        schedule, layout = self.sampling.schedule, plan.layout
        for warning in (*self.sampling.warnings(sequence.conditioning), *run.kernels.notices, *plan.warnings):
            log.warning("%s", warning)
        if run.kernels.could_be_faster:
            _suggest_fast_attention()
        details = sequence.shape, sequence.tokens, layout, run.kernels.label, run.config.dtype
        log.info("Sampling %s, %d tokens: %s, %s attention, %s.", *details)
        if layout.ulysses > 1:
            log.info("Ulysses exchanges the %s, in %d chunk(s).", layout.exchange, layout.head_chunks)
        log.info("%d steps at shifts %g and %g.", schedule.steps, schedule.video_shift, schedule.audio_shift)
        self._pool.activity.plan = {"layout": str(layout), "attention": run.kernels.label}

    def _planned_times(self, conditioning: Conditioning) -> tuple[float, ...]:
        """Return the timesteps whose AdaLN modulation the workers compute ahead."""
        schedule = self.sampling.schedule

        def times_of(conditioning: Conditioning) -> tuple[float, ...]:
            steps = (conditioning.timesteps(sigma, schedule.audio_sigma(sigma)) for sigma in schedule.sigmas[:-1])
            return tuple(dict.fromkeys(timestep for step in steps for timestep in step))

        masked, unmasked = times_of(conditioning), times_of(conditioning.unmasked())
        return masked if len(masked) <= len(unmasked) + PLANNED_MASK_TIMES else unmasked

    def _pdd_mix(self) -> tuple[Tensor, Tensor] | None:
        schedule, heads = self.sampling.schedule, self.sampling.recipe.heads
        if heads is None:
            return None
        return heads.mix(schedule.video_shift)[schedule.first :], heads.mix(schedule.audio_shift)[schedule.first :]


@cache
def _suggest_fast_attention() -> None:
    """Say it once in a process."""
    log.info(
        "This run uses exact attention. These devices have a faster kernel that costs some fidelity: choose "
        "attention=fast, or --fast on the command line."
    )


def _same(one: Any, other: Any) -> bool:
    """Compare by value, because ComfyUI's samplers copy the conditioning for every call."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return bool(one.equal(other))
    if is_dataclass(one):
        return _same(tuple(vars(one).values()), tuple(vars(other).values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
