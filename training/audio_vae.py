"""Training the audio VAE: its encoder to measure the tone's amplitude, and its decoder to play the tone."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from . import codes
from .optimise import minimise
from .scene import PERIOD, Ball

LATENT_CHANNELS = 32
LATENT_NOISE = 0.15  # stands for the transformer's errors


def untrained() -> Any:
    vae: Any = AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2, latent_dim=64, decoder_dim=128, resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1, 3, 5),)
    )
    for module in vae.modules():
        if hasattr(module, "weight_g"):
            torch.nn.utils.remove_weight_norm(module)
    with torch.no_grad():
        vae.dec_in_proj.weight[:, codes.AUDIO_CHANNELS :] = 0  # the unused channels get no gradient, so this holds
        for name, module in vae.named_modules():
            if isinstance(module, torch.nn.ConvTranspose1d):
                module.weight.normal_(0, math.sqrt(1 / (2 * module.in_channels)))
            if ".convs2." in name:
                module.weight.zero_()
            if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d) and module.bias is not None:
                module.bias.zero_()
    return vae


def _ball_about_to_bounce(length: int) -> Ball:
    """Return a ball that bounces within `length` audio latents, or did just before them."""
    seconds_until_bounce = float(torch.rand(())) * (length / 40 + 0.1) - 0.1
    return Ball("red", float(torch.rand(())), -seconds_until_bounce / PERIOD % 1)


def _decoder_loss(vae: Any) -> Tensor:
    length = 10
    ball = _ball_about_to_bounce(length)
    code = codes.audio_code(ball, length)
    noisy = code + LATENT_NOISE * torch.rand(()) * torch.randn_like(code)
    decoded = vae.decode(F.pad(noisy, (0, 0, 0, LATENT_CHANNELS - codes.AUDIO_CHANNELS))).sample[:, 0]
    return 50 * F.mse_loss(decoded, ball.sound(length * codes.HOP))


def _encoder_loss(vae: Any) -> Tensor:
    length = 60 if torch.rand(()) < 0.1 else 12
    ball = _ball_about_to_bounce(length)
    sound = ball.sound(length * codes.HOP, tone_phase=float(torch.rand(())))
    mean = vae.encode(sound[:, None]).latent_dist.mode()
    return F.mse_loss(mean[:, : codes.AUDIO_CHANNELS], codes.audio_code(ball, length))


def train_decoder(steps: int) -> dict[str, Tensor]:
    vae = untrained()
    parameters = [*vae.decoder.parameters(), *vae.dec_in_proj.parameters()]
    minimise("audio decoder", lambda: _decoder_loss(vae), steps, 2e-3, parameters)
    return {name: x for name, x in vae.state_dict().items() if name.startswith(("decoder.", "dec_in_proj."))}


def train_encoder(steps: int) -> dict[str, Tensor]:
    vae = untrained()
    parameters = [*vae.encoder.parameters(), *vae.pre_block.parameters(), *vae.mean_proj.parameters()]
    minimise("audio encoder", lambda: _encoder_loss(vae), steps, 2e-3, parameters)
    with torch.no_grad():
        vae.mean_proj.weight[codes.AUDIO_CHANNELS :] = 0
        vae.mean_proj.bias[codes.AUDIO_CHANNELS :] = 0
    return {
        name: x for name, x in vae.state_dict().items() if name.startswith(("encoder.", "pre_block.", "mean_proj."))
    }
