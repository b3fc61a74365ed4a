"""LoKr, LoHa and DoRA beside int8 layers of true width, on a simulated card."""

import re

import pytest

from h3_core import H3, Lora
from support.holes import published, write_hollow
from support.simulated_gpu import Machine, jobs, races, simulate

MACHINE = Machine("RTX 4090", cards=1)
LAYERS = {
    "attn.qkv_proj": (21504, 5376),
    "attn.out_proj": (5376, 7168),
    "mlp.fc1": (28672, 5376),
    "mlp.fc2": (5376, 14336),
}


def low_rank(outputs, inputs):
    return {"lora_up.weight": (outputs, 32), "lora_down.weight": (32, inputs)}


KINDS = [  # one for each block
    lambda outputs, inputs: {"lokr_w1": (8, 8), "lokr_w2": (outputs // 8, inputs // 8)},
    lambda outputs, inputs: {
        f"hada_w{pair}_{half}": shape for pair in "12" for half, shape in (("a", (outputs, 32)), ("b", (32, inputs)))
    },
    lambda outputs, inputs: low_rank(outputs, inputs) | {"dora_scale": (outputs, 1)},
    lambda outputs, inputs: low_rank(outputs, inputs) | {"dora_scale": (1, inputs)},
]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """A step of the main clip without the adapter, and one with it."""
    models = jobs.write_models(tmp_path_factory.mktemp("models"))
    header = published((models / jobs.TRANSFORMER).stem)
    first_blocks = {name: x for name, x in header["tensors"].items() if not re.match(r"blocks\.(\d\d|[4-9])\.", name)}
    write_hollow(models / jobs.TRANSFORMER, first_blocks, header["metadata"])
    tensors = {
        f"diffusion_model.blocks.{index}.{layer}.{role}": ("BF16", shape)
        for index, kind in enumerate(KINDS)
        for layer, size in LAYERS.items()
        for role, shape in kind(*size).items()
    }
    adapter = Lora(write_hollow(models / "loras" / "mixed.safetensors", tensors))
    with simulate(MACHINE) as simulation, H3.load(models, devices=MACHINE.devices, progress=False) as h3:
        rig = jobs.Rig(models, h3, simulation)
        return rig.step(), rig.step(loras=[adapter]), simulation.whole()


def test_the_layers_stay_in_int8_and_no_step_waits_for_a_norm(steps):
    plain, adapted, whole = steps
    assert adapted.int8_operations() == plain.int8_operations() > 0
    assert adapted.synchronisations == plain.synchronisations
    assert not whole.fallbacks and races(whole, MACHINE) == []


def test_their_temporaries_are_small_beside_the_activations(steps):
    plain, adapted, _ = steps
    assert adapted.peak_bytes - plain.peak_bytes < 2**28
