"""What may go wrong while workers start, or to the folder that they started in."""

import errno
import os
import shutil
import tempfile

import psutil
import pytest

from h3_core import H3Error
from h3_core.pool import startup, worker_group
from h3_core.pool.pool import Pool
from support import difference, runs
from support.workers import alive, pids


def test_a_worker_that_freezes_while_starting_is_replaced(checkpoint, one_rank, monkeypatch, caplog):
    started, start_worker = [], startup.start_worker

    def freeze_the_first(*arguments):
        started.append(start_worker(*arguments))
        if len(started) == 1:
            psutil.Process(started[0].pid).suspend()
        return started[-1]

    expected = one_rank()
    monkeypatch.setattr(startup, "start_worker", freeze_the_first)
    monkeypatch.setattr(worker_group, "SILENCE_SECONDS", 3.0)
    with Pool("cpu") as pool:
        assert difference(runs.sample(runs.on(pool, checkpoint))[0], expected) < 1e-4
    assert "s while starting" in caplog.text and "firewall" not in caplog.text
    assert len(started) == 2 and not alive(started[0].pid) and pool.restarts == 1


@pytest.mark.parametrize(("deaths", "transport"), [(1, "gloo"), (2, "host")])
def test_only_a_second_death_while_joining_is_blamed_on_the_transport(spy, deaths, transport):
    with spy.fault("all_to_all_single", 1, "crash", deaths), Pool("cpu,cpu") as pool, pool.use() as workers:
        assert workers.transport == transport and spy.faults_left() == 0


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_warm_pool_outlives_its_temporary_folders_parent(checkpoint, one_rank, monkeypatch, tmp_path, ranks):
    expected = one_rank()
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    with Pool(["cpu"] * ranks) as pool:
        before = pids(pool)
        shutil.rmtree(tmp_path / "temp")
        latents, _ = runs.sample(runs.on(pool, checkpoint, ring=2))
        assert difference(latents, expected) < 1e-4
        assert (pids(pool) == before) == (ranks == 2)  # four need new groups for that layout


@pytest.mark.parametrize(
    ("call", "number", "message"),
    [
        ("socket.create_server", errno.EMFILE, "Too many open files.*ulimit -n"),
        ("h3_core.pool.startup.start_worker", errno.EMFILE, "Too many open files.*ulimit -n"),
        ("socket.socket.accept", errno.EMFILE, "Too many open files.*ulimit -n"),
        ("h3_core.rpc.shm_buffer.create", errno.ENOSPC, "No space left.*shared memory"),
        ("tempfile.mkdtemp", errno.ENOSPC, "No space left.*TMPDIR"),
    ],
)
def test_what_the_system_runs_out_of_is_named_with_its_remedy(monkeypatch, call, number, message):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    before = psutil.Process().children()
    monkeypatch.setattr(call, fail)
    with Pool("cpu") as pool, pytest.raises(H3Error, match=message):
        pids(pool)
    assert psutil.Process().children() == before
