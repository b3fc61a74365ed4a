"""A pool's start and end: falling back, being cancelled or closed meanwhile, and leaving nothing behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from h3_core import H3Error
from h3_core.parallel.comm.shm_barrier import SHARED_MEMORY
from h3_core.pool.pool import Pool
from support import ROOT, difference, runs
from support.workers import Cancelled, alive, eventually, pids


def test_cancel_during_start_up_leaves_no_process():
    def poll():
        if any("boot.py" in str(child.cmdline()) for child in {*psutil.Process().children()} - {*before}):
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
    monkeypatch.setattr("h3_core.pool.joining.TRANSPORT_SECONDS", 8.0)
    environment = dict(os.environ)
    with spy.fault("all_to_all_single", 1, action), Pool("cpu,cpu") as pool:
        latents, report = runs.sample(runs.on(pool, checkpoint))
    assert report["transport"] == "host" and difference(latents, one_rank()) < 1e-4
    assert "gloo did not start, so the pool falls back" in caplog.text and dict(os.environ) == environment


def test_workers_need_no_torch_distributed_and_take_no_decoy_for_their_own_modules(
    checkpoint, one_rank, monkeypatch, tmp_path
):
    for name in ("utils", "nodes", "worker", "pool", "h3_core"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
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


PARENT = """if True:
    import os, sys
    from h3_core import H3
    h3 = H3.load("demo", devices=sys.argv[2], transport="host")
    with h3.pool.use() as workers:
        if os.fork() == 0:  # a child that exits normally must leave the pool alone
            sys.exit()
        os.wait()
        if "forking" in sys.argv[1] and os.fork() == 0:  # holds the sockets open until the test ends
            sys.stdin.read()
            os._exit(0)
        print(*(member.pid for member in workers.group.members), flush=True)
    sys.stdin.readline()
"""
ENDINGS = {
    "killed after forking": lambda parent: parent.kill(),
    "group terminated": lambda parent: os.killpg(parent.pid, signal.SIGTERM),
    "returns without closing": lambda parent: print(file=parent.stdin, flush=True),
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_pools_of_several_programs_live_side_by_side_and_each_goes_with_its_parent(tmp_path):
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(tmp_path)}, "stdin": -1, "stdout": -1, "text": True}
    with ExitStack() as stack:
        parents = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", PARENT, ending, devices], start_new_session=True, **options)
            )
            for ending, devices in zip(ENDINGS, ("cpu,cpu", "cpu", "cpu"), strict=True)
        ]
        crews = [[int(pid) for pid in parent.stdout.readline().split()] for parent in parents]
        for parent, workers, end in zip(parents, crews, ENDINGS.values(), strict=True):
            [folder] = tmp_path.glob(f"h3-pool-*-{parent.pid}-*")
            [shared] = {own.path for own in psutil.Process(workers[0]).memory_maps() if "/h3-pool-" in own.path} or [""]
            assert all(map(alive, workers)) and (folder / "demo").exists() and not os.path.exists(shared)
            end(parent)
            assert eventually(lambda: not any(map(alive, workers)) and not folder.exists())  # noqa: B023


def test_a_folder_whose_sweeper_was_killed_too_goes_when_the_next_pool_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Pool("cpu") as living, Pool("cpu") as later, subprocess.Popen([sys.executable, "-c", ""]) as dead:
        dead.wait()
        orphan = living.scratch.with_name(living.scratch.name.replace(f"-{os.getpid()}-", f"-{dead.pid}-"))
        elsewhere = tmp_path / f"h3-pool-00000000-{dead.pid}-another-container"
        for folder in (orphan, elsewhere):
            (folder / "demo").mkdir(parents=True)
        assert {living.scratch, later.scratch, elsewhere} == set(tmp_path.iterdir())


UNFINISHED = """if True:
    import os, sys, threading, torch
    from pathlib import Path
    from h3_core import H3
    from h3_core.geometry import ClipShape
    from h3_core.media.output import Output
    from h3_core.media.writer import ClipWriter
    from h3_core.parallel.comm import shm_barrier
    h3 = H3.load("demo", devices="cpu")
    threading.Thread(target=shm_barrier.ShmBarrier, args=(0, 2, "group", b"key", 8, h3.pool.scratch, 60)).start()
    with ClipWriter(Output.of(Path(sys.argv[1], "clip.mp4")), ClipShape(32, 32, 99), 32_000, None) as writer:
        writer.add_frames(torch.rand(98, 32, 32, 3))
        print(h3.pool.scratch, flush=True)
        sys.stdin.read()
"""


@pytest.mark.skipif(not SHARED_MEMORY.is_dir(), reason="needs process groups and /dev/shm")
def test_killing_a_whole_group_that_has_no_worker_leaves_no_folder_no_shared_memory_and_no_half_clip(tmp_path):
    folder = tmp_path / "片 [1] *"
    folder.mkdir()
    (folder / "clip.mp4").write_text("an earlier clip")
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(folder)}, "stdin": -1, "stdout": -1, "text": True}
    with subprocess.Popen([sys.executable, "-c", UNFINISHED, folder], start_new_session=True, **options) as parent:
        scratch, process = Path(parent.stdout.readline().strip()), psutil.Process(parent.pid)
        [shared] = eventually(lambda: {own.path for own in process.memory_maps() if own.path.endswith("group")})
        files = [scratch, Path(shared), *folder.glob(".*.partial")]
        assert [path.exists() for path in files] == [True] * 3 and files[1].parent == SHARED_MEMORY
        helpers = [child.pid for child in process.children()]
        os.killpg(parent.pid, signal.SIGKILL)
    assert eventually(lambda: not any(map(Path.exists, files)) and not any(map(alive, helpers)), 10)
    assert (folder / "clip.mp4").read_text() == "an earlier clip"
