"""The host-staged transport's own corners. Members are threads here."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from h3_core import H3Error
from h3_core.parallel.comm import shm, shm_barrier
from h3_core.runtime.devices import Device
from support import ROOT

SIZE = 3


@pytest.fixture(params=["shared memory", "memfd", "a file"])
def together(request, monkeypatch, tmp_path):
    """Runs a function on three links whose slots hold one page, so that exchanges take many rounds."""
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(
        shm_barrier, "SHARED_MEMORY", tmp_path / ("shm" if request.param == "shared memory" else "absent")
    )
    if request.param == "a file":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(shm, "OUTBOX_BYTES", 2 * SIZE * shm.mmap.PAGESIZE)

    def member(rank, work):
        meet = partial(shm_barrier.ShmBarrier, rank, SIZE, "outboxes", b"key", scratch=tmp_path, seconds=30)
        return work(shm.ShmCommunicator(rank, SIZE, Device("cpu"), meet))

    with ThreadPoolExecutor(SIZE) as threads:
        yield lambda work: list(threads.map(member, range(SIZE), [work] * SIZE))
    assert [path.name for path in tmp_path.rglob("*")] == ["shm"], "a file was left behind"


def values(seed, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def test_uneven_and_empty_packets_arrive_over_many_rounds(together):
    sizes = [[5, 0, 30_001], [0, 0, 0], [2048, 7, 1]]  # [sender][receiver]

    def packet(turn, sender, receiver):
        return values(turn * 9 + sender * 3 + receiver, sizes[sender][receiver], torch.bfloat16)

    def work(link):
        sends = (torch.cat([packet(turn, link.rank, peer) for peer in range(SIZE)]) for turn in range(4))
        return [link.all_to_all(send, sizes[link.rank], [row[link.rank] for row in sizes]) for send in sends]

    for rank, turns in enumerate(together(work)):
        for turn, received in enumerate(turns):
            assert received.equal(torch.cat([packet(turn, peer, rank) for peer in range(SIZE)]))


@pytest.mark.parametrize("count", [2, 10_007])
def test_a_sum_has_the_same_bits_everywhere(together, count):
    sums = together(lambda link: link.all_reduce(values(link.rank, count)))
    torch.testing.assert_close(sums[0], sum(values(rank, count) for rank in range(SIZE)))
    assert sums[0].equal(sums[1]) and sums[0].equal(sums[2])


def test_a_chunk_is_passed_to_the_next_member(together):
    counts = [9001, 3, 4096]
    received = together(lambda link: link.ring_send_recv(values(link.rank, counts[link.rank]), counts[link.rank - 1])())
    assert all(received[rank].equal(values((rank - 1) % SIZE, counts[rank - 1])) for rank in range(SIZE))


def test_a_stranger_with_another_key_takes_nobodys_place(tmp_path):
    def join(rank, key):
        return shm_barrier.ShmBarrier(rank, 2, f"h3-pool-test-{tmp_path.name}-{os.getpid()}", key, 8, tmp_path, 30)

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(lambda: join(0, b"right").any(True))
        with pytest.raises(ConnectionError):
            join(1, b"wrong").any(False)
        assert join(1, b"right").any(False) and first.result()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd")
def test_without_dev_shm_two_processes_share_memory_that_is_on_no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(shm_barrier, "SHARED_MEMORY", tmp_path / "absent")
    script = """if True:
        import pathlib, sys
        from h3_core.parallel.comm.shm_barrier import ShmBarrier
        barrier = ShmBarrier(1, 2, "outboxes", b"key", 5, pathlib.Path(sys.argv[1]), 60)
        barrier.memory[:5] = b"hello"
        barrier.any(False)
    """
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT):
        barrier = shm_barrier.ShmBarrier(0, 2, "outboxes", b"key", 5, tmp_path, 60)
        barrier.any(False)
    mapped = [region.path for region in psutil.Process().memory_maps()]
    assert barrier.memory[:5] == b"hello" and not list(tmp_path.iterdir())
    assert any("memfd:h3-pool-exchange" in path for path in mapped)
    assert not any(str(tmp_path) in path for path in mapped)


@pytest.mark.skipif(sys.platform == "win32", reason="its shared memory is in no folder")
def test_no_room_anywhere_for_shared_memory_is_named(monkeypatch, tmp_path):
    def full(path, length):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shm_barrier, "_create_file", full)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with pytest.raises(H3Error, match=r"no room for 64 MiB of shared memory.*No space left.*TMPDIR"):
        shm_barrier.ShmBarrier(0, 2, "outboxes", b"key", 2**26, tmp_path, 5)
