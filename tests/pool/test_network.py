"""Where a pool listens, whom it lets in, and a worker that joins from "another machine" over loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file

from h3_core import H3, H3Error, Latents, Lora
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.geometry import ClipShape
from h3_core.pool.pool import Pool
from h3_core.rpc import shm_buffer
from h3_core.rpc.auth import GREETING, RefusedError, Rendezvous, admit, connect
from support import ROOT, difference, layouts, runs
from support.workers import alive, eventually, free_port, mapped, pids

SECRET = "a secret of some length"


def addresses(pid):
    return {
        (found.laddr.ip.removeprefix("::ffff:"), found.status) for found in psutil.Process(pid).net_connections("inet")
    }


@contextmanager
def guest(address, *flags, secret=SECRET):
    command = [sys.executable, "-m", "h3_core", "worker", "--join", address, *map(str, flags)]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | {"H3_POOL_SECRET": secret}, stderr=-1, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("transport", ["gloo", "host"])
def test_a_local_pool_uses_loopback_only_and_closes_its_door(pools, checkpoint, transport):
    workers = runs.sample(runs.on(pools(4, transport), checkpoint, ulysses=2, ring=2))[1]["worker_pids"]
    assert {ip for pid in workers for ip, _ in addresses(pid)} == {"127.0.0.1"}
    assert psutil.CONN_LISTEN not in {status for _, status in addresses(os.getpid())}


@pytest.mark.parametrize("transport", ["gloo", "host"])
def test_a_joined_machine_adds_its_devices(checkpoint, diffusers_folder, demo_checkpoint, one_rank, pools, transport):
    address = f"127.0.0.1:{free_port()}"
    latents = Latents(torch.randn(1, 24, 7, 2, 44), torch.randn(1, 32, 2, 37))
    with (
        guest(address, "--devices", "cpu,cpu") as other,
        Pool("cpu,cpu,remote,remote", transport, address, SECRET) as pool,
    ):
        for layout in ({"ulysses": 4}, {"ulysses": 2, "ring": 2}, {"tensor": 2, "ulysses": 2}):
            ours, report = runs.sample(runs.on(pool, checkpoint, **layout))
            assert difference(ours, one_rank()) < 1e-4
        assert difference(*(runs.on(own, checkpoint).decode(latents) for own in (pool, pools(1)))) < 1e-5
        workers = report["worker_pids"]
        assert [psutil.Process(pid).ppid() for pid in workers] == [os.getpid()] * 2 + [other.pid] * 2
        assert {ip for pid in workers for ip, _ in addresses(pid)} == {"127.0.0.1"}
        pool.close()
        assert eventually(lambda: not any(map(alive, workers))) and other.poll() is None


def test_a_guest_finds_its_own_copy_and_outlasts_a_failure(single_files, pools, one_rank, lora, tmp_path, caplog):
    address, callers = f"127.0.0.1:{free_port()}", tmp_path / "callers" / "model.safetensors"
    callers.parent.mkdir()
    shutil.copy(single_files["model"], callers)
    callers_lora = Lora(shutil.copy(lora.path, callers.parent))
    with (
        guest(address, "--devices", "cpu", "--model", single_files["model"], "--loras", lora.path.parent),
        Pool("cpu,remote", "auto", address, SECRET) as pool,
    ):
        h3 = runs.on(pool, open_checkpoint(callers, {}), ulysses=2)
        latents, report = runs.sample(h3, loras=[callers_lora])
        workers = report["worker_pids"]
        assert difference(latents, runs.sample(runs.on(pools(1), h3.checkpoint), loras=[lora])[0]) < 1e-4
        opened = [mapped(pid) for pid in workers]
        assert str(callers) in opened[0] - opened[1] and {str(single_files["model"]), str(lora.path)} <= opened[1]
        latents, report = runs.sample(h3, on_step=lambda step: step.index or psutil.Process(workers[1]).kill())
        assert difference(latents, one_rank()) < 1e-4 and report["restarts"] == 1
        assert re.search(r"Rank 1 \(cpu on .*\) is gone", caplog.text)


def test_strangers_neither_get_in_nor_keep_a_worker_out():
    port = free_port()
    address = f"127.0.0.1:{port}"
    with H3.load("demo", devices="cpu,remote", listen=address, secret=SECRET) as h3, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(runs.sample, h3)
        with guest(address, "--devices", "cpu", secret="another secret entirely") as wrong:
            assert wrong.wait(120) == 1 and "did not accept this machine" in wrong.stderr.read()
        with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as noisy:
            noisy.sendall(b"GET / HTTP/1.1\r\n" * 20)  # and the other says nothing
            with guest(address, "--devices", "cpu"):
                assert len(waiting.result()[1]["worker_pids"]) == 2


def test_a_guest_that_left_before_the_pool_was_full_gives_up_its_place():
    rendezvous = Rendezvous("127.0.0.1", free_port(), SECRET)
    with Pool("cpu,remote,remote", "auto", str(rendezvous), SECRET) as pool, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pids, pool)
        assert eventually(lambda: psutil.CONN_LISTEN in {status for _, status in addresses(os.getpid())})
        fickle = connect(rendezvous)
        fickle.send(("gone", 0, 0))
        fickle.close()
        with guest(str(rendezvous), "--devices", "cpu,cpu"):
            assert all(map(alive, waiting.result()))


def test_a_file_that_changed_since_loading_is_an_error(pools, single_files, tmp_path):
    tensors = load_file(single_files["model"])
    h3 = runs.on(pools(2), open_checkpoint(layouts.save(tmp_path / "model.safetensors", tensors), {}))
    workers = runs.sample(h3)[1]["worker_pids"]
    layouts.save(tmp_path / "new", {name: x + 1 for name, x in tensors.items()}).replace(tmp_path / "model.safetensors")
    with pytest.raises(H3Error, match="If the file changed, load the model again"):
        runs.sample(h3)
    assert pids(pools(2)) == workers


@contextmanager
def listening(serve):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        yield (
            Rendezvous("127.0.0.1", listener.getsockname()[1], SECRET),
            thread.submit(lambda: serve(listener.accept()[0])),
        )


def test_a_worker_refuses_a_pool_that_lacks_the_secret():
    def pretend(connection):
        with connection:
            connection.sendall(GREETING + bytes(32))
            connection.sendall(connection.recv(64, socket.MSG_WAITALL)[32:])  # the worker's own proof, reflected

    with listening(pretend) as (rendezvous, _), pytest.raises(RefusedError):
        connect(rendezvous)


@pytest.fixture
def channels():
    with listening(lambda connection: admit(connection, SECRET)) as (rendezvous, admitted):
        pair = connect(rendezvous), admitted.result()
    yield pair
    for channel in pair:
        channel.close()


def test_large_tensors_go_through_the_mailbox_while_it_is_free_and_otherwise_through_the_socket(channels):
    if (handle := shm_buffer.create()) is None:
        pytest.skip("this system has no nameless shared memory")
    channels[0].outbox, channels[1].inbox = (shm_buffer.open_pair(handle)[0] for _ in range(2))
    messages = [(torch.randn(20_000 + index), torch.zeros(0), torch.arange(3).byte()) for index in range(3)]

    def waiting():
        return len(channels[1].connection.recv(2**20, socket.MSG_PEEK))

    def arrives(message):
        received = channels[1].receive()
        assert all(map(torch.equal, received, message))
        return received[0][5:]

    channels[0].send(messages[0], zero_copy=True)
    assert waiting() < 200
    kept = arrives(messages[0])  # a view of it keeps the mailbox full
    threading.Thread(target=channels[0].send, args=(messages[1], True)).start()
    assert eventually(lambda: waiting() > 20_000) and len(arrives(messages[1])) and kept.equal(messages[0][0][5:])
    del kept
    channels[0].send(messages[2], zero_copy=True)
    assert waiting() < 200 and len(arrives(messages[2]))


def test_a_message_arrives_as_it_left(channels):
    tensors = (
        torch.randn(900, 700).bfloat16().T,
        torch.zeros(0, 3),
        torch.tensor(5),
        torch.arange(9)[::2],
        torch.arange(6)[::6],
    )
    plain = {
        "tensor": "只是 text",
        "shape": ClipShape(32, 64, 5),
        "dtype": torch.float16,
        "time": 1 / 3,
        "none": (None,),
    }
    threading.Thread(target=channels[0].send, args=([plain, tensors],)).start()
    received = channels[1].receive()
    assert received[0] == plain
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(received[1], tensors, strict=True))


@pytest.mark.parametrize(
    "tree", [b"\x80\x04K\x01.", b'{"record": ["Popen", {"dict": {}}]}', b'{"tensor": ["F32", [-1]]}', b'{"dict": 1}']
)
def test_a_malformed_message_is_a_broken_connection(channels, tree):
    channels[0].connection.sendall(len(tree).to_bytes(4, "big") + tree)
    with pytest.raises(ConnectionError):
        channels[1].receive()
