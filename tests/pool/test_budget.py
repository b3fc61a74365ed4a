"""Real workers under a memory budget: streaming, taking turns, unloading, and running out."""

import psutil
import pytest
import torch
from safetensors.torch import load_file

from h3_core import Keyframe
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from support import difference, layouts, quantise, runs
from support.workers import mapped, pids

BLOCK, DECODER = 4 * (64 * (4 * 256 + 3 * 192) + 192), 4 * 2 * (128 * (4 * 128 + 3 * 512) + 2176)  # bytes
DEPTH = 24


@pytest.fixture(scope="module")
def deep(single_files):
    """The small transformer's blocks, repeated at other strengths."""
    tensors = load_file(single_files["model"])
    for index in range(3, DEPTH):
        prefix = f"blocks.{index % 3}."
        own = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
        tensors |= {f"blocks.{index}.{name}": x * (1 - index / 50) for name, x in own.items()}
    return tensors


@pytest.mark.parametrize("layout", [{"ulysses": 1}, {"ulysses": 2}, {"ring": 2}, {"tensor": 2}], ids=str)
@pytest.mark.parametrize("kind", ["plain", "int8"])
def test_a_budget_of_a_quarter_of_the_model_changes_no_bit(pools, deep, lora, tmp_path, kind, layout):
    tensors = deep if kind == "plain" else quantise.file(deep, {quantise.MAIN_LINEARS: kind})[0]
    path, pool = layouts.save(tmp_path / "dit.safetensors", tensors), pools(*layout.values())
    checkpoint, quarter = open_checkpoint(path, {}), path.stat().st_size // 4
    pool.unload()
    free, report = runs.sample(runs.on(pool, checkpoint, **layout), loras=[lora])
    assert not any(report["streamed_blocks"]) and min(pool.held) > quarter
    streamed = []
    for budget in (quarter, pool.held[0] + 2**20):  # the second leaves too little for the activations
        bound, report = runs.sample(runs.on(pool, checkpoint, memory=budget, **layout), loras=[lora])
        assert difference(bound, free) == 0 and max(pool.held) < budget
        streamed.append(report["streamed_blocks"][0])
    assert DEPTH >= streamed[0] > streamed[1] > 0


def test_a_whole_clip_is_the_same_under_a_budget_that_nothing_fits(pools, checkpoint, caplog):
    options = {"width": 64, "height": 64, "frames": 22, "steps": 2, "conditions": [Keyframe(torch.ones(8, 8))]}
    free, bound = (
        runs.on(pools(2), checkpoint, memory=memory, ulysses=2).generate("Cats", **options)
        for memory in (None, "64KiB")
    )
    assert difference((bound.video, bound.audio), (free.video, free.audio)) == 0
    assert bound.report["streamed_blocks"] == [3, 3] and "memory is set to 64.0 KiB" in caplog.text


def test_the_networks_stay_together_if_they_fit_and_otherwise_take_turns(pools, single_files, deep, tmp_path):
    pool, parts = pools(1), {part: single_files[part.value] for part in (Part.VIDEO_VAE, Part.AUDIO_VAE)}
    checkpoint = open_checkpoint(layouts.save(tmp_path / "dit.safetensors", deep), parts)

    def held(memory):
        h3 = runs.on(pool, checkpoint, memory=memory)
        latents, after_sampling = runs.sample(h3)[0], pool.held[0]
        h3.decode(latents)
        return after_sampling, pool.held[0]

    pool.unload()
    assert held(None) == (DEPTH * BLOCK, DEPTH * BLOCK + DECODER) and held("1GiB") == (DEPTH * BLOCK + DECODER,) * 2
    sampling, decoding = held("13MiB")
    assert sampling == DEPTH * BLOCK and decoding < DEPTH * BLOCK // 2


def test_the_transformer_gives_way_to_the_text_encoder(pools, checkpoint):
    for memory, stays in ((None, True), ("2MiB", False)):
        runs.sample(runs.on(pools(1), checkpoint))
        runs.on(pools(1), checkpoint, memory=memory).encode("Cats " * 200, {})
        assert (pools(1).held[0] >= 3 * BLOCK) == stays


def test_unloading_frees_the_weights_and_the_next_run_loads_them_again(pools, single_files, lora):
    pool, files = pools(2), {str(single_files["model"]), str(lora.path)}
    h3, workers = runs.on(pool, open_checkpoint(single_files["model"], {})), pids(pool)
    before = runs.sample(h3, loras=[lora])[0]
    assert all(files <= mapped(pid) for pid in workers) and all(pool.held)
    h3.unload()
    assert not any(files & mapped(pid) for pid in workers) and not any(pool.held)
    assert difference(runs.sample(h3, loras=[lora])[0], before) == 0 and pids(pool) == workers


def test_one_model_displaces_another(pools, single_files, demo_checkpoint):
    [worker], path = pids(pools(1)), str(single_files["model"])
    runs.sample(runs.on(pools(1), open_checkpoint(path, {})))
    assert path in mapped(worker)
    runs.sample(runs.on(pools(1), demo_checkpoint))
    assert path not in mapped(worker)


def test_running_out_in_decode_evicts_the_transformer_and_samples_nothing_again(pools, checkpoint, spy):
    pool, options, steps = pools(2), {"width": 288, "height": 32, "frames": 39, "steps": 2}, []
    h3, workers = runs.on(pool, checkpoint, exchange="qkv"), pids(pool)
    clean = h3.generate("Cats", **options)
    for times, left in ((1, DECODER), (2, 0)):  # the second shortage also makes the decoder stream
        steps.clear()
        with spy.fault("layer_norm", 1, "run out", times):
            clip = h3.generate("Cats", **options, on_step=lambda index, latents: steps.append(index))
        assert steps == [0, 1] and difference(clip.video, clean.video) == 0
        assert pool.held == [3 * BLOCK + DECODER, left] and pids(pool) == workers


def test_twenty_runs_and_unloads_leave_a_workers_memory_flat(pools, checkpoint, lora):
    h3, sizes = runs.on(pools(1), checkpoint), []
    for _ in range(25):
        worker = psutil.Process(runs.sample(h3, steps=1, loras=[lora])[1]["worker_pids"][0])
        h3.unload()
        sizes.append((worker.memory_info().rss, worker.num_fds(), len(worker.memory_maps())))
    (memory, *handles), (memory_after, *handles_after) = sizes[4], sizes[-1]
    assert memory_after - memory < 4 * 3 * BLOCK and handles_after == handles  # a leak would be twenty copies
