"""What more workers gain, and what the pool itself costs."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from h3_core.engine.params import SamplingParams
from h3_core.pool.pool import Pool

from . import model
from .bench import AGREEMENT, OURS, STANDARD, Bench, agreement, conditioning, noise, show
from .speed import floor

CONTROL_ROWS = 512


def side_by_side(threads: ThreadPoolExecutor, jobs: Sequence[Callable[[], None]]) -> None:
    for future in [threads.submit(job) for job in jobs]:
        future.result()


def scaling(bench: Bench) -> None:
    """CPU workers have one thread each. With one card, two ranks share it, which shows only what exchanging costs."""
    devices = [*bench.devices] * (2 if len(bench.devices) == 1 else 1)
    counts = [count for count in (1, 2, 3, 4, 8) if count <= len(devices)]
    given, x, latents = (
        conditioning(bench.dit),
        noise(bench.dit, bench.sizes.clip),
        noise(bench.dit, bench.sizes.decoded),
    )
    blocks = min(bench.dit.blocks, 8)  # so that every pool fits the devices at once
    state = model.random_state(replace(bench.dit, blocks=blocks), bench.dtype)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        engines, sessions = {}, {}
        for count in counts:
            torch.set_num_threads(count)  # the workers share out the caller's
            h3 = engines[str(count)] = bench.engine(stack.enter_context(Pool(devices[:count])), state, "few blocks")
            sessions[str(count)] = stack.enter_context(h3.session(h3.sampling(SamplingParams(sigmas=[0.5, 0]))))
            sessions[str(count)].predict(given, x, 0.5)
        runners: dict[str, Callable[[], object]] = {
            name: partial(own.predict, given, x, 0.5) for name, own in sessions.items()
        }
        if bench.on_cpu:  # the most that these cores give: each has a floor of its own, and nothing is exchanged
            threads = stack.enter_context(ThreadPoolExecutor(counts[-1], "floor", torch.set_num_threads, (1,)))
            floors = [floor(bench, CONTROL_ROWS, bench.dtype) for _ in range(counts[-1])]
            runners |= {f"{count} bare": partial(side_by_side, threads, floors[:count]) for count in counts}
        forwards, results = bench.race(runners)
        decodes, _ = bench.race({name: partial(own.decode, latents) for name, own in engines.items()})
        reports = {name: own.report() for name, own in sessions.items()}
    agreement({name: results[name] for name in sessions} | {OURS: results["1"]}, AGREEMENT[bench.dtype])
    rows = [["Workers", "Transport", "Forward, s", "Speed-up", "Decode, s", "Speed-up"]]
    rows[0] += ["Speed-up of bare products"] * bench.on_cpu
    for name, report in reports.items():
        rows.append([name, report["transport"]])
        for seconds in (forwards, decodes):
            rows[-1] += [str(seconds[name]), f"{seconds['1'] / seconds[name]:.2f}"]
        if bench.on_cpu:
            rows[-1].append(f"{int(name) * (forwards['1 bare'] / forwards[f'{name} bare']):.2f}")
    show(
        f"Workers on {', '.join(devices)}: {blocks} block(s), {reports['1']['tokens']:,} tokens, in {bench.dtype}", rows
    )
    if bench.on_cpu:
        bench.target("two workers 1.85 times as fast in a forward", forwards["1"] / forwards["2"] >= 1.85)
        bench.target("two workers 1.85 times as fast in a decode", decodes["1"] / decodes["2"] >= 1.85)


def overhead(bench: Bench) -> None:
    """A step of the sampler, less what the slowest worker spent in the transformer, which here is a very narrow one."""
    config = replace(model.dit_config(1, pruned=True), hidden=32, heads=2, head_dim=8, ffn=32, rope_frequencies=(1.0,))
    state, rows = model.random_state(config, bench.dtype), [["Workers", "Milliseconds", "Share of a 2-second step"]]
    ends: list[float] = []
    for devices in (bench.devices[:1], [*bench.devices, *bench.devices][:2]):
        with Pool(devices) as pool:
            h3 = bench.engine(pool, state, "narrow")
            run = conditioning(config), STANDARD, h3.sampling(SamplingParams(steps=12))
            computed = h3.sample(*run, on_step=lambda _: ends.append(time.perf_counter()))[1]["forward_seconds"]
        steps = [after - before for before, after in pairwise(ends[-len(computed) :])]
        lost = statistics.median(step - own for step, own in zip(steps, computed[1:], strict=True))
        rows.append([str(len(devices)), f"{lost * 1e3:.1f}", f"{lost / 2:.2%}"])
        bench.target(f"an overhead under 1% with {len(devices)} worker(s)", lost < 0.02)
    show(f"The pool's overhead in a step of {STANDARD}", rows)
