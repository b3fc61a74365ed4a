"""A session with many sequences, odd shapes, its warnings, and files that change under it."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save

from h3_core import CacheConfig, H3Error, Lora, SparseConfig
from h3_core.engine.dit_run import DiTRun
from h3_core.engine.sequences import SLOTS
from h3_core.geometry import ClipShape
from h3_core.model.conditioning import Conditioning
from h3_core.sampling.noise import initial_noise
from support import difference, layouts, runs

PROMPTS = range(131, 131 + SLOTS + 3)  # their lengths


def through_every_step(h3, calls, **settings):
    """The velocities of the last step, and the report. A call is a conditioning, latents and a batch item."""
    sampling = runs.settled(h3, steps=3, **settings)
    with h3.session(sampling) as session:
        for sigma in sampling.schedule.sigmas[:-1]:
            velocities = tuple(session.predict(prompt, x, sigma, item) for prompt, x, item in calls)
        return velocities, session.report()


@pytest.fixture
def begun(monkeypatch):
    """The slot of each sequence that is set up on the workers."""
    slots, begin = [], DiTRun.begin
    monkeypatch.setattr(DiTRun, "begin", lambda run, slot, *rest: (slots.append(slot), begin(run, slot, *rest)))
    return slots


def test_windows_with_one_prompt_share_a_sequence(pools, checkpoint, begun):
    prompt = runs.conditioning(checkpoint, 131)
    windows = [(prompt, initial_noise(checkpoint.dit, runs.SHAPE, seed), ("window", seed)) for seed in range(SLOTS + 2)]
    h3 = runs.on(pools(1), checkpoint)
    velocities, report = through_every_step(h3, windows)
    assert begun == [0] and report["computed_steps"] == [0, 1, 2]
    assert difference(velocities[-1:], through_every_step(h3, windows[-1:])[0]) == 0


def test_more_prompts_than_slots_take_turns_in_one_and_the_rest_keep_their_caches(pools, checkpoint, begun):
    x = initial_noise(checkpoint.dit, runs.SHAPE, 0)
    calls = [(runs.conditioning(checkpoint, tokens), x, 0) for tokens in PROMPTS]
    h3, cache = runs.on(pools(1), checkpoint), CacheConfig(mask="110")
    velocities, report = through_every_step(h3, calls, cache=cache)
    in_the_last_slot = len(calls) - (SLOTS - 1)
    assert begun == [*range(SLOTS - 1), *[SLOTS - 1] * in_the_last_slot * 3]
    assert any("more than 8 prompts" in warning for warning in report["warnings"])
    assert report["tokens"] == max(PROMPTS) and report["cached_steps"] == [2]
    assert difference(velocities[:1], through_every_step(h3, calls[:1], cache=cache)[0]) == 0


@pytest.mark.parametrize("method", ["cache-dit", "spectrum"])
def test_equal_prompts_have_a_cache_each_under_guidance(pools, checkpoint, method):
    prompt = runs.conditioning(checkpoint, 131)
    calls = [(prompt, initial_noise(checkpoint.dit, runs.SHAPE, item), item) for item in (0, 1)]
    h3, cache = runs.on(pools(2), checkpoint), CacheConfig(method=method, mask="110")
    together, report = through_every_step(h3, calls, cache=cache)
    alone = tuple(through_every_step(h3, [call], cache=cache)[0][0] for call in calls)
    assert difference(together, alone) == 0 and (report["cached_steps"], report["forwards"]) == ([2], 6)


@pytest.mark.parametrize("shape", [ClipShape(400, 272, 1), ClipShape(144, 176, 13, 5)], ids=["a still", "free lengths"])
@pytest.mark.parametrize(
    "settings",
    [
        {"vsa_sparsity": 0.5},
        {"sparse": SparseConfig("vsa", keep=0.5, start=0, min_tokens=0), "cache": CacheConfig(warmup=1, threshold=9)},
        {"sparse": SparseConfig(start=0, min_tokens=0), "cache": CacheConfig(method="spectrum", mask="110")},
    ],
    ids=["FastH3's VSA", "vsa with Cache-DiT", "Sol with Spectrum"],
)
def test_sparse_attention_and_caches_take_odd_shapes_on_any_layout(pools, checkpoint, shape, settings):
    text = runs.conditioning(checkpoint, 140)
    calls = [(Conditioning(text.text, text.tags), initial_noise(checkpoint.dit, shape, 0), 0)]
    (alone, report), (shared, _) = (
        through_every_step(runs.on(pools(ranks), checkpoint, ulysses=ranks), calls, **settings) for ranks in (1, 3)
    )
    assert " and " in report["attention"] and bool(report["cached_steps"]) == ("cache" in settings)
    assert alone[0].video.shape[2:] == shape.latent_size and difference(alone, shared) < 1e-4


def test_every_warning_is_in_the_report_and_once_in_the_log(pools, checkpoint, tmp_path, caplog):
    tensors = {"blocks.0.norm1.diff": torch.ones(64), "blocks.9.norm1.diff": torch.ones(64)}
    lora = Lora(layouts.save(tmp_path / "deeper.safetensors", tensors))
    h3 = runs.on(pools(1), checkpoint, memory="64KiB")
    settings = {"loras": [lora], "sparse": SparseConfig(), "warnings": ["The caller's own."]}
    before = runs.settled(h3, **settings).warnings()
    warnings = runs.sample(h3, **settings)[1]["warnings"]
    assert before[0] == "The caller's own." and "applies only in part" in before[1] and warnings[:2] == before
    assert "stays dense" in warnings[2] and "memory is set to" in warnings[3]
    assert [caplog.messages.count(warning) for warning in warnings] == [1] * 4
    assert runs.sample(runs.on(pools(1), checkpoint))[1]["warnings"] == []


def test_a_shape_that_h3_was_not_trained_on_is_among_the_warnings(pools, checkpoint):
    text = runs.conditioning(checkpoint, 131)
    call = Conditioning(text.text, text.tags), initial_noise(checkpoint.dit, ClipShape(160, 32, 5), 0), 0
    [warning] = through_every_step(runs.on(pools(1), checkpoint), [call])[1]["warnings"]
    assert "160x32 is outside" in warning


@pytest.mark.parametrize("way", ["in place", "by renaming"])
def test_a_lora_that_is_overwritten_during_a_run_is_named(pools, checkpoint, lora, tmp_path, way):
    path = shutil.copy(lora.path, tmp_path / "training.safetensors")
    trained_on = save({name: 2 * x for name, x in load_file(path).items()})

    def overwrite(step):
        if step.index == 1 and way == "in place":
            with open(path, "r+b") as file:
                file.write(trained_on)
        elif step.index == 1:
            (tmp_path / "new").write_bytes(trained_on)
            os.replace(tmp_path / "new", path)

    h3 = runs.on(pools(2), checkpoint)
    [warning] = runs.sample(h3, steps=4, loras=[Lora(path)], on_step=overwrite)[1]["warnings"]
    assert f"{path} was overwritten during this run, by step 3." in warning
    assert runs.sample(h3, loras=[Lora(path)])[1]["warnings"] == []


def test_a_run_that_an_overwritten_lora_breaks_names_it_and_keeps_its_latents(pools, checkpoint, lora, tmp_path):
    path = shutil.copy(lora.path, tmp_path / "training.safetensors")
    not_numbers = save({name: x * torch.nan for name, x in load_file(path).items()})

    def overwrite(step):
        with open(path, "r+b") as file:
            file.write(not_numbers)

    with pytest.raises(H3Error, match=r"training\.safetensors was overwritten during this run.*NaN") as raised:
        runs.sample(runs.on(pools(1), checkpoint), loras=[Lora(path)], on_step=overwrite)
    assert raised.value.latents.video.isfinite().all()
