"""Host memory, measured from outside, with a checkpoint of more than 2 GB. Run with -s to see the figures."""

import math
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from h3_core import Lora
from h3_core.architecture import PUBLISHED_DIT
from h3_core.checkpoint.audit import needed_tensors
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.engine.workload import ModelSummary, RunSummary
from h3_core.pool.pool import Pool
from h3_core.runtime.memory import GIB
from h3_core.weights.key_maps import FusedOrder
from support import runs
from support.holes import write_hollow
from support.workers import pids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# H3's proportions at a quarter of its width, pruned. float32, because bfloat16 products are slow on many CPUs.
WIDE = replace(PUBLISHED_DIT, hidden=1344, heads=14, ffn=3584, blocks=22, refiner_blocks=1, text_dim=64, time_dim=8)
WIDE = replace(WIDE, time_table=1025)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Holes take as much memory as values do. The LoRA is 9% of the model, like Turbo beside the default file.

    Both lie in memory. The kernel may take back the pages of a file on disk at any time, even with RAM to spare.
    """
    folder, shapes = tmp_path_factory.mktemp("large"), needed_tensors(WIDE, FusedOrder.STACKED, FusedOrder.STACKED, {})
    halves = {}
    for name, shape in shapes.items():
        if name.startswith("blocks") and len(shape) == 2 and "adaln" not in name:
            halves |= {name.replace("weight", "lora_A.weight"): (96, shape[1])}
            halves |= {name.replace("weight", "lora_B.weight"): (shape[0], 96)}
    model, lora = folder / "model.safetensors", folder / "lora.safetensors"
    with ExitStack() as stack:
        for path, own in ((model, shapes), (lora, halves)):
            stack.callback(os.close, descriptor := os.memfd_create(path.name))
            path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
            stack.callback(path.unlink)
            write_hollow(path, {name: ("F32", shape) for name, shape in own.items()})
        assert model.stat().st_size > 2e9
        yield open_checkpoint(model, {}), Lora(lora), model.stat().st_size


def memory(pid):
    """Its share of the weights and all that it allocated. The libraries' pages come and go, so they are left out."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))


@contextmanager
def peak_growth(processes):
    def total():
        return sum(map(memory, processes))

    def watch():
        while not done.wait(0.05):
            growth[0] = max(growth[0], total() - idle)

    idle, growth, done = total(), [0], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()
        growth[0] = max(growth[0], total() - idle)


def idle(pool, checkpoint, **layout):
    """Workers that have run once, so that their libraries are in, and hold no weights."""
    runs.sample(runs.on(pool, checkpoint, **layout), steps=1)
    pool.unload()
    return pids(pool)


@pytest.mark.parametrize("layout", [{"ulysses": 1}, {"ulysses": 2}, {"ulysses": 4}, {"tensor": 4}], ids=str)
def test_all_ranks_together_hold_one_copy(pools, checkpoint, large, layout):
    (model, lora, size), pool = large, pools(*layout.values())
    with peak_growth([os.getpid(), *idle(pool, checkpoint, **layout)]) as growth:
        runs.sample(runs.on(pool, model, dtype="auto", **layout), steps=1, loras=[lora])
    pool.unload()
    print(f"{layout}: {growth[0] / size:.3f} of the checkpoint's {size / 1e9:.2f} GB")
    assert 0.9 < growth[0] / size < 1.2


@pytest.fixture(scope="module")
def tidy_pool():
    """Its heap keeps nothing that is freed. By default up to 65 MB stay, and would count as idle size."""
    with pytest.MonkeyPatch.context() as patch, Pool("cpu") as pool:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
        pids(pool)
        patch.undo()
        yield pool


@pytest.mark.parametrize("share", [math.inf, 0.25])
def test_a_worker_takes_what_the_plan_says_and_keeps_to_its_budget(tidy_pool, checkpoint, large, share):
    (model, lora, size), pool, tokens = large, tidy_pool, 500
    h3 = runs.on(pool, model, memory=min(size * share, 64 * GIB))
    with pool.use() as workers:
        [planned] = h3.execution.plan(
            workers, ModelSummary.of(model), RunSummary([tokens], loras=runs.settled(h3, loras=[lora]).loras)
        )[1].ranks
    with peak_growth(idle(pool, checkpoint)) as growth:
        report = runs.sample(h3, tokens, steps=1, loras=[lora])[1]
    pool.unload()
    print(f"budget {share}: planned {planned.memory / 1e6:.0f} MB, measured {growth[0] / 1e6:.0f} MB")
    assert report["streamed_blocks"] == [planned.streamed_blocks] and growth[0] < size * share
    # A CPU computes on the file, so the block that is arriving takes no memory yet.
    arriving = planned.streamed // max(1, planned.streamed_blocks)
    assert growth[0] == pytest.approx(planned.memory - arriving, rel=0.1)
