"""Samplers. Each is a rule for the clean sample that a step heads for; the step itself is the same for all.

The flow's ODE, `dx/dσ = (x − clean) / σ`, is solved exactly by `x′ = ρ x + (1 − ρ) clean` with `ρ = σ′/σ` as long as
`clean` stays put.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..geometry import Latents
from .schedule import Schedule

# (latents, video sigma, audio sigma) -> velocities, `clean − noise`
Predict = Callable[[Latents, float, float], Latents]
# (sigmas, index) -> how much of the last change in the clean estimate to add on
Extrapolation = Callable[[Sequence[float], int], float]


@dataclass(frozen=True)
class Step:
    """The next step overwrites its tensors."""

    index: int
    total: int
    latents: Latents  # after the step
    denoised: Latents  # the model's estimate of the finished clip


def euler(sigmas: Sequence[float], index: int) -> float:
    return 0.0


def res_multistep(sigmas: Sequence[float], index: int) -> float:
    """Second order (arXiv:2308.02157): the estimate is taken to move linearly in log sigma."""
    if index == 0 or sigmas[index + 1] == 0:
        return 0.0
    last, length = (math.log(sigmas[i] / sigmas[i + 1]) for i in (index - 1, index))
    return (length / -math.expm1(-length) - 1) / last


SAMPLERS: dict[str, Extrapolation] = {"euler": euler, "res_multistep": res_multistep}
DEFAULT_SAMPLER = "euler"


def sample(
    predict: Predict, noise: Latents, schedule: Schedule, sampler: str, clean: Latents | None = None
) -> Iterator[Step]:
    """It starts from `clean` with as much of the noise as the first sigma has. Latents may be in any form."""
    sigmas, carry = schedule.sigmas, schedule.audio_carry
    scales = (sigmas[0], schedule.audio_sigma(sigmas[0])) if schedule.scales_noise else (1.0, 1.0)
    x = Latents(noise.video * scales[0], noise.audio * scales[1])
    if clean is not None:
        x = Latents(*(own + (1 - scale) * kept for own, scale, kept in zip(x, scales, clean, strict=True)))
    denoised, previous = (Latents(*map(torch.zeros_like, x)) for _ in range(2))
    for index in range(schedule.steps):
        sigma, following = sigmas[index : index + 2]
        denoised, previous, own_sigmas = previous, denoised, (sigma, schedule.audio_sigma(sigma))
        for stream, velocity in enumerate(predict(x, *own_sigmas)):
            torch.add(x[stream], velocity, alpha=own_sigmas[stream], out=denoised[stream])
        target = denoised
        if ahead := SAMPLERS[sampler](sigmas, index):
            target = Latents(*(then.lerp_(now, 1 + ahead) for now, then in zip(denoised, previous, strict=True)))
        x.video.lerp_(target.video, 1 - following / sigma)
        x.audio.mul_(carry(sigma)).lerp_(target.audio * carry(0), 1 - following / sigma).div_(carry(following))
        yield Step(index, schedule.steps, x, denoised)
