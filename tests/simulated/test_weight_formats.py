"""Each newer format at true width on two simulated cards, with the oldest and the newest comfy-kitchen."""

import contextlib
from collections import Counter

import pytest

from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.pool.pool import Pool
from support import holes, oldest_kitchen, runs
from support.simulated_gpu import Machine, jobs, races, simulate

MACHINE = Machine("RTX 5060 Ti", cards=2, windows=True)
CLIP = {"width": 448, "height": 256, "frames": 22}
TOKENS = 7 * 14 * 8 + 2 * 37 + jobs.PROMPT_TOKENS
# Under Ulysses the QKV projection gets its input already rounded, and so takes the plain int8 matmul.
GROUPED = {"w4a8_codebook_gemm_chunked", "cutlass_int8_dequant"}
INT4 = {"int4_weight_int8_act_gemm_dequant_chunked"}
NEWEST = {
    "w6a8_int8": GROUPED,
    "asym_w4a8_int8": GROUPED,
    "convrot_w4a4": INT4,
    "mxfp8": {"_scaled_mm"},
    "Q4_K": {"mm"},
}
OLDEST = {"w6a8_int8": {"cutlass_int8_dequant"}, "convrot_w4a4": INT4, "mxfp8": {"_scaled_mm"}}


@pytest.mark.parametrize(("kitchen", "kernels_by_format"), [("newest", NEWEST), ("oldest", OLDEST)])
def test_a_block_is_multiplied_by_its_formats_kernel(tmp_path, kitchen, kernels_by_format):
    """The formats take turns on one pair of workers, which are slow to start."""
    models = jobs.write_models(tmp_path)
    folder = oldest_kitchen() if kitchen == "oldest" else None
    with simulate(MACHINE, folder) as simulation, contextlib.closing(Pool(MACHINE.devices.split(","))) as pool:
        for format_name, kernels in kernels_by_format.items():
            path = holes.write_transformer(models, format_name, blocks=1)
            h3 = runs.on(pool, open_checkpoint(models, {Part.DIT: path}), dtype="auto", ulysses=2)
            record = jobs.Rig(models, h3, simulation).step(**CLIP)
            operations = matmul_operations(record, bits=16 if format_name == "Q4_K" else 8)
            assert operations.keys() == kernels, format_name
            assert operations.total() >= 2 * TOKENS * jobs.BLOCK_WEIGHTS, format_name
            assert not record.fallbacks and races(record, MACHINE) == [], format_name
            assert record.bytes("download") < 2**25, format_name  # latents and Ulysses' exchange, but no weights


def test_a_whole_transformer_with_a_lora_streams_within_the_budget(tmp_path):
    """These two are the largest, and GGUF is unpacked beside its packed weights."""
    models, budget = jobs.write_models(tmp_path), 12 * 2**30
    with simulate(MACHINE) as simulation, contextlib.closing(Pool([MACHINE.devices.split(",")[0]])) as pool:
        for format_name in ("mxfp8", "Q8_0"):
            checkpoint = open_checkpoint(models, {Part.DIT: holes.write_transformer(models, format_name)})
            rig = jobs.Rig(models, runs.on(pool, checkpoint, "fast", "auto", budget), simulation)
            peak = rig.step(loras=[rig.turbo_lora]).on_card(0).peak_bytes
            assert 0.75 * budget < peak <= budget and pool.restarts == 0, format_name


def matmul_operations(record, bits):
    operations = Counter()
    for work in record.work:
        if work.kind == "matmul" and work.bits == bits:
            operations[work.name] += work.operations
    return operations
