"""One run of the transformer, for our samplers and for ComfyUI's. Whoever steps holds the latents, so it can resume."""

from __future__ import annotations

import logging
import time
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..architecture import Part
from ..cache.decision import Decision
from ..errors import H3Error
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens, tokens_to_latents, with_fresh_padding
from ..parallel.layout import Layout
from ..planner.cost_model import Estimate
from ..planner.search import ParallelConfig
from ..pool.pool import Pool, RestartHistory, Workers
from ..rpc.run_config import RunConfig
from ..sampling.noise import with_noised_conditions
from ..weights.file_watch import FileWatch
from .control_hints import EncodeMean, hint_tokens
from .dit_run import DiTRun, Timestep
from .execution import ExecutionConfig
from .params import ResolvedParams
from .report import run_report
from .sequences import SLOTS, PackedSequence, SequenceSlots
from .workload import ModelSummary, RunSummary

log = logging.getLogger("h3_pool")


class Session:
    """A run that has the pool to itself from entry to exit. Nothing is loaded until the first prediction."""

    def __init__(self, pool: Pool, execution: ExecutionConfig, sampling: ResolvedParams, encode: EncodeMean) -> None:
        """`encode` makes the latents of ControlNets' hints, and may remember them from run to run."""
        self.sampling = sampling
        self.decisions: dict[int, Decision] = {}  # the cache's, by step, in the first call: the positive prompt's
        self.last_decision = Decision(False)  # in the latest call
        self._pool = pool
        self._execution = execution
        self._encode = encode
        self._hints: dict[ClipShape, tuple[Tensor, ...]] = {}  # one for each ControlNet
        self._sequences = SequenceSlots()
        self._warnings: list[str] = []
        self._files = FileWatch(sampling.files)
        self._changed_files: tuple[str, ...] = ()
        self._run: DiTRun | None = None
        self._planned_for: RunSummary | None = None  # what the workers have left room for
        self._most_tokens = 0
        self._forward_seconds: list[float] = []
        self._restarts = 0
        self._restart_history = RestartHistory()
        self._exit_stack = ExitStack()
        self._expected_step_seconds = 0.0
        self._load_seconds = 0.0
        self._hint_seconds = 0.0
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

    @property
    def warnings(self) -> list[str]:
        """Everything so far that may cost quality, or that departs from the settings."""
        return list(self._warnings)

    def warn(self, *warnings: str) -> None:
        """Log each warning that is new to this run, and add it to the report."""
        for warning in warnings:
            if warning not in self._warnings:
                self._warnings.append(warning)
                log.warning("%s", warning)

    def predict(
        self, conditioning: Conditioning, x: Latents, sigma: float, batch_item: Hashable = 0, replay: bool = False
    ) -> Latents:
        """Return the velocities, `clean − noise`, at any sigma. A cache and PDD heads allow only the next planned one.

        `batch_item` tells apart the calls of one step that may share their conditioning, such as the clips of a batch
        or context windows. Each has a cache of its own. A `replay` repeats a step of an earlier attempt only to refill
        the cache, and is no step of this run.
        """
        shape = ClipShape.of(x)
        velocity = self.predict_tokens(conditioning, shape, latents_to_tokens(x), sigma, None, batch_item, replay)
        return tokens_to_latents(*velocity, shape)

    def predict_tokens(
        self,
        conditioning: Conditioning,
        shape: ClipShape,
        x: Latents,
        video_sigma: float,
        audio_sigma: float | None = None,
        batch_item: Hashable = 0,
        replay: bool = False,
    ) -> Latents:
        """Do the same for latents in the form of the DiT's tokens. The next call overwrites the result."""
        sequence, step, video_sigma = self._place(conditioning, shape, video_sigma, batch_item, replay)
        times = conditioning.timesteps(video_sigma, audio_sigma or self.sampling.schedule.audio_sigma(video_sigma))
        attempt = partial(self._predict, sequence, with_fresh_padding(x, shape), Timestep(step, video_sigma, times))
        try:
            velocity, self.last_decision = self._pool.run_with_restarts(attempt, self._restart_history)
        except H3Error as error:
            if changed := self._files.newly_changed() or self._changed_files:
                raise H3Error(
                    f"{changed[0]} was overwritten during this run, which then failed. Run it again, with a copy of "
                    f"the file if another program is writing to it. The failure was: {error}"
                ) from error
            raise
        self._warn_of_changes(self._files.newly_changed(), step)
        if not replay:
            self.decisions.setdefault(step, self.last_decision)
            sequence.last_steps[batch_item] = step
        return velocity

    def skip(
        self, conditioning: Conditioning, x: Latents, sigma: float, batch_item: Hashable, decision: Decision
    ) -> None:
        """Count a prediction that an earlier attempt made, with what its cache decided, as if this run had made it."""
        sequence, step, _ = self._place(conditioning, ClipShape.of(x), sigma, batch_item, replay=False)
        self.decisions.setdefault(step, decision)
        sequence.last_steps[batch_item] = step

    def _place(
        self, conditioning: Conditioning, shape: ClipShape, video_sigma: float, batch_item: Hashable, replay: bool
    ) -> tuple[PackedSequence, int, float]:
        """Return a call's sequence, its step and its exact sigma, or raise if it comes out of order."""
        schedule = self.sampling.schedule
        step = schedule.step_at(video_sigma)
        is_planned = step is not None
        if step is None:  # a second-order sampler is between two steps
            step = max(0, sum(sigma > video_sigma for sigma in schedule.sigmas[:-1]) - 1)
        else:
            video_sigma = schedule.sigmas[step]  # to the last bit, so that its modulation is found in the table
            self._pool.activity.advance(step)
        sequence = self._sequence(conditioning, shape, batch_item, step)
        self._check_order(replay or (is_planned and sequence.last_steps.get(batch_item) in (None, step - 1)))
        return sequence, step, video_sigma

    def report(self) -> dict[str, Any]:
        assert self._run is not None
        sample_seconds = time.perf_counter() - self._started - self._load_seconds - self._hint_seconds
        hint_seconds = {"hints": self._hint_seconds} if self.sampling.controls else {}
        return run_report(self.sampling, self._run, list(self.decisions.values())) | {
            "forwards": self.forwards,
            "tokens": self._most_tokens,
            "warnings": self.warnings,
            "restarts": self._restarts,
            "seconds": hint_seconds | {"load": self._load_seconds, "sample": sample_seconds},
            "forward_seconds": list(self._forward_seconds),
        }

    def _warn_of_changes(self, files: tuple[str, ...], step: int) -> None:
        self._changed_files += files
        for file in files:
            self.warn(
                f"{file} was overwritten during this run, by step {step + 1}. From there on the clip may mix its old "
                "weights with its new ones. Run it again, with a copy of the file if another program is writing to it."
            )

    def _check_order(self, in_order: bool) -> None:
        has_pdd_heads = self.sampling.recipe.heads is not None
        if not in_order and (has_pdd_heads or self.sampling.working_cache):
            raise H3Error(
                f"{'A PDD model' if has_pdd_heads else 'The cache'} needs the model to be called once a step, "
                "and this sampler calls it more often or between steps. Use euler."
            )

    def _sequence(
        self, conditioning: Conditioning, shape: ClipShape, batch_item: Hashable, step: int
    ) -> PackedSequence:
        """Return the sequence for this call. Without a cache, the items of a batch share one."""
        has_cache = self.sampling.working_cache is not None
        cache_owner = batch_item if has_cache else None
        if sequence := self._sequences.find(conditioning, shape, cache_owner):
            return sequence
        conditioning.check(self.sampling.checkpoint.dit, shape)
        self.warn(*self.sampling.warnings(conditioning), *shape.notices)
        if self.sampling.controls and shape not in self._hints:
            self._encode_hints(shape)
        sequence = self._sequences.add(conditioning, shape, cache_owner, step)
        self._most_tokens = max(self._most_tokens, sequence.tokens)
        if self._run is not None:
            self._run.shards.pop(sequence.slot, None)
        if has_cache and self._sequences.overflowed:
            self.warn(
                f"Each step has more than {SLOTS} prompts, clips or windows. The cache serves {SLOTS - 1} of them, and "
                "the others are computed at every step."
            )
        return sequence

    def _encode_hints(self, shape: ClipShape) -> None:
        started = time.perf_counter()
        controls = self.sampling.controls
        self._hints[shape] = tuple(hint_tokens(control, shape, self._encode, self.warn) for control in controls)
        self._hint_seconds += time.perf_counter() - started
        self._planned_for = None  # the video VAE may have displaced blocks

    def _predict(
        self, sequence: PackedSequence, x: Latents, at: Timestep, workers: Workers
    ) -> tuple[Latents, Decision]:
        run = self._run
        if run is None or run.workers is not workers or sequence.slot not in run.shards:
            started = time.perf_counter()
            with self._pool.activity.stage("load"):
                run = self._begin(sequence, workers)
            self._load_seconds += time.perf_counter() - started
        outcome = run.predict(sequence.slot, x, at, self._expected_step_seconds)
        self._expected_step_seconds = max(self._expected_step_seconds, outcome.seconds)
        self._forward_seconds.append(outcome.seconds)
        self._warn_of_changes(outcome.changed_files, at.step)
        return outcome.velocity, outcome.decision

    def _begin(self, sequence: PackedSequence, workers: Workers) -> DiTRun:
        """Set the sequence up on these workers, after loading the DiT or leaving more room if that is needed."""
        longest = self._sequences.longest
        summary = self.sampling.summary(longest.conditioning.segments(longest.shape), len(self._sequences))
        run = self._run
        if run is None or run.workers is not workers or summary != self._planned_for:
            run = self._load(summary, sequence, workers)
            self._planned_for = summary
        conditioning = with_noised_conditions(sequence.conditioning, self.sampling.seed)
        run.begin(sequence.slot, conditioning, sequence.shape, self._hints.get(sequence.shape, ()))
        return run

    def _load(self, summary: RunSummary, sequence: PackedSequence, workers: Workers) -> DiTRun:
        """Plan the run, and have the workers keep as many blocks as its activations leave room for."""
        kernels, plan = self._execution.plan(workers, ModelSummary.of(self.sampling.checkpoint), summary)
        self._expected_step_seconds = max(self._expected_step_seconds, plan.seconds)
        self.warn(*kernels.notices)
        if self._run is None:
            self._run = DiTRun(workers, self._run_config(plan.layout, workers), kernels)
            self._announce(self._run, sequence, plan)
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
            run.load(self.sampling.planned_times(sequence.conditioning), self.sampling.pdd_mix(), activation_bytes)
        if streamed := max(rank.streamed_blocks for rank in run.loaded):
            log.info("%d blocks stream from host memory.", streamed)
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
            controls=tuple(control.settings for control in self.sampling.controls),
        )

    def _announce(self, run: DiTRun, sequence: PackedSequence, plan: Estimate) -> None:
        schedule, layout = self.sampling.schedule, plan.layout
        self.warn(*plan.warnings)
        if run.kernels.could_be_faster:
            _suggest_fast_attention()
        details = sequence.shape, sequence.tokens, layout, run.kernels.label, run.config.dtype
        log.info("Sampling %s, %d tokens: %s, %s attention, %s.", *details)
        if layout.ulysses > 1:
            log.info("Ulysses exchanges the %s, in %d chunk(s).", layout.exchange, layout.head_chunks)
        log.info("%d steps at shifts %g and %g.", schedule.steps, schedule.video_shift, schedule.audio_shift)
        self._pool.activity.plan = {"layout": str(layout), "attention": run.kernels.label}


@cache
def _suggest_fast_attention() -> None:
    """Say it once in a process."""
    log.info(
        "This run uses exact attention. These devices have a faster kernel that costs some fidelity: choose "
        "attention=fast, or --fast on the command line."
    )
