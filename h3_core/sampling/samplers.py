"""The sampling loop and its samplers.

While the estimate `clean` is constant, the flow's ODE, `dx/dσ = (x − clean) / σ`, is solved exactly by
`x′ = ρ x + (1 − ρ) clean` with `ρ = σ′/σ`. Every sampler takes that step. They differ only in how far they extrapolate
`clean` from its last two values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from ..geometry import Latents
from .schedule import Schedule

# The model: (latents, video sigma, audio sigma) -> velocities, `clean − noise`.
Predict = Callable[[Latents, float, float], Latents]
# A sampler: (sigmas, step index) -> the multiple of the clean estimate's last change to add to that estimate.
Extrapolation = Callable[[Sequence[float], int], float]


@dataclass(frozen=True)
class Step:
    """The state after one sampling step. The next step overwrites its tensors."""

    index: int
    total: int
    latents: Latents  # after the step
    denoised: Latents  # the model's estimate of the finished clip


def euler(sigmas: Sequence[float], index: int) -> float:
    """First order: use the clean estimate as it is."""
    return 0.0


def res_multistep(sigmas: Sequence[float], index: int) -> float:
    """Second order (arXiv:2308.02157): assume that the clean estimate moves linearly in log sigma."""
    if index == 0 or sigmas[index + 1] == 0:
        return 0.0
    previous_step = math.log(sigmas[index - 1] / sigmas[index])
    step = math.log(sigmas[index] / sigmas[index + 1])
    return (step / -math.expm1(-step) - 1) / previous_step


SAMPLERS: dict[str, Extrapolation] = {"euler": euler, "res_multistep": res_multistep}
DEFAULT_SAMPLER = "euler"


def sample(
    predict: Predict, noise: Latents, schedule: Schedule, sampler: str, clean: Latents | None = None
) -> Iterator[Step]:
    """Run the schedule, and yield after each step. The tensors may be latents or tokens, as `predict` takes them.

    With `clean`, the run starts from those latents, noised to the first sigma.
    """
    x = _starting_point(noise, schedule, clean)
    denoised = Latents(*map(torch.zeros_like, x))
    previous = Latents(*map(torch.zeros_like, x))
    for index, (sigma, next_sigma) in enumerate(pairwise(schedule.sigmas)):
        audio_sigma = schedule.audio_sigma(sigma)
        denoised, previous = previous, denoised  # the two buffers take turns
        velocity = predict(x, sigma, audio_sigma)
        torch.add(x.video, velocity.video, alpha=sigma, out=denoised.video)
        torch.add(x.audio, velocity.audio, alpha=audio_sigma, out=denoised.audio)

        target = denoised
        if extrapolation := SAMPLERS[sampler](schedule.sigmas, index):
            target = Latents(
                previous.video.lerp_(denoised.video, 1 + extrapolation),
                previous.audio.lerp_(denoised.audio, 1 + extrapolation),
            )

        progress = 1 - next_sigma / sigma
        x.video.lerp_(target.video, progress)
        # Audio is scaled onto the video's schedule, takes the same step there, and is scaled back.
        x.audio.mul_(schedule.audio_carry(sigma))
        x.audio.lerp_(target.audio * schedule.audio_carry(0), progress)
        x.audio.div_(schedule.audio_carry(next_sigma))
        yield Step(index, schedule.steps, x, denoised)


def _starting_point(noise: Latents, schedule: Schedule, clean: Latents | None) -> Latents:
    video_sigma = audio_sigma = 1.0
    if schedule.scales_noise:
        video_sigma = schedule.sigmas[0]
        audio_sigma = schedule.audio_sigma(video_sigma)
    x = Latents(noise.video * video_sigma, noise.audio * audio_sigma)
    if clean is None:
        return x
    return Latents(x.video + (1 - video_sigma) * clean.video, x.audio + (1 - audio_sigma) * clean.audio)
