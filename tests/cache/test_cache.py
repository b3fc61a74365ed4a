"""Cache-DiT on real workers, against the cache-dit package on diffusers' transformer."""

import copy
import functools
import itertools
from collections import Counter
from dataclasses import astuple, replace

import pytest
import torch

from h3_core import H3, CacheConfig, H3Error
from h3_core.cache.block_cache import StepCache
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.engine.session import Session
from h3_core.geometry import ClipShape
from h3_core.sampling.noise import initial_noise
from support import difference, layouts, reference, runs
from support.workers import pids

BLOCKS = 6
STEPS = 14
PROMPT = "A cat"
SHAPE = ClipShape(64, 64, 22)
MIXED = CacheConfig(warmup=2, threshold=0.2, max_consecutive=None, taylor_order=1)


@pytest.fixture(scope="module")
def transformer(pipeline):
    """Deeper than the others, so that first, middle and last blocks can each be several."""
    config = {**pipeline.transformer.config, "num_layers": BLOCKS}
    return reference.randomise(type(pipeline.transformer).from_config(config), torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def deep(transformer, checkpoint, tmp_path_factory):
    path = layouts.save(tmp_path_factory.mktemp("deep") / "dit.safetensors", layouts.native_dit(transformer, "stacked"))
    return replace(checkpoint, components=checkpoint.components | open_checkpoint(path, {}).components)


@pytest.fixture(scope="module")
def alone(pools, deep):
    return functools.cache(lambda cache: runs.sample(runs.on(pools(1), deep), steps=STEPS, cache=cache))


@pytest.fixture(scope="module")
def against_the_library(pools, deep, pipeline, transformer):
    h3 = runs.on(pools(1), deep)
    noise = initial_noise(deep.dit, SHAPE, 0)
    conditioning = h3.encode(PROMPT, {})

    def compare(config):
        ours, report = h3.sample(conditioning, SHAPE, runs.settled(h3, steps=STEPS, cache=config), noise)
        theirs, skipped = reference.with_cache_dit(
            pipeline, copy.deepcopy(transformer), config, PROMPT, noise, STEPS, SHAPE
        )
        assert report["cached_steps"] == skipped and difference(ours, theirs) < 2e-4
        return skipped

    return compare


@pytest.mark.parametrize(("fn", "bn", "order"), [(1, 0, 0), (1, 0, 2), (2, 1, 1), (2, 1, 2), (3, 2, 0), (3, 2, 3)])
def test_decisions_and_latents_match_cache_dit(against_the_library, fn, bn, order):
    # Each is a warm-up, a threshold and a cap.
    grid = [(0, 0.12, None), (1, 0.3, 2), (4, 0.2, None), (4, 0.4, 4), (2, 1.0, 1)]
    skips = [against_the_library(CacheConfig(fn, bn, *settings, order, audio_check=False)) for settings in grid]
    # Without a cap, a step after the first reused one was computed only because it changed too much.
    assert any(skipped and len(skipped) < STEPS - skipped[0] for skipped in (skips[0], skips[2]))
    assert all(skips[3:])


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize("mask", ["10010111000101", "11111010001000"])
def test_a_static_mask_matches_cache_dit(against_the_library, mask, order):
    skipped = against_the_library(CacheConfig(bn=1, taylor_order=order, mask=mask))
    assert skipped == [step for step, flag in enumerate(mask) if flag == "0"]


@pytest.mark.parametrize("config", [CacheConfig(threshold=0), CacheConfig(2, 1, 0, 1e-9, taylor_order=2)])
def test_a_cache_that_reuses_nothing_changes_no_bit(alone, config):
    latents, report = alone(config)
    plain, plain_report = alone(None)
    assert difference(latents, plain) == 0 and plain_report["cache"] is None
    for each in (report, plain_report):
        assert (each["cached_steps"], each["computed_steps"], each["blocks_saved"]) == ([], list(range(STEPS)), 0)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, {"ulysses": 3}),
        (2, {"ring": 2, "shares": (1.0, 9.0)}),
        (4, {"ulysses": 2, "ring": 2, "shares": (5.0, 1.0, 1.0, 2.0)}),
        (3, {"tensor": 3}),
        (4, {"tensor": 2, "ulysses": 2}),
        (2, {"ulysses": 2, "memory": "1MiB"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("audio_check", [True, False])
def test_every_layout_skips_the_same_steps(pools, deep, alone, ranks, layout, audio_check):
    config = MIXED.changed(audio_check=audio_check)
    pool = pools(ranks, "host" if ranks == 2 else "gloo")
    ours, report = runs.sample(runs.on(pool, deep, **layout), steps=STEPS, cache=config)
    expected, single = alone(config)
    assert report["cached_steps"] == single["cached_steps"] and 0 < len(single["cached_steps"]) < STEPS - 2
    assert difference(ours, expected) < 1e-4
    for change, expected_change in zip(report["cache"]["changes"][2:], single["cache"]["changes"][2:], strict=True):
        assert change == pytest.approx(expected_change, rel=1e-4)


def test_a_judged_step_costs_one_small_collective_and_a_reused_one_skips_its_blocks(pools, deep, spy):
    worker = pids(pools(2))[0]
    calls = []
    spy.take(worker)
    report = runs.sample(
        runs.on(pools(2), deep, ulysses=2),
        steps=STEPS,
        cache=MIXED.changed(bn=1),
        on_step=lambda step: calls.append(Counter(name for name, _ in spy.take(worker))),
    )[1]
    for step in range(1, STEPS):
        blocks = 2 if step in report["cached_steps"] else BLOCKS
        assert calls[step] == Counter(all_to_all_single=2 * blocks, all_reduce=int(step >= MIXED.warmup))
    skipped = sum(2 * BLOCKS - counts["all_to_all_single"] for counts in calls[1:])
    assert 0 < report["blocks_saved"] == pytest.approx(skipped / (2 * BLOCKS * STEPS))


@pytest.mark.parametrize(("stream", "rows"), [("audio", slice(10, 20)), ("video", slice(1000, 1010))])
def test_a_step_in_which_only_one_stream_changes_is_computed(stream, rows):
    """The stream is 1% of the rows: audio always, and video beside long references."""

    def decisions(audio_check):
        sizes = (10, 10, 990) if stream == "audio" else (10, 990, 10)
        cache = StepCache(CacheConfig(warmup=1, audio_check=audio_check), sizes, lambda x: x)
        outcomes = []
        for step, level in enumerate((1.0, 1.0, 2.0, 2.0)):
            x, effect = torch.zeros(1010, 4), torch.ones(1010, 4)
            effect[rows] = level
            for blocks in cache.schedule(step, 3, x):
                x.add_(effect, alpha=len(blocks))
            outcomes.append((cache.decision.reused, float(x[rows].mean())))
        return outcomes

    assert decisions(True) == [(False, 3), (True, 3), (False, 6), (True, 6)]
    assert decisions(False) == [(False, 3), (True, 3), (True, 4), (True, 4)]


def test_with_steady_video_and_changing_audio_the_step_is_computed(pools, deep):
    """A shift of 100 holds the video almost still for the first steps, and one of 1 moves the sound at full speed."""
    h3 = runs.on(pools(2), deep)
    shape = ClipShape(352, 256, 22)
    conditioning = runs.conditioning(deep, 131)
    sigmas = [1, 100 * 0.7 / 70.3, 100 * 0.4 / 40.6, 0]

    def report(audio_check):
        cache = CacheConfig(warmup=1, threshold=0.15, audio_check=audio_check)
        sampling = runs.settled(h3, sigmas=sigmas, video_shift=100, audio_shift=1, cache=cache)
        return h3.sample(replace(conditioning, keyframes=()), shape, sampling)[1]

    checked = report(True)
    assert 1 in report(False)["cached_steps"] and checked["cached_steps"] == []
    assert checked["cache"]["computed_for_audio"] == [1, 2] and "because the sound" in checked["cache"]["summary"]


def test_nothing_outlasts_a_run_finished_or_cancelled(pools, deep, alone):
    def cancel(step):
        if step.index == 6:
            raise KeyboardInterrupt

    h3 = runs.on(pools(1), deep)
    expected = [alone(MIXED), alone(None)]
    for cache, (latents, report) in zip((MIXED, None), expected, strict=True):
        with pytest.raises(KeyboardInterrupt):
            runs.sample(h3, steps=STEPS, cache=MIXED, on_step=cancel)
        for _ in range(2):
            again = runs.sample(h3, steps=STEPS, cache=cache)
            assert difference(again[0], latents) == 0 and again[1]["cached_steps"] == report["cached_steps"]


def test_a_sampler_that_calls_the_model_twice_a_step_is_refused(monkeypatch, pools, deep, alone):
    once = Session.predict_tokens
    monkeypatch.setattr(Session, "predict_tokens", lambda *arguments: (once(*arguments), once(*arguments))[1])
    h3 = runs.on(pools(1), deep)
    assert runs.sample(h3)[1]["forwards"] == 4
    with pytest.raises(H3Error, match="once a step"):
        runs.sample(h3, cache=MIXED.changed(warmup=1))


def test_a_few_step_schedule_is_told_that_little_can_be_gained(pools, deep, alone, caplog):
    report = runs.sample(runs.on(pools(1), deep), steps=6, cache=CacheConfig())[1]
    assert "only 6 steps the cache gains little: at most 28%" in report["cache"]["summary"]  # 2 steps of 5 blocks in 36
    assert "gains little" in caplog.text and "gains little" not in alone(MIXED)[1]["cache"]["summary"]


def test_settings_that_a_mask_overrules_are_named():
    assert CacheConfig(mask="1" * 11 + "0", threshold=0.3).notices(12, 50) == [
        "The cache's mask alone decides the steps, so threshold had no effect."
    ]


def test_the_presets_are_the_published_settings():
    names = "conservative", "balanced", "aggressive"
    assert {name: astuple(CacheConfig.preset(name))[:6] for name in names} == {
        "conservative": (1, 0, 4, 0.04, 1, 0),
        "balanced": (1, 0, 4, 0.08, 3, 0),
        "aggressive": (2, 1, 4, 0.4, 4, 2),
    }
    mask = CacheConfig.preset("static").fitted(50, 50).mask
    assert "".join(map(str, mask)) == "1" * 15 + "01" * 5 + "00000001" * 3 + "1"


@pytest.mark.parametrize("steps", [1, 4, 20, 33, 100])
def test_the_static_preset_stretches_without_widening_a_gap(steps):
    mask = CacheConfig.preset("static").fitted(steps, 50).mask
    gaps = [len(list(run)) for flag, run in itertools.groupby(mask) if not flag]
    assert len(mask) == steps and all(mask[: steps * 3 // 10]) and mask[-1] and bool(gaps) == (steps > 4)
    assert max(gaps, default=0) / steps <= 7 / 50


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fn": 0}, "fn is 0"),
        ({"bn": 1.5}, "bn is 1.5"),
        ({"threshold": -0.1}, "threshold is -0.1"),
        ({"threshold": float("nan")}, "threshold is nan"),
        ({"taylor_order": 99}, "taylor_order is 99"),
        ({"max_consecutive": -2}, "max_consecutive is -2"),
        ({"audio_check": "no"}, "audio_check is 'no'"),
        ({"mask": "0111"}, "starts with 1"),
        ({"mask": [1, 2]}, "0 to reuse"),
        ({"mask": 5}, "0 to reuse"),
        ({"mask": "1, 1, 0"}, "3 entries for 20 steps"),
        ({"fn": 3, "bn": 1}, "has 3 blocks"),
    ],
)
def test_wrong_settings_are_refused_before_any_worker_starts(no_workers, diffusers_folder, settings, message):
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match=message):
        h3.generate(PROMPT, cache=CacheConfig(**settings))


def test_an_unknown_preset_or_a_bare_name_is_refused(no_workers, diffusers_folder):
    with pytest.raises(H3Error, match="Choose one of: conservative"):
        CacheConfig.preset("fastest")
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match="Give a CacheConfig"):
        h3.generate(PROMPT, cache="balanced")
