"""The sampling loop and its samplers.

While the estimate `clean` is constant, the flow's ODE, `dx/dσ = (x − clean) / σ`, is solved exactly by
`x′ = ρ x + (1 − ρ) clean` with `ρ = σ′/σ`. Every sampler takes that step. They differ only in how far they extrapolate
`clean` from its last two values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..geometry import Latents
from .schedule import Schedule

# The model: (latents, video sigma, audio sigma) -> velocities, `clean − noise`.
Predict = Callable[[Latents, float, float], Latents]
# A sampler: (sigmas, step index) -> the multiple of the clean estimate's last change to add to that estimate.
Extrapolation = Callable[[Sequence[float], int], float]


@dataclass(frozen=True)
class Step:
    """The state after one sampling step. Its tensors stay intact until the next step is finished, and are then reused.

    So whatever interrupts a run, its last step is whole, and the run can go on from it.
    """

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
    predict: Predict,
    noise: Latents,
    schedule: Schedule,
    sampler: str,
    clean: Latents | None = None,
    after: Step | None = None,
) -> Iterator[Step]:
    """Run the schedule, and yield after each step. The tensors may be latents or tokens, as `predict` takes them.

    With `clean`, the run starts from those latents, noised to the first sigma. With `after`, it goes on from that step
    of an earlier run.
    """
    if after is None:
        x = _starting_point(noise, schedule, clean)
        previous = Latents(*map(torch.zeros_like, x))
    else:
        x = Latents(*map(torch.clone, after.latents))
        previous = Latents(*map(torch.clone, after.denoised))
    following = Latents(*map(torch.empty_like, x))
    denoised = Latents(*map(torch.empty_like, x))
    for index in range(0 if after is None else after.index + 1, schedule.steps):
        sigma, next_sigma = schedule.sigmas[index : index + 2]
        audio_sigma = schedule.audio_sigma(sigma)
        velocity = predict(x, sigma, audio_sigma)
        torch.add(x.video, velocity.video, alpha=sigma, out=denoised.video)
        torch.add(x.audio, velocity.audio, alpha=audio_sigma, out=denoised.audio)

        target = denoised
        if extrapolation := SAMPLERS[sampler](schedule.sigmas, index):
            target = Latents(
                torch.lerp(previous.video, denoised.video, 1 + extrapolation, out=following.video),
                torch.lerp(previous.audio, denoised.audio, 1 + extrapolation),
            )

        progress = 1 - next_sigma / sigma
        torch.lerp(x.video, target.video, progress, out=following.video)
        # Audio is scaled onto the video's schedule, takes the same step there, and is scaled back.
        torch.mul(x.audio, schedule.audio_carry(sigma), out=following.audio)
        following.audio.lerp_(target.audio * schedule.audio_carry(0), progress)
        following.audio.div_(schedule.audio_carry(next_sigma))
        yield Step(index, schedule.steps, following, denoised)
        x, following = following, x  # each pair of buffers takes turns
        previous, denoised = denoised, previous


def _starting_point(noise: Latents, schedule: Schedule, clean: Latents | None) -> Latents:
    video_sigma = audio_sigma = 1.0
    if schedule.scales_noise:
        video_sigma = schedule.sigmas[0]
        audio_sigma = schedule.audio_sigma(video_sigma)
    x = Latents(noise.video * video_sigma, noise.audio * audio_sigma)
    if clean is None:
        return x
    return Latents(x.video + (1 - video_sigma) * clean.video, x.audio + (1 - audio_sigma) * clean.audio)
