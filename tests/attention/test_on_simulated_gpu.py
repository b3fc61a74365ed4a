"""Which kernels the workers reach on a simulated card, with comfy-kitchen's own checks of every call.

The demo model has heads of the true size and only three blocks, so these runs are quick.
"""

from contextlib import contextmanager

import pytest
import torch

from h3_core import SparseConfig
from h3_core.checkpoint import demo
from h3_core.engine import session
from h3_core.errors import UnavailableError
from h3_core.geometry import ClipShape
from h3_core.model.conditioning import Conditioning
from h3_core.pool.pool import Pool
from support import oldest_kitchen, runs
from support.simulated_gpu import Machine, simulate

SHAPE = ClipShape(864, 480, 124)
BLOCKS = demo.DIT.blocks


@contextmanager
def workers_on(machine, checkpoint, kitchen=None):
    """Gives a function that samples two steps, and returns the report and each step's record."""
    with simulate(machine, kitchen) as simulation, Pool(machine.devices) as pool:

        def sample(attention, **params):
            h3 = runs.on(pool, checkpoint, attention, "bfloat16")
            records = []
            _, report = h3.sample(
                Conditioning(torch.zeros(70, checkpoint.dit.text_dim), torch.ones(70, dtype=torch.long)),
                SHAPE,
                runs.settled(h3, steps=2, **params),
                on_step=lambda step: records.append(simulation.latest()),
            )
            assert not any(record.fallbacks for record in records)
            return report, records

        yield sample


@pytest.fixture(scope="module")
def windows(demo_checkpoint):
    with workers_on(Machine("RTX 4090", windows=True), demo_checkpoint) as sample:
        yield sample


def test_an_exact_run_on_windows_uses_only_cudnn_and_suggests_fast_once(windows, caplog):
    session._suggest_fast_attention.cache_clear()
    windows("auto")
    report, (first, second) = windows("auto")
    assert report["attention"] == "PyTorch cuDNN" and second.backends("attention") == {"cudnn": BLOCKS}
    assert first.backends("attention") == {"cudnn": BLOCKS + 1}  # the text refiner calls torch's public function
    assert caplog.text.count("choose attention=fast") == 1


@pytest.mark.parametrize(
    ("attention", "sparse", "label", "first_kernel", "second_step"),
    [
        ("int8", None, "comfy-kitchen int8", "kitchen int8", {"kitchen int8": BLOCKS}),
        ("fast", None, "Sol (comfy-kitchen int8) and comfy-kitchen int8", "kitchen int8", {"kitchen sol": BLOCKS}),
        (
            "auto",
            SparseConfig("sla", dense_blocks=[0]),
            "SLA (comfy-kitchen int8) and PyTorch cuDNN",
            "cudnn",
            {"cudnn": 1, "kitchen sol": BLOCKS - 1},
        ),
        (
            "int8",
            SparseConfig("vsa"),
            "VSA (comfy-kitchen int8) and comfy-kitchen int8",
            "kitchen int8",
            {"kitchen sol": BLOCKS},
        ),
        (
            "vsa",
            None,
            "VSA (comfy-kitchen int8, with neighbouring tiles) and PyTorch cuDNN",
            "kitchen sol",
            {"kitchen sol": BLOCKS},
        ),
    ],
    ids=["int8", "fast", "sla", "vsa", "FastH3's rule"],
)
def test_windows_reaches_comfy_kitchens_kernels(windows, attention, sparse, label, first_kernel, second_step):
    report, (first, second) = windows(attention, sparse=sparse)
    assert report["attention"] == label
    assert first.backends("attention")[first_kernel] >= BLOCKS and second.backends("attention") == second_step


def test_linux_with_the_oldest_comfy_kitchen_takes_triton_and_never_waits_for_the_card(demo_checkpoint):
    with workers_on(Machine("RTX 4090"), demo_checkpoint, oldest_kitchen()) as sample:
        with pytest.raises(UnavailableError, match=r"came with 0\.2\.30\. Update ComfyUI"):
            sample("int8")
        _, (_, dense) = sample("auto")
        for attention, name in (("fast", "Sol (Triton, without extra tokens)"), ("vsa", "VSA (Triton)")):
            report, (_, sparse) = sample(attention)
            assert report["attention"].startswith(f"{name} and PyTorch")
            assert sum(work.name == "tile_kernel" for work in sparse.work) == BLOCKS
            assert sparse.synchronisations == dense.synchronisations
