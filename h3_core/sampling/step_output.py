"""A look at a run between two steps. Samplers work on tokens, which become latents only for whoever asks."""

from torch import Tensor

from ..geometry import ClipShape, Latents
from ..model.packing import tokens_to_latents, tokens_to_video
from .samplers import Step


class StepOutput:
    def __init__(self, step: Step, shape: ClipShape) -> None:
        self.index, self.total, self._step, self._shape = step.index, step.total, step, shape

    def latents(self) -> Latents:
        return tokens_to_latents(*self._step.latents, self._shape)

    def preview(self) -> Tensor:
        """The model's estimate of the first latent frame, [1, 24, 1, h, w]."""
        frames, *size = self._shape.latent_size
        return tokens_to_video(self._step.denoised.video.chunk(frames)[0], *size)
