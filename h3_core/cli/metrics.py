"""Measuring how close two clips are, with the bounds for clips that should differ only by rounding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..clip import Clip
from ..geometry import Latents

MIN_SSIM = 0.97
MIN_SPECTRUM_COSINE = 0.80
LOUDNESS_RATIOS = (0.5, 2.0)
# The relative error that the demo's random twin may show. A misrouted shard can pass the bounds above, but not this.
MAX_LATENT_ERROR = {"float32": 1e-4, "bfloat16": 0.05}


@dataclass(frozen=True)
class Likeness:
    """How close a clip is to a reference clip."""

    latent_error: float
    ssim: float
    spectrum_cosine: float
    loudness_ratio: float

    def passes(self, dtype: str) -> bool:
        return (
            self.latent_error <= MAX_LATENT_ERROR[dtype]
            and self.ssim >= MIN_SSIM
            and self.spectrum_cosine >= MIN_SPECTRUM_COSINE
            and LOUDNESS_RATIOS[0] <= self.loudness_ratio <= LOUDNESS_RATIOS[1]
        )


def compare(clip: Clip, reference: Clip) -> Likeness:
    loudness = clip.audio.norm() / reference.audio.norm()
    return Likeness(
        latent_error(clip.latents, reference.latents),
        ssim(clip.video, reference.video),
        spectrum_cosine(clip.audio, reference.audio),
        float(loudness),
    )


def latent_error(latents: Latents, reference: Latents) -> float:
    """Return the relative error of the worse stream. Audio has too few tokens to show in a joint figure."""
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(latents, reference, strict=True)]
    return float(torch.stack(errors).max())


def ssim(a: Tensor, b: Tensor) -> float:
    """Return the structural similarity of two videos, [T, H, W, 3] in 0..1, averaged over frames and channels."""
    window = torch.exp(-((torch.arange(11) - 5) ** 2) / (2 * 1.5**2))  # the usual Gaussian: 11 wide, sigma 1.5
    window /= window.sum()

    def of_frame(x: Tensor, y: Tensor) -> Tensor:
        # Five statistics of three channels are blurred at once, down and then across.
        terms = torch.cat((x, y, x * x, y * y, x * y), dim=-1).permute(2, 0, 1)[None]
        for shape in ((11, 1), (1, 11)):
            terms = F.conv2d(terms, window.view(shape).expand(15, 1, *shape), groups=15)
        mean_x, mean_y, mean_xx, mean_yy, mean_xy = terms[0].chunk(5)
        squared_means = mean_x**2 + mean_y**2
        covariance = mean_xy - mean_x * mean_y
        variances = mean_xx + mean_yy - squared_means
        numerator = (2 * mean_x * mean_y + 0.01**2) * (2 * covariance + 0.03**2)
        denominator = (squared_means + 0.01**2) * (variances + 0.03**2)
        return (numerator / denominator).mean()

    return float(torch.stack([of_frame(x, y) for x, y in zip(a, b, strict=True)]).mean())


def spectrum_cosine(a: Tensor, b: Tensor) -> float:
    """Return the cosine similarity between the short-time magnitude spectra of two waveforms, [2, N]."""
    first, second = (
        torch.stft(x, 1024, 256, window=torch.hann_window(1024), return_complex=True).abs().flatten() for x in (a, b)
    )
    return float(F.cosine_similarity(first, second, dim=0))
