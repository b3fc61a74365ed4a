"""Against flows whose exact solution is known. tests/comfyui compares with ComfyUI's samplers."""

import pytest
import torch
from diffusers import MiniMaxH3Scheduler

from h3_core import H3Error, Latents
from h3_core.sampling.samplers import SAMPLERS, sample
from h3_core.sampling.schedule import make_schedule
from support import difference

NOISE, CLEAN = (Latents(*torch.randn(2, 50, generator=torch.Generator().manual_seed(seed))) for seed in (0, 1))


@pytest.mark.parametrize("steps", [1, 7, 50])
def test_both_schedules_are_diffusers(steps):
    schedule = make_schedule(steps, None, 12.0, 3.0)
    for shift, ours in ((12.0, schedule.sigmas), (3.0, [schedule.audio_sigma(sigma) for sigma in schedule.sigmas])):
        official = MiniMaxH3Scheduler(shift=shift)
        official.set_timesteps(steps + 1)
        assert list(ours) == pytest.approx(official.sigmas.tolist(), abs=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("steps", [1, 4, 8, 20])
def test_a_constant_velocity_carries_each_stream_along_its_own_line(sampler, steps):
    velocity = Latents(CLEAN.video - NOISE.video, CLEAN.audio - NOISE.audio)
    for step in sample(lambda *_: velocity, NOISE, make_schedule(steps, None, 12.0, 3.0), sampler):
        u = 1 - (step.index + 1) / steps
        sigmas = [shift * u / (1 + (shift - 1) * u) for shift in (12, 3)]
        assert difference(step.latents, tuple(map(torch.lerp, CLEAN, NOISE, sigmas))) < 1e-5
        assert difference(step.denoised, CLEAN) < 1e-5


@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("res_multistep", 2)])
def test_the_error_falls_with_the_samplers_order(sampler, order):
    """For unit Gaussian data, the flow scales its noise by sqrt(σ² + (1 − σ)²)."""

    def predict(x, *sigmas):
        return Latents(*(own * (1 - 2 * s) / (s**2 + (1 - s) ** 2) for own, s in zip(x, sigmas, strict=True)))

    def error(steps):
        schedule = make_schedule(None, torch.linspace(1, 0.25, steps + 1), 3.0, 1.0)
        *_, last = sample(predict, NOISE, schedule, sampler)
        return difference(
            last.latents, tuple(x * (s**2 + (1 - s) ** 2) ** 0.5 for x, s in zip(NOISE, (0.25, 0.1), strict=True))
        )

    assert error(40) / error(80) == pytest.approx(2**order, rel=0.15)


@pytest.mark.parametrize("sigmas", [[1.0], [1, 1, 0], [1.5, 0], [1, -0.1], [1, float("nan")], "abc", 3])
def test_unusable_sigmas_are_refused(sigmas):
    with pytest.raises(H3Error, match="fall strictly"):
        make_schedule(None, sigmas, 12.0, 3.0)


def test_steps_that_contradict_the_sigmas_are_refused():
    with pytest.raises(H3Error, match="3 sigmas make 2 steps"):
        make_schedule(3, [1, 0.5, 0], 12.0, 3.0)
