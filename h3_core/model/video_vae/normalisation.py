"""How pixels and latents are normalised on their way into the video VAE and out of it."""

import functools

import torch
from torch import Tensor

from ...architecture import VideoVAEConfig

PIXEL_MEAN = (0.485, 0.456, 0.406)  # ImageNet's
PIXEL_STD = (0.229, 0.224, 0.225)
POSTERIOR_SEED = 42


def normalised(x: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    """Normalise [..., C, T, H, W] by each channel's statistics, in float32."""
    return (x - _per_channel(mean, x.device)) / _per_channel(std, x.device)


def denormalised(x: Tensor, mean: tuple[float, ...], std: tuple[float, ...], out: Tensor | None = None) -> Tensor:
    """Undo `normalised`, in float32. The result is rounded once if `out` is narrower."""
    return torch.addcmul(_per_channel(mean, x.device), x, _per_channel(std, x.device), out=out)


@functools.cache  # an upload waits for all the work that is queued on the device
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1, 1)


def sample_posterior(config: VideoVAEConfig, moments: Tensor) -> Tensor:
    """Draw normalised latents [1, 24, T, h, w] from [48, T, h, w] on the host, with the official seed and rounding."""
    mean, log_variance = moments.chunk(2)
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(POSTERIOR_SEED))
    latents = (mean + torch.exp(log_variance.clamp(-30, 20) / 2) * noise).half().float()
    return normalised(latents, config.mean, config.std)[None]


def posterior_mean(config: VideoVAEConfig, moments: Tensor) -> Tensor:
    """Return the normalised mean instead, as ComfyUI's VAE does."""
    return normalised(moments.chunk(2)[0], config.mean, config.std)[None]
