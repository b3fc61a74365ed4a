"""How close two clips are, and how close they must be when only rounding should separate them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..clip import Clip

MIN_SSIM = 0.97
MIN_SPECTRUM_COSINE = 0.80
LOUDNESS_RATIOS = (0.5, 2.0)
# Relative, for the demo model. Pictures and sound can survive a misrouted shard; these bounds do not.
MAX_LATENT_ERROR = {"float32": 1e-4, "bfloat16": 0.05}


@dataclass(frozen=True)
class Likeness:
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
    """The latent error is that of the worse stream: audio is too few rows to show in a joint figure."""
    errors = torch.stack(
        [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(clip.latents, reference.latents, strict=True)]
    )
    loudness = clip.audio.norm() / reference.audio.norm()
    return Likeness(
        float(errors.max()),
        ssim(clip.video, reference.video),
        spectrum_cosine(clip.audio, reference.audio),
        float(loudness),
    )


def ssim(a: Tensor, b: Tensor) -> float:
    """Structural similarity of [T, H, W, 3] in 0..1, with a Gaussian window, averaged over frames and channels."""
    window = torch.exp(-((torch.arange(11) - 5) ** 2) / (2 * 1.5**2))
    window /= window.sum()

    def of_frame(x: Tensor, y: Tensor) -> Tensor:
        terms = torch.cat((x, y, x * x, y * y, x * y), dim=-1).permute(2, 0, 1)[None]
        for shape in ((11, 1), (1, 11)):
            terms = F.conv2d(terms, window.view(shape).expand(15, 1, *shape), groups=15)
        mean_x, mean_y, xx, yy, xy = terms[0].chunk(5)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        return (
            (2 * product + 0.01**2)
            * (2 * (xy - product) + 0.03**2)
            / ((squares + 0.01**2) * (xx + yy - squares + 0.03**2))
        ).mean()

    return float(torch.stack([of_frame(x, y) for x, y in zip(a, b, strict=True)]).mean())


def spectrum_cosine(a: Tensor, b: Tensor) -> float:
    """Between the short-time magnitude spectra of [2, N]."""
    first, second = (
        torch.stft(x, 1024, 256, window=torch.hann_window(1024), return_complex=True).abs().flatten() for x in (a, b)
    )
    return float(F.cosine_similarity(first, second, dim=0))
