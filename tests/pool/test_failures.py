"""Real workers that die, freeze, fail or are cancelled. Nothing may hang, and the clip must be right."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import psutil
import pytest
import torch

from h3_core import CacheConfig, H3Error
from h3_core.errors import WorkerBugError
from h3_core.planner import search
from h3_core.pool import worker_group
from h3_core.pool.pool import Pool
from h3_core.rpc import requests
from support import difference, runs
from support.workers import Cancelled, alive, eventually, pids

SMALL = {"width": 96, "height": 64, "frames": 22, "steps": 2}


@pytest.fixture(scope="module")
def cancel():
    return threading.Event()


@pytest.fixture(scope="module")
def h3(checkpoint, cancel):
    def poll():
        if cancel.is_set():
            cancel.clear()
            raise Cancelled

    with Pool("cpu,cpu", "gloo", poll=poll) as pool:
        yield runs.on(pool, checkpoint, ulysses=2)


def after(index, action, seen=None):
    def on_step(step):
        if seen is not None:
            seen.append(step.index)
        if step.index == index:
            action()

    return on_step


def test_a_run_whose_worker_is_killed_goes_on_from_its_last_step_to_the_same_bits(h3, lora, caplog):
    options, seen = {"steps": 5, "sampler": "res_multistep", "loras": [lora]}, []
    clean, before = runs.sample(h3, **options)
    kill = psutil.Process(before["worker_pids"][1]).kill
    latents, report = runs.sample(h3, on_step=after(2, kill, seen), **options)
    assert difference(latents, clean) == 0 and seen == [0, 1, 2, 3, 4]
    assert (report["forwards"], report["restarts"], before["restarts"]) == (5, 1, 0)
    assert "Rank 1 (cpu) is gone (killed by signal 9)" in caplog.text and not any(map(alive, before["worker_pids"]))


def test_a_frozen_worker_is_replaced_and_the_cache_computes_the_step_that_it_resumes_at(h3, monkeypatch, caplog):
    frozen = psutil.Process(pids(h3.pool)[0])
    monkeypatch.setattr(worker_group, "SILENCE_SECONDS", 3.0)
    latents, report = runs.sample(h3, steps=5, cache=CacheConfig(mask="10010"), on_step=after(1, frozen.suspend))
    assert report["cached_steps"] == [1, 4] and "Rank 0 (cpu) has been frozen" in caplog.text and not alive(frozen.pid)
    assert difference(latents, runs.sample(h3, steps=5, cache=CacheConfig(mask="10110"))[0]) == 0


def test_a_slow_worker_is_waited_for_and_one_that_hangs_in_a_call_is_not(h3, spy, monkeypatch, caplog):
    (clean, _), before = runs.sample(h3), pids(h3.pool)
    for name, value in (("SILENCE_SECONDS", 3.0), ("STEP_STALL_SECONDS", 2.5), ("STEP_STALL_FACTOR", 0)):
        monkeypatch.setattr(worker_group, name, value)

    def with_fault(seconds, times):
        with ExitStack() as stack:
            start = after(0, lambda: stack.enter_context(spy.fault("rms_norm", 1, seconds, times)))
            return runs.sample(h3, on_step=start)

    latents, report = with_fault(0.5, 10)
    assert max(report["forward_seconds"]) > worker_group.STEP_STALL_SECONDS
    assert difference(latents, clean) == 0 and pids(h3.pool) == before
    assert difference(with_fault(3600, 1)[0], clean) == 0 and not any(map(alive, before))
    assert re.search(
        r"(?s)\)\. Rank 1 \(cpu\) has been stuck in Predict.*Rank 1 \(cpu\) is at:.*reference.py", caplog.text
    )


def test_restarts_are_bounded_and_the_error_has_the_rank_the_device_and_the_traceback(h3, spy, one_rank, caplog):
    with spy.fault("rms_norm", 1, "raise"), pytest.raises(H3Error) as raised:
        runs.sample(h3)
    assert re.match(r"(?s)After 2 restarts.*Rank 1 \(cpu\) failed.*Traceback.*an injected fault", str(raised.value))
    assert caplog.text.count("Resuming on new workers") == 2 and h3.pool.workers is None
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4


def test_progress_resets_the_limit_on_restarts(h3, spy, monkeypatch):
    clean, restarts = runs.sample(h3, steps=3)[0], h3.pool.restarts
    monkeypatch.setattr("h3_core.pool.pool.RESTARTS", 1)
    with ExitStack() as faults:
        latents, _ = runs.sample(
            h3, steps=3, on_step=lambda step: faults.enter_context(spy.fault("rms_norm", 1, "raise", 1))
        )
    assert difference(latents, clean) == 0 and h3.pool.restarts == restarts + 2


def test_on_step_may_decode_but_not_sample_or_unload_and_neither_costs_a_restart(h3):
    clean, before, previews = runs.sample(h3)[0], pids(h3.pool), []

    def on_step(step):
        previews.append(h3.decode(step.latents()))
        for refused in (lambda: runs.sample(h3), lambda: h3.generate("Cats", **SMALL), h3.unload):
            with pytest.raises(H3Error, match="from inside on_step"):
                refused()

    assert difference(runs.sample(h3, on_step=on_step)[0], clean) == 0 and pids(h3.pool) == before
    assert difference(previews[-1], h3.decode(clean)) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_cannot_end_its_parents_workers(h3):
    before = pids(h3.pool)
    if (child := os.fork()) == 0:
        refused = False
        try:
            h3.pool.stop()
            h3.close()
            h3.prepare(runs.SHAPE)
        except H3Error as error:
            refused = "forked" in str(error)
        finally:
            os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0 and pids(h3.pool) == before and h3.pool.scratch.exists()


@pytest.mark.parametrize("mistake", ["in a handler", "in a request"])
def test_a_programming_error_is_reported_at_once_and_never_retried(h3, spy, caplog, mistake):
    @dataclass(frozen=True)
    class Unknown:
        pass

    with spy.fault("rms_norm", 1, "slip"), pytest.raises(WorkerBugError, match=r"(?s)in H3 Pool itself.*TypeError"):
        if mistake == "in a handler":
            runs.sample(h3)
        else:
            h3.pool.run_with_restarts(lambda workers: workers.group.call(requests.SetBudget(Unknown(), None)))
    assert "Resuming on new workers" not in caplog.text


def test_a_run_that_the_planner_gave_ring_resumes_with_the_kernels_that_it_began_with(h3, monkeypatch):
    asked, submit = [], worker_group.WorkerGroup.submit

    def watched(group, sent):
        if isinstance(sent, list) and isinstance(sent[0], requests.ChooseAttention):
            asked.extend(sent)
        return submit(group, sent)

    monkeypatch.setattr(worker_group.WorkerGroup, "submit", watched)
    monkeypatch.setattr(search, "best", lambda estimates: next(each for each in estimates if each.layout.ring == 2))
    kill = psutil.Process(pids(h3.pool)[1]).kill
    report = runs.sample(runs.on(h3.pool, h3.checkpoint), on_step=after(0, kill))[1]
    assert (report["restarts"], asked[0].need_lse, asked[-1].need_lse) == (1, False, True)
    assert asked[-1].previous == report["attention"]


def test_encoding_and_decoding_survive_too_and_a_crash_in_native_code_tells_where(h3, spy, caplog):
    latents = runs.sample(h3)[0]
    with spy.fault("all_to_all_single", 1, "crash", 1):
        picture = h3.encode("", {0: torch.zeros(64, 96, 3, dtype=torch.uint8)}).keyframes[0].video
    with spy.fault("all_to_all_single", 0, "run out", 1):
        frames = h3.decode(latents)
    assert re.search(r"(?s)Rank 1 \(cpu\) is gone \(killed by signal 11\).*in encode_video", caplog.text)
    assert "Rank 0 (cpu) ran out of memory" in caplog.text and difference(frames, h3.decode(latents)) == 0
    again = runs.on(h3.pool, h3.checkpoint).encode("", {0: torch.zeros(64, 96, 3, dtype=torch.uint8)})
    assert difference(picture, again.keyframes[0].video) == 0


def test_a_kernel_that_crashes_in_its_trial_is_passed_over_by_every_rank(checkpoint, spy, one_rank, caplog):
    with spy.fault("_scaled_dot_product_flash_attention_for_cpu", 1, "crash"), Pool("cpu,cpu", "gloo") as pool:
        latents, report = runs.sample(runs.on(pool, checkpoint, ulysses=2))
    assert report["attention"] == "PyTorch" and caplog.text.count("Resuming on new workers") == 1
    assert difference(latents, one_rank()) < 1e-4
    assert "Rank 1: Passing over PyTorch CPU flash on cpu: it crashed a worker" in caplog.text  # from the worker's log


@pytest.mark.parametrize(
    ("stage", "call"),
    [
        ("encode", "scaled_dot_product_attention"),
        ("load", "digest check"),
        ("sample", "all_to_all_single"),
        ("decode", "layer_norm"),
    ],
)
def test_cancel_returns_while_the_workers_are_still_busy_and_costs_no_worker(h3, spy, cancel, stage, call):
    def generate():
        return runs.on(h3.pool, h3.checkpoint, ulysses=2).generate("Cats", **SMALL).video

    def hold_and_cancel():
        assert eventually(lambda: not spy.faults_left())
        busy.append(h3.pool.activity.progress.stage)
        cancel.set()

    clean, before, busy = generate(), pids(h3.pool), []
    with spy.fault(call, 0, "hold", 1), ThreadPoolExecutor(1) as thread, pytest.raises(Cancelled):
        thread.submit(hold_and_cancel)
        generate()  # the worker is held until the fault ends, so this must return before it does
    assert busy == [stage] and difference(generate(), clean) == 0 and pids(h3.pool) == before


def test_an_abandoned_step_that_never_ends_costs_only_a_restart(h3, spy, one_rank, cancel, monkeypatch):
    before = pids(h3.pool)
    monkeypatch.setattr("h3_core.pool.pool.DRAIN_SECONDS", 1.0)
    threading.Timer(1.0, cancel.set).start()
    with spy.fault("digest check", 0, 3600), pytest.raises(Cancelled):
        runs.sample(h3)
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4 and not any(map(alive, before))


def test_threads_take_turns(h3, one_rank):
    lengths = [131, 133, 132, 131]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda tokens: runs.sample(h3, tokens)[0], lengths))
    assert max(difference(result, one_rank(tokens)) for result, tokens in zip(results, lengths, strict=True)) < 1e-4
