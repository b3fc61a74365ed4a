"""Training the video VAE: its encoder to give the scene's codes, and its decoder to draw the scene from them."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor

from . import codes
from .optimise import minimise
from .scene import Ball

PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1, 1)
PIXEL_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1, 1)
LATENT_CHANNELS = 24
DECODER_HEADS = 2
LATENT_NOISE = 0.3  # stands for the transformer's errors
FRAME_SIZES = [(64, 64), (96, 64), (128, 96), (128, 96), (192, 128), (256, 160), (320, 192), (320, 192), (352, 192)]
TILE = 256


def untrained() -> Any:
    vae: Any = AutoencoderKLMiniMaxH3(
        block_out_channels=(4, 8, 16, 32, 32, 32),
        layers_per_block=1,
        norm_num_groups=1,
        decoder_num_layers=2,
        decoder_num_attention_heads=DECODER_HEADS,
        decoder_ffn_mult=2,
    )
    with torch.no_grad():
        vae.post_quant_conv.weight[:, codes.VIDEO_CHANNELS :] = 0  # the unused channels get no gradient, so this holds
        vae.decoder.proj_out.weight.mul_(0.1)
        for block in vae.decoder.transformer_blocks:
            block.scale1.fill_(0.5)
            block.scale2.fill_(1.0)
        for level in vae.encoder.down_blocks:
            level.resnets[0].conv2.weight.zero_()
    return vae


def _random_size() -> tuple[int, int]:
    return FRAME_SIZES[int(torch.randint(len(FRAME_SIZES), ()))]


def _window(length: int, centre: float, longest: int) -> slice:
    """Choose up to `longest` of `length` latents, mostly around `centre`, which is in pixels."""
    start = round(centre / codes.CELL - longest / 2 + longest / 2 * float(torch.randn(())))
    start = max(0, min(start, length - longest))
    return slice(start, min(length, start + longest))


def _in_pixels(window: slice) -> slice:
    return slice(window.start * codes.CELL, window.stop * codes.CELL)


def _decoder_loss(vae: Any) -> Tensor:
    width, height = _random_size()
    ball = Ball.random()
    latent_frames = 5 if torch.rand(()) < 0.1 else 7
    code = codes.video_code(ball, width, height, latent_frames)
    frames = codes.frames_of(latent_frames)
    if latent_frames == 5:  # a still is decoded from five copies of its latent frame
        code, frames = code[:, :1].expand_as(code), frames[:1].expand_as(frames)
    x, _ = ball.centre(width, height, frames[0])
    columns = _window(width // codes.CELL, x, TILE // codes.CELL if torch.rand(()) < 0.3 else 8)
    code = code[..., columns]
    noise = LATENT_NOISE * torch.rand(()) * torch.randn_like(code)
    latents = F.pad(code * (0.85 + 0.25 * torch.rand(())) + noise, (0,) * 7 + (LATENT_CHANNELS - len(code),))
    decoded = vae.decoder(vae.post_quant_conv(latents[None]))[0]
    # One frame of each latent frame's four is enough for a step, and drawing is what takes the time.
    chosen = 4 * torch.arange(latent_frames) + torch.randint(4, (latent_frames,))
    decoded = decoded[:, chosen] * PIXEL_STD + PIXEL_MEAN
    wanted = ball.video(width, height, frames.flatten()[chosen])[..., _in_pixels(columns)]
    # Frames are clamped, so overshooting black or a full colour costs nothing. That gives the ball a sharp edge.
    free = ((wanted == 0) & (decoded < 0)) | ((wanted == 1) & (decoded > 1))
    return 10 * ((decoded - wanted) * ~free).square().mean()


def _encoder_loss(vae: Any) -> Tensor:
    width, height = _random_size()
    ball = Ball.random()
    # The encoder is causal, so a single picture stands for the start of every chunk. It is cheap enough to see whole.
    latent_frames = (1, 1, 2, 2, 3)[int(torch.randint(5, ()))]
    longest = TILE // codes.CELL if latent_frames == 1 else 5
    frames = torch.arange(4 * latent_frames - 3)
    x, y = ball.centre(width, height, frames)
    rows, columns = _window(height // codes.CELL, float(y[-1]), longest), _window(width // codes.CELL, x, longest)
    pixels = ball.video(width, height, frames)[..., _in_pixels(rows), _in_pixels(columns)]
    if torch.rand(()) < 0.5:  # as in a compressed file
        pixels = (pixels + 0.02 * torch.randn_like(pixels)).clamp(0, 1)
    moments = vae.quant_conv(vae.encoder(((pixels - PIXEL_MEAN) / PIXEL_STD)[None]))[0]
    return F.mse_loss(
        moments[: codes.VIDEO_CHANNELS], codes.video_code(ball, width, height, latent_frames)[..., rows, columns]
    )


def train_decoder(steps: int) -> dict[str, Tensor]:
    vae = untrained()
    matrices = [x for x in vae.decoder.transformer_blocks.parameters() if x.ndim == 2]
    parameters = [*vae.decoder.parameters(), *vae.post_quant_conv.parameters()]
    minimise("video decoder", lambda: _decoder_loss(vae), steps, 5e-3, parameters, matrices, accumulate=2)
    return {name: x for name, x in vae.state_dict().items() if name.startswith(("decoder.", "post_quant_conv."))}


def train_encoder(steps: int) -> dict[str, Tensor]:
    vae = untrained()
    parameters = [*vae.encoder.parameters(), *vae.quant_conv.parameters()]
    matrices = [x for x in vae.encoder.parameters() if x.ndim == 5]
    minimise("video encoder", lambda: _encoder_loss(vae), steps, 2e-3, parameters, matrices, accumulate=2)
    with torch.no_grad():  # the unused channels are zero, and the posterior has next to no variance
        vae.quant_conv.weight[codes.VIDEO_CHANNELS :] = 0
        vae.quant_conv.bias[codes.VIDEO_CHANNELS :] = 0
        vae.quant_conv.bias[LATENT_CHANNELS:] = -20
    return {name: x for name, x in vae.state_dict().items() if name.startswith(("encoder.", "quant_conv."))}
