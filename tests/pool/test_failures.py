"""Real workers that die, freeze, fail or are cancelled. Nothing may hang, and the next run must be right."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from h3_core import H3Error
from h3_core.pool import crew, supervisor
from h3_core.pool.supervisor import Pool
from support import ROOT, difference, runs
from support.workers import alive, eventually, pids


class Cancelled(BaseException):
    """Like ComfyUI's, it is no Exception."""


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


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("die", r"Rank 1 \(cpu\) is gone \(exit code 9\)"),
        ("raise", r"(?s)Rank 1 \(cpu\) failed.*Traceback.*an injected fault"),
    ],
)
def test_a_fault_inside_a_collective_is_named_and_the_next_run_is_right(h3, spy, one_rank, action, message):
    before = pids(h3.pool)
    with spy.fault("all_to_all_single", 1, action), pytest.raises(H3Error, match=message):
        runs.sample(h3)
    assert not any(map(alive, before))
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4


def test_a_slow_worker_is_waited_for_and_a_frozen_one_is_not(h3, spy, one_rank, monkeypatch):
    before = pids(h3.pool)
    monkeypatch.setattr(crew, "SILENCE_SECONDS", 3.0)
    with spy.fault("digest check", 1, 5):
        assert difference(runs.sample(h3)[0], one_rank()) < 1e-4
    with pytest.raises(H3Error, match=r"Rank 0 \(cpu\) has been frozen"):
        runs.sample(h3, on_step=lambda step: psutil.Process(before[0]).suspend())
    assert not any(map(alive, before))


def test_a_worker_that_died_while_idle_costs_no_run(h3, one_rank):
    before = pids(h3.pool)
    psutil.Process(before[1]).kill()
    assert eventually(lambda: not alive(before[1]))
    time.sleep(0.2)
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4 and not any(map(alive, before))


def test_cancel_returns_inside_a_step_and_keeps_the_workers(h3, spy, one_rank, cancel):
    before = pids(h3.pool)
    with spy.fault("all_to_all_single", 0, 1.0):

        def cancel_in_the_next_step(step):
            spy.take(before[0])
            threading.Timer(0.3, cancel.set).start()

        with pytest.raises(Cancelled):
            runs.sample(h3, on_step=cancel_in_the_next_step)
        assert len(spy.take(before[0])) < 6, "the step had finished"
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4 and pids(h3.pool) == before


def test_an_abandoned_step_that_never_ends_costs_only_a_restart(h3, spy, one_rank, cancel, monkeypatch):
    before = pids(h3.pool)
    monkeypatch.setattr(supervisor, "DRAIN_SECONDS", 1.0)
    threading.Timer(1.0, cancel.set).start()
    with spy.fault("digest check", 0, 3600), pytest.raises(Cancelled):
        runs.sample(h3)
    assert difference(runs.sample(h3)[0], one_rank()) < 1e-4 and not any(map(alive, before))


def test_threads_take_turns(h3, one_rank):
    lengths = [131, 133, 132, 131]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda tokens: runs.sample(h3, tokens)[0], lengths))
    assert max(difference(result, one_rank(tokens)) for result, tokens in zip(results, lengths, strict=True)) < 1e-4


def test_cancel_during_start_up_leaves_no_process():
    def poll():
        if psutil.Process().children() != before:
            raise Cancelled

    before = psutil.Process().children()
    with Pool("cpu,cpu", poll=poll) as pool, pytest.raises(Cancelled):
        pids(pool)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("action", ["raise", 3600], ids=["fails", "hangs"])
def test_a_library_that_does_not_start_falls_back_to_the_host_transport(
    spy, checkpoint, one_rank, monkeypatch, caplog, action
):
    """gloo plays NCCL's part: it is the CPU's library, and takes the same path."""
    monkeypatch.setattr(supervisor, "TRANSPORT_SECONDS", 8.0)
    environment = dict(os.environ)
    with spy.fault("all_to_all_single", 1, action), Pool("cpu,cpu") as pool:
        latents, report = runs.sample(runs.on(pool, checkpoint))
    assert report["transport"] == "host" and difference(latents, one_rank()) < 1e-4
    assert "gloo did not start, so the pool falls back" in caplog.text and dict(os.environ) == environment


def test_two_ranks_need_no_torch_distributed(checkpoint, one_rank, monkeypatch):
    monkeypatch.setenv("H3_TEST_NO_DISTRIBUTED", "1")
    with Pool("cpu,cpu") as pool:
        latents, report = runs.sample(runs.on(pool, checkpoint))
    assert report["transport"] == "host" and difference(latents, one_rank()) < 1e-4


def test_closing_from_another_thread_while_workers_start_leaves_no_process():
    before, pool = psutil.Process().children(), Pool("cpu,cpu")
    threading.Timer(0.5, pool.close).start()
    with pytest.raises(H3Error, match="closed"):
        pids(pool)
    assert psutil.Process().children() == before


def test_a_transport_asked_for_by_name_does_not_fall_back(spy):
    with (
        spy.fault("all_to_all_single", 1, "raise"),
        Pool("cpu,cpu", "gloo") as pool,
        pytest.raises(H3Error, match="injected"),
    ):
        pids(pool)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize("ending", ["killed", "killed after forking", "group terminated", "returns without closing"])
def test_workers_and_files_go_with_their_parent(tmp_path, ending):
    script = f"""if True:
        import os, sys
        from h3_core import H3
        h3 = H3.load("demo", devices="cpu,cpu", transport="host")
        with h3.pool.use() as workers:
            if os.fork() == 0:  # a child that exits normally must leave the pool alone
                sys.exit()
            os.wait()
            if {"forking" in ending} and os.fork() == 0:  # holds the sockets open until the test ends
                sys.stdin.read()
                os._exit(0)
            print(*(member.pid for member in workers.crew.members), flush=True)
        sys.stdin.readline()
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=environment,
        stdin=-1,
        stdout=-1,
        text=True,
        start_new_session=True,
    ) as parent:
        workers = [int(pid) for pid in parent.stdout.readline().split()]
        assert len(workers) == 2 and all(map(alive, workers)) and list(tmp_path.glob("h3-pool-*/demo"))
        if "killed" in ending:
            parent.send_signal(signal.SIGKILL)
        elif ending == "group terminated":
            os.killpg(parent.pid, signal.SIGTERM)
        else:
            print(file=parent.stdin, flush=True)
        assert eventually(lambda: not any(map(alive, workers)) and not list(tmp_path.glob("h3-pool-*")))
