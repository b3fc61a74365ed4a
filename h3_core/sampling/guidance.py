"""Classifier-free guidance: steering each step away from a negative prompt."""

from dataclasses import dataclass

from ..errors import H3Error, finite_number
from ..geometry import Latents
from ..model.conditioning import Conditioning
from .samplers import Predict

MAX_CFG = 100.0  # as in ComfyUI's samplers


@dataclass(frozen=True)
class Guidance:
    """A negative prompt's conditioning and the guidance scale. At a `cfg` of 1 the negative prompt has no effect."""

    negative: Conditioning
    cfg: float

    def __post_init__(self) -> None:
        checked_cfg(self.cfg)


def checked_cfg(cfg: object) -> float:
    """Return the guidance scale as a float, or raise if it is out of range."""
    scale = finite_number("cfg", cfg)
    if not 0 <= scale <= MAX_CFG:
        raise H3Error(f"cfg is {scale:g}. Give a number from 0 to {MAX_CFG:g}; 1 turns guidance off.")
    return scale


def guided(positive: Predict, negative: Predict, cfg: float) -> Predict:
    """Combine two predictions as `negative + cfg × (positive − negative)`.

    ComfyUI combines the two estimates of the clean clip. That is the same, because both start from the same latents.
    """

    def predict(x: Latents, video_sigma: float, audio_sigma: float) -> Latents:
        # The first result is copied, since the second call overwrites it.
        wanted = [velocity.clone() for velocity in positive(x, video_sigma, audio_sigma)]
        unwanted = negative(x, video_sigma, audio_sigma)
        return Latents(wanted[0].lerp_(unwanted.video, 1 - cfg), wanted[1].lerp_(unwanted.audio, 1 - cfg))

    return predict
