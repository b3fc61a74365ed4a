"""One run of the transformer, for our samplers and for ComfyUI's. Whoever steps holds the latents, so it can resume."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..architecture import Part
from ..attention.sparse.vsa_tiles import Tiling
from ..cache.block_cache import Decision
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens, tokens_to_latents
from ..planner.cost_model import Estimate
from ..planner.search import ParallelConfig
from ..pool.pool import Pool, RestartHistory, Workers
from ..sampling.noise import with_noised_anchors
from .dit_run import DiTRun, Work
from .execution import ExecutionConfig, Job, Model
from .params import ResolvedParams
from .report import run_report

log = logging.getLogger("h3_pool")

SLOTS = 8  # sequences that stay planned on the workers at once
PLANNED_MASK_TIMES = 256  # beyond that many, a soft mask's modulation is computed step by step


@dataclass
class _Sequence:
    conditioning: Conditioning
    shape: ClipShape
    batch_item: int
    slot: int
    step: int = -1  # the last one predicted


class Session:
    """Has the pool to itself from entry to exit. Nothing is loaded until the first prediction."""

    def __init__(self, pool: Pool, execution: ExecutionConfig, sampling: ResolvedParams) -> None:
        self._pool, self._execution, self.sampling = pool, execution, sampling
        self._sequences: list[_Sequence] = []  # the latest used is last
        self._running: tuple[DiTRun, Workers, str] | None = None  # with the name of the attention kernels
        self._decisions: list[Decision] = []  # of the first sequence, which under guidance is the positive prompt
        self._forward_seconds: list[float] = []
        self._restarts = 0
        self._restart_history, self._held = RestartHistory(), ExitStack()
        self._expected = self._loading = self._started = 0.0  # seconds

    def __enter__(self) -> Session:
        self._held.enter_context(self._pool.stage("sample", self.sampling.schedule.steps))
        self._started = time.perf_counter()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._held:
            if self._running is not None:
                self._running[0].end()
            if self.forwards:
                self._pool.activity.last_run = self.report()

    @property
    def forwards(self) -> int:
        return len(self._forward_seconds)

    def predict(self, conditioning: Conditioning, x: Latents, sigma: float, batch_item: int = 0) -> Latents:
        """Velocities, `clean − noise`, at any sigma. A cache and PDD heads allow only the next planned one.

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
        """The same for latents as the transformer's tokens. The next call overwrites the result."""
        sampling, schedule = self.sampling, self.sampling.schedule
        sequence, step = self._sequence(conditioning, shape, batch_item), schedule.step_at(video_sigma)
        in_order = step is not None and (sequence.step < 0 or step == sequence.step + 1)
        if (sampling.recipe.heads or sampling.working_cache) and not in_order:
            raise H3Error(
                f"{'A PDD model' if sampling.recipe.heads else 'The cache'} needs the model to be called once a step, "
                "and this sampler calls it more often or between steps. Use euler."
            )
        if step is not None:
            video_sigma = schedule.sigmas[step]  # to the last bit, so that its modulation is found in the table
            self._pool.activity.advance(step)
        times = conditioning.times(video_sigma, audio_sigma or schedule.audio_sigma(video_sigma))
        attempt = partial(self._predict, sequence, x, times, step or 0)
        velocity, decision = self._pool.run_with_restarts(attempt, self._restart_history)
        self._decisions += [decision] * (sequence.slot == 0)
        sequence.step = step or 0
        return velocity

    def report(self) -> dict[str, Any]:
        assert self._running is not None
        (run, workers, attention), tokens = self._running, max(map(_tokens, self._sequences))
        seconds = {"load": self._loading, "sample": time.perf_counter() - self._started - self._loading}
        extra = {"forwards": self.forwards, "tokens": tokens, "restarts": self._restarts, "seconds": seconds}
        extra["forward_seconds"] = list(self._forward_seconds)
        return run_report(self.sampling, run, self._decisions, workers, attention) | extra

    def _sequence(self, conditioning: Conditioning, shape: ClipShape, batch_item: int) -> _Sequence:
        known = self._sequences
        for index, own in enumerate(known):
            if (own.shape, own.batch_item) == (shape, batch_item) and _same(own.conditioning, conditioning):
                known.append(known.pop(index))
                return own
        conditioning.check(self.sampling.checkpoint.dit, shape)
        slot = len(known) if len(known) < SLOTS else known.pop(0).slot
        if self._running is not None:
            self._running[0].shards.pop(slot, None)
        known.append(_Sequence(conditioning, shape, batch_item, slot))
        return known[-1]

    def _predict(
        self, sequence: _Sequence, x: Latents, times: tuple[float, ...], step: int, workers: Workers
    ) -> tuple[Latents, Decision]:
        if self._running is None or self._running[1] is not workers or sequence.slot not in self._running[0].shards:
            started = time.perf_counter()
            with self._pool.activity.stage("load"):
                self._begin(sequence, step, workers)
            self._loading += time.perf_counter() - started
        assert self._running is not None
        head = step if self.sampling.recipe.heads else 0
        velocity, decision, seconds = self._running[0].predict(sequence.slot, x, times, head, self._expected)
        self._expected = max(self._expected, seconds)
        self._forward_seconds.append(seconds)
        return velocity, decision

    def _begin(self, sequence: _Sequence, step: int, workers: Workers) -> None:
        sampling, model = self.sampling, Model.of(self.sampling.checkpoint)
        longest = max(self._sequences, key=_tokens)
        sparsity = sampling.sparsity
        tiling = Tiling(longest.conditioning.segments(longest.shape), sparsity) if sparsity else None
        job = Job(_tokens(longest), sampling.loras, sampling.working_cache, tiling, len(self._sequences))
        kernels, chosen = self._execution.plan(workers, model, job)
        if self._running is None:
            self._announce(longest, chosen, kernels.label, workers)
            # Another layout would round differently, and could not share the blocks that are loaded.
            self._execution = replace(self._execution, parallel=ParallelConfig(**vars(chosen.layout)))
        if self._running is None or self._running[1] is not workers:
            self._restarts += self._running is not None
            self._running = DiTRun(workers.group, self._work(sequence, chosen, workers)), workers, kernels.label
        run, self._expected = self._running[0], max(self._expected, chosen.seconds)
        run.make_room([cost.activations * (1 + self._restart_history.shortages) for cost in chosen.ranks])
        if any(run.streamed_blocks):
            log.info("%d blocks stream from host memory.", max(run.streamed_blocks))
        run.begin(sequence.slot, with_noised_anchors(sequence.conditioning, sampling.seed), sequence.shape, step)

    def _announce(self, sequence: _Sequence, chosen: Estimate, attention: str, workers: Workers) -> None:
        schedule, dtype = self.sampling.schedule, self._dtype(workers)
        for warning in (*self.sampling.warnings(sequence.conditioning), *chosen.warnings):
            log.warning("%s", warning)
        what = sequence.shape, _tokens(sequence), chosen.layout, attention, dtype
        log.info("Sampling %s, %d tokens: %s, %s attention, %s.", *what)
        if chosen.layout.ulysses > 1:
            log.info("Ulysses exchanges the %s, in %d wave(s).", chosen.layout.exchange, chosen.layout.head_chunks)
        log.info("%d steps at shifts %g and %g.", schedule.steps, schedule.video_shift, schedule.audio_shift)
        self._pool.activity.plan = {"layout": str(chosen.layout), "attention": attention}

    def _dtype(self, workers: Workers) -> torch.dtype:
        return self._execution.precision(workers, self.sampling.checkpoint.components[Part.DIT].dtype)

    def _work(self, sequence: _Sequence, chosen: Estimate, workers: Workers) -> Work:
        sampling, schedule, heads = self.sampling, self.sampling.schedule, self.sampling.recipe.heads

        def times(conditioning: Conditioning) -> list[float]:
            steps = (conditioning.times(sigma, schedule.audio_sigma(sigma)) for sigma in schedule.sigmas[:-1])
            return list(dict.fromkeys(time for step in steps for time in step))

        masked, unmasked = times(sequence.conditioning), times(sequence.conditioning.unmasked())
        mix = None
        if heads:
            mix = heads.mix(schedule.video_shift)[schedule.first :], heads.mix(schedule.audio_shift)[schedule.first :]
        return Work(
            model=sampling.checkpoint.components[Part.DIT].address,
            loras=[lora.address for lora in sampling.loras],
            dtype=self._dtype(workers),
            layout=chosen.layout,
            times=masked if len(masked) <= len(unmasked) + PLANNED_MASK_TIMES else unmasked,
            mix=mix,
            cache=sampling.working_cache,
            sparsity=sampling.sparsity,
        )


def _tokens(sequence: _Sequence) -> int:
    return sequence.conditioning.tokens(sequence.shape)


def _same(one: Any, other: Any) -> bool:
    """By value: ComfyUI's samplers copy the conditioning for every call."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return bool(one.equal(other))
    if is_dataclass(one):
        return _same(tuple(vars(one).values()), tuple(vars(other).values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
