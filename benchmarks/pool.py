"""What more workers gain, and what the pool itself costs."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from h3_core.engine.params import SamplingParams
from h3_core.pool.pool import Pool

from . import model
from .bench import DTYPE, MAX_ERROR, STANDARD, Bench, conditioning, noise, relative_error, show

SIGMA = 0.5
SCALING_BLOCKS = 8  # at most, so that every pool fits the devices at once
LEAST_CPU_SPEED_UP = 1.2  # of a second worker; anything less is a clear regression
TYPICAL_STEP_SECONDS = 2
MAX_OVERHEAD_MILLISECONDS = 20  # 1% of a typical step


def scaling(bench: Bench) -> None:
    """Time pools of several sizes. With one card, two ranks share it, which shows only what exchanging costs."""
    devices = _at_least_two(bench.devices)
    sizes = [size for size in (1, 2, 3, 4, 8) if size <= len(devices)]
    blocks = min(bench.dit.blocks, SCALING_BLOCKS)
    state = bench.dit_state
    if blocks < bench.dit.blocks:
        state = model.random_state(replace(bench.dit, blocks=blocks), DTYPE)
    prompt = conditioning(bench.dit)
    x = noise(bench.dit, bench.sizes.clip)
    latents = noise(bench.dit, bench.sizes.decoded)

    forward_runners = {}
    decode_runners = {}
    reports = {}
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        for size in sizes:
            torch.set_num_threads(size)  # CPU workers share out the caller's threads, so each gets one
            name = str(size)
            h3 = bench.engine(stack.enter_context(Pool(devices[:size])), f"dit of {blocks}", state)
            session = stack.enter_context(h3.session(h3.sampling(SamplingParams(sigmas=[SIGMA, 0]))))
            forward_runners[name] = partial(session.predict, prompt, x, SIGMA)
            decode_runners[name] = partial(h3.decode, latents)
            forward_runners[name]()  # this loads the weights
            reports[name] = session.report()
        forwards, velocities = bench.race(forward_runners)
        decodes, _ = bench.race(decode_runners)

    rows = [["Workers", "Transport", "Forward, s", "Speed-up", "Decode, s", "Speed-up"]]
    for name, report in reports.items():
        row = [name, report["transport"]]
        for timings in (forwards, decodes):
            row += [str(timings[name]), f"{timings['1'] / timings[name]:.2f}"]
        rows.append(row)
    show(f"Workers on {', '.join(devices)}: {blocks} block(s), {reports['1']['tokens']:,} tokens", rows)
    error = max(relative_error(velocity, velocities["1"]) for velocity in velocities.values())
    bench.figures.at_most("Several workers' error from one", error, MAX_ERROR)
    for what, timings in (("Forward", forwards), ("Decode", decodes)):
        measure = f"{what}: speed-up of two workers"
        if bench.on_cpu:
            bench.figures.at_least(measure, timings["1"] / timings["2"], LEAST_CPU_SPEED_UP)
        else:
            bench.figures.add(measure, f"{timings['1'] / timings['2']:.2f}")


def overhead(bench: Bench) -> None:
    """Time what a sampler's step takes beyond the transformer, which here is a very narrow one."""
    rows = [["Workers", "Milliseconds", f"Share of a {TYPICAL_STEP_SECONDS}-second step"]]
    # A CPU's workers compete with the caller for its cores.
    limit = MAX_OVERHEAD_MILLISECONDS * (3 if bench.on_cpu else 1)
    for size in (1, 2):
        seconds = _overhead_seconds(bench, _at_least_two(bench.devices)[:size])
        rows.append([str(size), f"{seconds * 1e3:.1f}", f"{seconds / TYPICAL_STEP_SECONDS:.2%}"])
        bench.figures.at_most(f"Milliseconds of overhead in a step with {size} worker(s)", seconds * 1e3, limit)
    show(f"The pool's overhead in a step of {STANDARD}", rows)


def _overhead_seconds(bench: Bench, devices: Sequence[str]) -> float:
    config = replace(model.dit_config(1, pruned=True), hidden=32, heads=2, head_dim=8, ffn=32, rope_frequencies=(1.0,))
    step_ends: list[float] = []
    with Pool(devices) as pool:
        h3 = bench.engine(pool, "narrow dit", model.random_state(config, DTYPE))
        sampling = h3.sampling(SamplingParams(steps=4))
        _, report = h3.sample(
            conditioning(config), STANDARD, sampling, on_step=lambda step: step_ends.append(time.perf_counter())
        )
    steps = [end - start for start, end in pairwise(step_ends)]
    return float(
        statistics.median(step - forward for step, forward in zip(steps, report["forward_seconds"][1:], strict=True))
    )


def _at_least_two(devices: Sequence[str]) -> list[str]:
    return list(devices) if len(devices) > 1 else [devices[0], devices[0]]
