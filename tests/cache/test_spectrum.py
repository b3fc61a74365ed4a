"""Spectrum on real workers, against its formula written out around diffusers' transformer."""

import functools
import math
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

from benchmarks.counts import Peak
from h3_core import CacheConfig, H3Error, Latents, cli
from h3_core.cache.spectrum import Spectrum, forecast_weights
from h3_core.geometry import ClipShape
from h3_core.sampling.inpaint import Source
from h3_core.sampling.noise import initial_noise
from support import difference, reference, runs
from support.workers import pids

SPECTRUM = CacheConfig.preset("spectrum")
COMPUTED_OF_20 = [0, 1, 2, 3, 4, 6, 8, 11, 15]
SHORT = SPECTRUM.changed(warmup=3)  # ■■■□■□■□□■
SHORT_STEPS = 10
SHORT_SKIPS = [3, 5, 7, 8]
SIZES = (1, 24, 7, 4, 6), (1, 32, 2, 37)


def polynomials(step, horizon):
    """T₀ to T₄, from their closed form."""
    angle = math.acos(2 * step / horizon - 1)
    return torch.tensor([math.cos(degree * angle) for degree in range(5)], dtype=torch.float64)


def fitted_value(states, step, horizon=50):
    """Fit coefficients to `{step: state}` by ridge regression, and evaluate them."""
    design = torch.stack([polynomials(known, horizon) for known in states])
    targets = torch.stack([state.flatten() for state in states.values()]).double()
    # Ridge regression is least squares with rows that pull each coefficient to zero.
    design = torch.cat([design, math.sqrt(0.1) * torch.eye(5)])
    targets = torch.cat([targets, targets.new_zeros(5, targets.shape[1])])
    return polynomials(step, horizon) @ torch.linalg.lstsq(design, targets).solution


class ForecastingHooks:
    """Replaces the input of diffusers' final norm with Spectrum's forecast, in every step that is not computed."""

    def __init__(self, computed):
        self.computed = computed
        self.step = -1
        self.states = {}
        self.video_rows = None

    def before_forward(self, module, arguments, inputs):
        self.step += 1
        self.video_rows = inputs["video_indices"]

    def before_final_norm(self, module, arguments):
        hidden, *others = arguments
        if self.step in self.computed:
            self.states[self.step] = hidden.clone()
            return None
        forecast = self.states[max(self.states)].clone()  # which the audio keeps
        last_eight = {step: self.states[step][0, self.video_rows] for step in sorted(self.states)[-8:]}
        fit = fitted_value(last_eight, self.step).view(len(self.video_rows), -1).float()
        forecast[0, self.video_rows] = (fit + forecast[0, self.video_rows]) / 2
        return forecast, *others


@pytest.fixture(scope="module")
def one_rank_with(pools, checkpoint):
    return functools.cache(lambda cache: runs.sample(runs.on(pools(1), checkpoint), steps=SHORT_STEPS, cache=cache))


def test_a_whole_run_matches_the_formula(pools, checkpoint, pipeline):
    """Nine steps are computed, so the last forecasts also show that the oldest state has been dropped."""
    shape = ClipShape(64, 64, 22)
    h3 = runs.on(pools(1), checkpoint)
    noise = initial_noise(checkpoint.dit, shape, 0)
    sample = partial(h3.sample, h3.encode("A cat", {}), shape, noise=noise)
    ours, report = sample(runs.settled(h3, steps=20, cache=SPECTRUM))

    hooks = ForecastingHooks(COMPUTED_OF_20)
    with (
        pipeline.transformer.register_forward_pre_hook(hooks.before_forward, with_kwargs=True),
        pipeline.transformer.norm_out.register_forward_pre_hook(hooks.before_final_norm),
    ):
        expected = reference.generate(pipeline, "A cat", noise, 20, shape.width, shape.height, shape.frames)[0]

    assert difference(ours, expected) < 1e-4
    assert difference(ours, sample(runs.settled(h3, steps=20))[0]) > 0.01
    assert report["computed_steps"] == COMPUTED_OF_20
    assert report["cached_steps"] == [step for step in range(20) if step not in COMPUTED_OF_20]
    assert report["blocks_saved"] == pytest.approx(11 / 20)
    assert report["cache"]["summary"] == "Computed 9 of 20 steps; saved 55% of the blocks.\n■■■■■□■□■□□■□□□■□□□□"


@pytest.mark.parametrize(
    ("settings", "computed"),
    [
        ({}, [*COMPUTED_OF_20, 20, 25, 31, 38, 46]),
        ({"warmup": 15, "window": 5, "window_growth": 0}, [*range(15), 19, 24, 29, 34, 39, 44, 49]),
        ({"warmup": 11, "window": 5, "window_growth": 1}, [*range(11), 15, 21, 28, 36, 45]),
        ({"warmup": 0, "window": 20}, [0, 20, 40]),
    ],
    ids=str,
)
def test_the_window_widens_after_each_computed_step(settings, computed):
    mask = SPECTRUM.changed(**settings).fitted(50, 50).mask
    assert [step for step in range(50) if mask[step]] == computed


def test_a_run_of_more_than_50_steps_stays_within_the_polynomials_range():
    states = {step: torch.randn(7) for step in (25, 31, 38, 46, 54, 63, 73, 84)}
    weights = forecast_weights(list(states), 90, steps=100)
    forecast = sum(weight * state for weight, state in zip(weights, states.values(), strict=True))
    assert difference(forecast, (fitted_value(states, 90, horizon=100) + states[84]) / 2) < 1e-5


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"ring": 2, "shares": (1.0, 40.0)}),  # the first rank has only text
        (3, {"ulysses": 3}),
        (4, {"tensor": 2, "ulysses": 2}),
        (2, {"ulysses": 2, "memory": "1MiB"}),
    ],
    ids=str,
)
def test_every_layout_forecasts_the_same_steps(pools, checkpoint, one_rank_with, ranks, layout):
    latents, report = runs.sample(runs.on(pools(ranks), checkpoint, **layout), steps=SHORT_STEPS, cache=SHORT)
    expected, expected_report = one_rank_with(SHORT)
    assert report["cached_steps"] == expected_report["cached_steps"] == SHORT_SKIPS
    assert difference(latents, expected) < 1e-4


def test_a_forecast_step_makes_no_collective_and_a_computed_one_makes_no_extra(pools, checkpoint, spy):
    h3 = runs.on(pools(2), checkpoint, ulysses=2)
    worker = pids(h3.pool)[0]

    def collectives_by_step(cache):
        calls = []
        runs.sample(h3, steps=SHORT_STEPS, cache=cache, on_step=lambda step: calls.append(len(spy.take(worker))))
        return calls[1:]  # the first step also sets the run up

    uncached = collectives_by_step(None)
    assert all(uncached)
    assert collectives_by_step(SHORT) == [0 if step in SHORT_SKIPS else n for step, n in enumerate(uncached, 1)]


@pytest.mark.parametrize(("steps", "states"), [(8, 6), (20, 8), (50, 8)])
def test_a_forecast_step_asks_for_no_block_and_only_the_clips_states_are_kept(steps, states):
    """The DiT streams only the blocks that the cache yields."""
    config = SPECTRUM.fitted(steps, 50)
    x = torch.empty(5000 + 10 + 990, 64, device="meta")
    with Peak() as peak:
        cache = Spectrum(config.flags, (5000, 10, 990))
        for step in range(steps):
            assert list(cache.schedule(step, 50, x)) == ([range(50)] if config.mask[step] else [])
    clip_bytes = 1000 * 64 * 4
    assert config.kept_states == states
    assert states * clip_bytes < peak.bytes <= (states + 1) * clip_bytes  # one more holds the forecast's sum


def test_after_a_crash_the_warm_up_is_repeated_before_the_next_forecast(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint)

    def kill_the_worker(step):
        if step.index == 2:
            psutil.Process(pids(h3.pool)[0]).kill()

    report = runs.sample(h3, steps=SHORT_STEPS, cache=SHORT, on_step=kill_the_worker)[1]
    assert report["restarts"] == 1
    assert report["cached_steps"] == [7, 8]


def test_a_prompt_and_its_negative_are_forecast_apart(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint)
    sampling = runs.settled(h3, steps=4, cache=SHORT)
    x = Latents(*map(torch.ones, SIZES))

    def forecasts(*prompts):
        with h3.session(sampling) as session:
            for sigma in sampling.schedule.sigmas[:-1]:
                velocities = [session.predict(prompt, x, sigma) for prompt in prompts]
            assert session.report()["cached_steps"] == [3]
        return tuple(velocities)

    positive, negative = (runs.conditioning(checkpoint, tokens) for tokens in (131, 140))
    together = forecasts(positive, negative)
    assert difference(together, forecasts(positive) + forecasts(negative)) == 0
    assert difference(*together) > 0.01


def test_an_inpainting_mask_keeps_its_source_on_every_layout(pools, checkpoint):
    generator = torch.Generator().manual_seed(0)
    clean = Latents(*(torch.randn(size, generator=generator) for size in SIZES))
    masks = Latents(*map(torch.ones, SIZES))
    masks.video[..., :2] = 0

    def inpainted(h3):
        sampling = runs.settled(h3, steps=5, cache=SHORT)
        return h3.sample(runs.conditioning(checkpoint, 131), runs.SHAPE, sampling, source=Source(clean, masks))

    latents, report = inpainted(runs.on(pools(2), checkpoint, ulysses=2))
    assert report["cached_steps"] == [3]
    assert difference(latents.video[..., :2], clean.video[..., :2]) < 1e-5
    assert difference(latents, inpainted(runs.on(pools(1), checkpoint))[0]) < 1e-4


def test_a_step_mask_replaces_the_window_and_says_so(one_rank_with):
    report = one_rank_with(SPECTRUM.changed(mask="1101100101", window=3))[1]
    assert report["cached_steps"] == [2, 5, 6, 8]
    assert "mask alone decides the steps, so window had no effect" in report["cache"]["summary"]


def test_a_schedule_no_longer_than_the_warm_up_is_exact_and_is_told_so(pools, checkpoint, caplog):
    h3 = runs.on(pools(1), checkpoint)
    latents, report = runs.sample(h3, steps=4, cache=SPECTRUM)
    assert report["cached_steps"] == []
    assert difference(latents, runs.sample(h3, steps=4)[0]) == 0
    assert "With only 4 steps the cache gains little: at most 0%" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SPECTRUM.changed(fn=1), "Spectrum does not use fn"),
        (lambda: SPECTRUM.changed(threshold=0.2, audio_check=False), "does not use threshold and audio_check"),
        (lambda: replace(SPECTRUM, taylor_order=1), "does not use taylor_order"),
        (lambda: CacheConfig(window=3), "Only Spectrum uses window"),
        (lambda: SPECTRUM.changed(window=0.5), "window is 0.5"),
        (lambda: SPECTRUM.changed(window_growth=-2), "window_growth is -2"),
        (lambda: CacheConfig(method="teacache"), "cache-dit, spectrum"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(make, message):
    with pytest.raises(H3Error, match=message):
        make()


def test_the_command_line_takes_the_preset_and_its_settings(no_workers, monkeypatch, tmp_path):
    def stop_with_the_cache(self, prompt, *, cache, **options):
        raise LookupError(cache)

    monkeypatch.setattr("h3_core.H3.generate", stop_with_the_cache)
    flags = "--model demo --devices cpu --cache spectrum --cache-warmup 15 --cache-window 5 --cache-window-growth 0"
    with pytest.raises(LookupError) as stopped:
        cli.main(["generate", "--prompt", "A cat", "--output", str(tmp_path / "cat.mp4"), *flags.split()])
    assert stopped.value.args == (CacheConfig(method="spectrum", warmup=15, window=5, window_growth=0),)
