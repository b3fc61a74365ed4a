"""The video VAE's two networks, each over one tile: a causal convolutional encoder and a transformer decoder."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..architecture import VideoVAEConfig, rope_frequencies
from ..geometry import PIXELS_PER_LATENT
from ..ops.linear import DenseLinear
from ..ops.reference import REFERENCE_OPS
from ..ops.rope import RoPE
from ..weights.loader import Weights
from ..weights.offload import OffloadedBlocks
from .feed_forward import FeedForward
from .norm import RMSNorm

FRAMES_PER_LATENT = 4
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
POSTERIOR_SEED = 42


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return torch.tensor(values, device=like.device).view(-1, 1, 1, 1)


class CausalConv:
    """Pads with zeros before the first frame and by reflection at the edges. Takes [C, T, H, W]."""

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, kernel: int = 3, time_stride: int = 1, stride: int = 1
    ) -> None:
        self.weight = weights.tensor("weight", outputs, inputs, kernel, kernel, kernel)
        self.bias = weights.tensor("bias", outputs)
        self.stride, self.history = (time_stride, stride, stride), kernel - 1
        self.edges = (kernel // 2 if stride == 1 else 0, kernel // 2) * 2

    def __call__(self, x: Tensor) -> Tensor:
        x = F.pad(x, self.edges, mode="reflect")
        if x.shape[1] == 1:  # a still picture meets only the kernel's last frame
            return F.conv2d(x[None, :, 0], self.weight[:, :, -1], self.bias, self.stride[1:])[0, :, None]
        return F.conv3d(F.pad(x, (0, 0, 0, 0, self.history, 0))[None], self.weight, self.bias, self.stride)[0]


class FrameNorm:
    """Group normalisation of each frame alone, then SiLU."""

    def __init__(self, config: VideoVAEConfig, weights: Weights, width: int) -> None:
        self.config, self.weight, self.bias = config, weights.tensor("weight", width), weights.tensor("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        frames = F.group_norm(
            x.transpose(0, 1), self.config.norm_groups, self.weight, self.bias, self.config.encoder_eps
        )
        return F.silu(frames, inplace=True).transpose(0, 1)


class ResidualBlock:
    def __init__(self, config: VideoVAEConfig, weights: Weights, inputs: int, width: int) -> None:
        self.norm1, self.conv1 = (
            FrameNorm(config, weights.at("norm1"), inputs),
            CausalConv(weights.at("conv1"), inputs, width),
        )
        self.norm2, self.conv2 = (
            FrameNorm(config, weights.at("norm2"), width),
            CausalConv(weights.at("conv2"), width, width),
        )
        self.shortcut = CausalConv(weights.at("nin_shortcut"), inputs, width, kernel=1) if inputs != width else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(self.norm2(self.conv1(self.norm1(x)))).add_(x if self.shortcut is None else self.shortcut(x))


class VideoEncoder:
    def __init__(self, config: VideoVAEConfig, weights: Weights) -> None:
        weights = weights.in_float32()
        encoder, inputs, moments = weights.at("encoder"), config.widths[0], 2 * len(config.mean)
        self.layers: list[CausalConv | ResidualBlock | FrameNorm] = [CausalConv(encoder.at("conv_in"), 3, inputs)]
        for level, (width, *strides) in enumerate(
            zip(config.widths, config.time_strides, config.space_strides, strict=True)
        ):
            for index in range(config.blocks_per_level):
                self.layers.append(ResidualBlock(config, encoder.at(f"down.{level}.block.{index}"), inputs, width))
                inputs = width
            if max(strides) > 1:
                self.layers.append(CausalConv(encoder.at(f"down.{level}.downsample.conv"), width, width, 3, *strides))
        self.layers += [
            FrameNorm(config, encoder.at("norm_out"), inputs),
            CausalConv(encoder.at("conv_out"), inputs, moments),
            CausalConv(weights.at("quant_conv"), moments, moments, kernel=1),
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [3, T, H, W] -> the posterior's mean and log-variance, [48, ceil(T / 4), H / 16, W / 16]."""
        x = (pixels / 255 - _per_channel(PIXEL_MEAN, pixels)) / _per_channel(PIXEL_STD, pixels)
        for layer in self.layers:
            x = layer(x)
        return x


def sample_posterior(config: VideoVAEConfig, moments: Tensor) -> Tensor:
    """[48, T, h, w] on the host -> normalised latents [1, 24, T, h, w], drawn and rounded the official way."""
    mean, log_variance = moments.chunk(2)
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(POSTERIOR_SEED))
    latents = (mean + torch.exp(log_variance.clamp(-30, 20) / 2) * noise).half().float()
    return ((latents - _per_channel(config.mean, latents)) / _per_channel(config.std, latents))[None]


class DecoderBlock:
    """The residual stream and the norms are float32; only the projections and attention use the lower precision."""

    def __init__(self, config: VideoVAEConfig, weights: Weights) -> None:
        width, exact = config.decoder_width, weights.in_float32()
        self.eps, self.dtype = config.decoder_eps, weights.dtype
        self.norm1, self.scale1 = RMSNorm(exact.at("norm1"), width, self.eps), exact.tensor("scale1", width)
        self.qkv = weights.qkv("attn.to_qkv", width, width // config.head_dim, config.head_dim, bias=True)
        self.out = weights.linear("attn.to_out", width, width, bias=True)
        self.norm2, self.scale2 = RMSNorm(exact.at("norm2"), width, self.eps), exact.tensor("scale2", width)
        self.mlp = FeedForward(
            weights.gate_and_value("ff.w1", width, config.decoder_ffn, bias=True),
            weights.linear("ff.w2", config.decoder_ffn, width, bias=True),
        )

    def update_(self, x: Tensor, rope: RoPE) -> None:
        """`x` [tiles, tokens, width], in place."""
        rows = x.flatten(0, 1)
        q, k, v = (h.unflatten(0, x.shape[:2]) for h in self.qkv(self.norm1(rows).to(self.dtype)))
        q, k = (rope.rotate_(F.rms_norm(h.float(), h.shape[-1:], eps=self.eps).to(self.dtype)) for h in (q, k))
        h = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
        rows.addcmul_(self.out(h.reshape(len(rows), -1)), self.scale1)
        del q, k, v
        h = self.norm2(rows).to(self.dtype)
        rows.addcmul_(self.mlp(h, REFERENCE_OPS), self.scale2)


def offloaded_decoder_blocks(config: VideoVAEConfig, weights: Weights) -> OffloadedBlocks[DecoderBlock]:
    return OffloadedBlocks(
        weights.at("decoder.transformer_blocks"), config.decoder_blocks, partial(DecoderBlock, config)
    )


class VideoDecoder:
    def __init__(self, config: VideoVAEConfig, weights: Weights, blocks: OffloadedBlocks[DecoderBlock]) -> None:
        self.config, self.dtype = config, weights.dtype
        channels, width, exact = len(config.mean), config.decoder_width, weights.in_float32()
        self.mix = DenseLinear(
            exact.tensor("post_quant_conv.weight", channels, channels, 1, 1, 1).view(channels, channels),
            exact.tensor("post_quant_conv.bias", channels),
        )
        self.embed = exact.linear("decoder.x_embedder", channels, width, bias=True)
        self.registers = exact.tensor("decoder.register_tokens", 1, config.registers, width)[0]
        self.blocks = blocks
        self.norm = exact.tensor("decoder.norm_out.weight", width), exact.tensor("decoder.norm_out.bias", width)
        self.out = weights.linear("decoder.proj_out", width, 3 * FRAMES_PER_LATENT * PIXELS_PER_LATENT**2, bias=True)

    def __call__(self, latents: Tensor) -> Tensor:
        """Normalised [tiles, 24, T, h, w] -> pixels [tiles, 3, 4 T, 16 h, 16 w], in 0..1 but not yet clamped."""
        config, (tiles, _, frames, height, width) = self.config, latents.shape
        latents = latents * _per_channel(config.std, latents) + _per_channel(config.mean, latents)
        x = self.embed(self.mix(rearrange(latents, "n c t h w -> (n t h w) c"))).unflatten(0, (tiles, -1))
        patches = x.shape[1]
        # The last is a class token, always zero.
        x = torch.cat((x, self.registers.expand(tiles, -1, -1), torch.zeros_like(x[:, :1])), dim=1)

        # Patch centres span -1..1 along each axis; the extra tokens sit at the origin.
        centres = torch.cartesian_prod(*((2 * torch.arange(side) + 1) / side - 1 for side in (frames, height, width)))
        frequencies = torch.tensor(rope_frequencies(int(config.head_dim * config.rope_share) // 6, config.rope_theta))
        positions = 2 * math.pi * F.pad(centres, (0, 0, 0, x.shape[1] - patches))
        rope = RoPE.of(positions, frequencies, x.device, self.dtype)
        for index in self.blocks.prefetched():
            self.blocks[index].update_(x, rope)

        x = F.layer_norm(x[:, :patches].flatten(0, 1), x.shape[-1:], *self.norm, config.decoder_eps)
        pixels = rearrange(
            self.out(x.to(self.dtype)),
            "(n t h w) (c f p q) -> n c (t f) (h p) (w q)",
            n=tiles,
            h=height,
            w=width,
            c=3,
            f=FRAMES_PER_LATENT,
            p=PIXELS_PER_LATENT,
        )
        return (pixels * _per_channel(PIXEL_STD, pixels) + _per_channel(PIXEL_MEAN, pixels)).to(self.dtype)
