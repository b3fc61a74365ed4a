"""What a callback is given after each sampling step."""

from torch import Tensor

from ..geometry import ClipShape, Latents
from ..model.packing import tokens_to_latents, tokens_to_video
from .samplers import Step


class StepOutput:
    """One finished step. Samplers work on tokens, which are turned into latents only when a method is called."""

    def __init__(self, step: Step, shape: ClipShape) -> None:
        self.index = step.index
        self.total = step.total
        self._step = step
        self._shape = shape

    def latents(self) -> Latents:
        """Return a copy of the latents after the step."""
        return tokens_to_latents(*self._step.latents, self._shape)

    def preview(self) -> Tensor:
        """Return the model's estimate of the first latent frame, [1, 24, 1, h, w]."""
        frames, height, width = self._shape.latent_size
        first_frame = self._step.denoised.video.chunk(frames)[0]
        return tokens_to_video(first_frame, height, width)
