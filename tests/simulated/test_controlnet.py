"""Version 2 of the int8 ControlNet beside the default transformer, at true size on two simulated cards."""

from types import SimpleNamespace

import pytest
import torch

from h3_core.geometry import resolve_shape
from h3_core.inputs.control import EncodedControl
from h3_core.runtime.memory import GIB
from support import controlnets, holes
from support.simulated_gpu import Machine, jobs, races

MACHINE = Machine("RTX 5060 Ti", cards=2, windows=True)
CONTROL_BLOCKS = 10
BUDGET = 5  # GiB, which is too little for all of the ControlNet


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    tensors = controlnets.true_size(CONTROL_BLOCKS, int8=True)
    file = holes.write_hollow(tmp_path_factory.mktemp("model_patches") / "union.safetensors", tensors)
    control = EncodedControl(file, torch.zeros(1, 49, *resolve_shape(**jobs.CLIP).latent_size))
    with jobs.rig(MACHINE, attention="fast", memory=BUDGET) as rig:
        record = rig.step(controls=[control], loras=[rig.turbo_lora])
        report = rig.h3.pool.activity.last_run
        return SimpleNamespace(record=record, whole=rig.simulation.whole(), report=report)


def test_its_blocks_take_the_int8_and_sparse_kernels_too(step):
    blocks = jobs.BLOCKS + CONTROL_BLOCKS
    assert not step.record.fallbacks
    assert step.record.int8_operations() == pytest.approx(2 * jobs.TOKENS * jobs.BLOCK_WEIGHTS * blocks, rel=0.001)
    assert set(step.record.backends("attention")) == {"kitchen sol"}


def test_it_stays_within_the_memory(step):
    assert step.whole.shortages == 0 and step.report["restarts"] == 0
    assert step.whole.peak_bytes < BUDGET * GIB
    assert all(jobs.BLOCKS < streamed < jobs.BLOCKS + CONTROL_BLOCKS for streamed in step.report["streamed_blocks"])


def test_its_offloaded_blocks_do_not_race_with_the_transformers(step):
    assert races(step.record, MACHINE) == []
