"""All six networks at true width on two simulated cards, with the oldest and the newest comfy-kitchen."""

import re
from types import SimpleNamespace

import pytest
import torch

from h3_core import H3, Reference
from support import oldest_kitchen
from support.holes import published, write_hollow
from support.simulated_gpu import Machine, jobs, races, simulate
from support.simulated_gpu.record import Record

MACHINE = Machine("RTX 3090", cards=2, windows=True)
BLOCKS = 2


def write_short_transformer_with_one_scale_a_layer(path):
    header = published(path.stem)
    tensors = {}
    for name, (dtype, shape) in header["tensors"].items():
        block = re.match(r"blocks\.(\d+)\.", name)
        if not block or int(block[1]) < BLOCKS:
            tensors[name] = dtype, [] if name.endswith(".weight_scale") else shape
    write_hollow(path, tensors, header["metadata"])


@pytest.fixture(scope="module", params=["oldest", "newest"])
def run(request, tmp_path_factory):
    models = jobs.write_models(tmp_path_factory.mktemp("models"))
    write_short_transformer_with_one_scale_a_layer(models / jobs.TRANSFORMER)
    conditions = [Reference.image(torch.zeros(256, 448, 3)), Reference.audio(torch.zeros(2, 64_000))]
    with (
        simulate(MACHINE, oldest_kitchen() if request.param == "oldest" else None) as simulation,
        H3.load(models, devices=MACHINE.devices, progress=False) as h3,
    ):
        run = SimpleNamespace()

        def on_step(index, latents):
            run.before_decoding = simulation.latest()

        size = {"width": 448, "height": 256, "frames": 22}
        run.report = h3.generate("A cat", **size, steps=1, conditions=conditions, on_step=on_step).report
        run.record = simulation.whole()
        return run


def test_no_network_reaches_a_fallback_or_races(run):
    assert not run.record.fallbacks
    assert races(run.record, MACHINE) == []
    assert run.report["restarts"] == 0


def test_without_its_barrier_the_host_transport_would_race(run):
    """This shows that the check sees into memory that two processes share."""
    steps_of_card = [{step.name for step in run.record.on_card(index).steps} for index in range(2)]
    deaf = [
        step._replace(after=tuple(name for name in step.after if name in steps_of_card[step.actor[0]]))
        for step in run.record.steps
    ]
    assert races(Record(deaf), MACHINE)


def test_layers_with_one_scale_are_multiplied_in_int8(run):
    transformer = 2 * run.report["tokens"] * jobs.BLOCK_WEIGHTS * BLOCKS
    assert run.before_decoding.int8_operations() >= transformer
