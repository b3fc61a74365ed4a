"""Another program's sampler gets its earlier predictions from a log, and goes on as if it had never stopped."""

import os
import shutil
from contextlib import suppress

import pytest
import torch

from h3_core import CacheConfig, H3Error, Latents
from h3_core.engine.forward_log import ForwardInput, ForwardLog, LoggedSession
from h3_core.sampling.noise import initial_noise
from support import difference, runs

STEPS = 10


class StopError(Exception):
    pass


def sample(h3, forwards, cache=None, stop_at=None, seed=1, settings=""):
    """A guided sampler with noise of its own, stopped before a call. Returns its latents and its session."""
    sampling = runs.settled(h3, steps=STEPS, cache=cache)
    prompts = [runs.conditioning(h3.checkpoint, tokens) for tokens in (131, 133)]
    x, generator = initial_noise(h3.checkpoint.dit, runs.SHAPE, 1), torch.Generator().manual_seed(seed)
    with h3.session(sampling) as session, suppress(StopError):
        logged = LoggedSession(session, forwards, settings)
        for step, sigma in enumerate(sampling.schedule.sigmas[:-1]):
            velocities = []
            for item, prompt in enumerate(prompts):
                if 2 * step + item == stop_at:
                    raise StopError
                velocities.append(logged.predict(ForwardInput(prompt, x, sigma, item)))
            for stream, wanted, avoided in zip(x, *velocities, strict=True):  # in place, as a sampler may
                stream += (2 * wanted - avoided) / STEPS + 0.01 * torch.randn(stream.shape, generator=generator)
    return x, session


@pytest.fixture
def h3(pools, checkpoint):
    return runs.on(pools(2), checkpoint, ulysses=2)


@pytest.mark.parametrize(
    ("cache", "refills"),
    [
        (None, 0),
        (CacheConfig(warmup=2, threshold=1, max_consecutive=1, taylor_order=1), 2 + 2),
        (CacheConfig(method="spectrum", mask="1110100101"), 4 + 4),
    ],
)
def test_a_run_that_stopped_within_a_step_computes_only_the_rest(h3, tmp_path, cache, refills):
    expected, undisturbed = sample(h3, ForwardLog(tmp_path), cache)
    forwards = ForwardLog(tmp_path)
    sample(h3, forwards, cache, stop_at=11)
    latents, session = sample(h3, forwards, cache)
    assert difference(latents, expected) == 0 and session.forwards == 2 * STEPS - 11 + refills
    assert session.report()["cached_steps"] == undisturbed.report()["cached_steps"]
    assert bool(session.report()["cached_steps"]) == bool(cache)
    latents, session = sample(h3, forwards, cache)
    assert difference(latents, expected) == 0 and session.forwards == 0


def test_only_the_same_input_under_the_same_settings_is_answered_from_the_log(h3, tmp_path):
    forwards = ForwardLog(tmp_path)
    sample(h3, forwards, stop_at=6)
    assert sample(h3, forwards, stop_at=6, seed=2)[1].forwards == 4  # its first step is the same
    assert sample(h3, forwards, stop_at=6, settings="another LoRA")[1].forwards == 6


def test_a_nearly_full_disk_is_left_alone_and_the_run_goes_on(h3, tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**29)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    forwards = ForwardLog(tmp_path)
    assert sample(h3, forwards, stop_at=4)[1].forwards == 4 and len(forwards) == 0
    assert caplog.text.count("steps cannot be kept") == 1
    forwards = ForwardLog(tmp_path, make_room=monkeypatch.undo)
    sample(h3, forwards, stop_at=4)
    assert len(forwards) == 4


def test_a_log_whose_files_were_removed_is_computed_again(h3, tmp_path):
    forwards = ForwardLog(tmp_path / "temp")
    expected, _ = sample(h3, forwards, stop_at=4)
    shutil.rmtree(tmp_path / "temp")
    latents, session = sample(h3, forwards, stop_at=4)
    assert difference(latents, expected) == 0 and session.forwards == 4


def test_a_sampler_that_the_cache_refuses_is_refused_again_at_the_same_call(h3, tmp_path):
    forwards, sampling = ForwardLog(tmp_path), runs.settled(h3, steps=STEPS, cache=CacheConfig(warmup=2))
    prompt, x = runs.conditioning(h3.checkpoint, 131), initial_noise(h3.checkpoint.dit, runs.SHAPE, 1)
    for _ in range(2):
        with h3.session(sampling) as session:
            logged = LoggedSession(session, forwards, "")
            logged.predict(ForwardInput(prompt, x, 1.0, 0))
            with pytest.raises(H3Error, match="once a step"):
                logged.predict(ForwardInput(prompt, Latents(-x.video, x.audio), 1.0, 0))


def test_the_logs_files_go_with_it(tmp_path):
    forwards = ForwardLog(tmp_path / "temp")
    forwards.add("a", Latents(torch.ones(2), torch.ones(3)), None)
    assert len(list(tmp_path.glob("temp/*/*"))) == 1
    del forwards
    assert not os.listdir(tmp_path / "temp")
