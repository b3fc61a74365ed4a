"""The video VAE's decoder: a transformer over the latents of one tile."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeGuard

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...architecture import PUBLISHED_DIT, VideoVAEConfig, rope_frequencies
from ...geometry import FRAMES_PER_LATENT, PIXELS_PER_LATENT
from ...ops import registry
from ...ops.linear import DenseLinear, Linear
from ...ops.reference import REFERENCE_OPS, Ops
from ...ops.rope import RoPE
from ...runtime.devices import Device
from ...weights.loader import Weights
from ...weights.offload import OffloadedBlocks
from ...weights.quant.int8 import Int8Linear
from ..feed_forward import FeedForward
from ..norm import RMSNorm
from .attention import TileAttention, exact_attention
from .normalisation import PIXEL_MEAN, PIXEL_STD, denormalised


class DecoderBlock:
    """A pre-norm block with a learned scale on each residual branch. As in ComfyUI, it runs in one precision."""

    def __init__(self, config: VideoVAEConfig, weights: Weights) -> None:
        width = config.decoder_width
        self.eps = config.decoder_eps
        self.norm1 = RMSNorm(weights.at("norm1"), width, self.eps)
        self.qkv = weights.qkv("attn.to_qkv", width, width // config.head_dim, config.head_dim, bias=True)
        self.out = weights.linear("attn.to_out", width, width, bias=True)
        self.scale1 = weights.tensor("scale1", width)
        self.norm2 = RMSNorm(weights.at("norm2"), width, self.eps)
        self.mlp = FeedForward(
            weights.gate_and_value("ff.w1", width, config.decoder_ffn, bias=True),
            weights.linear("ff.w2", config.decoder_ffn, width, bias=True),
        )
        self.scale2 = weights.tensor("scale2", width)

    def __call__(self, x: Tensor, tiles: int, rope: RoPE, ones: Tensor, ops: Ops, attention: TileAttention) -> Tensor:
        """Run the block on `x` [tiles × tokens, width], which it may overwrite. `ones` is QK-norm's weight."""
        q, k, v = self.qkv.parts.split(_project_normed(self.qkv.layer, self.norm1, x))
        ops.rms_rope_(q, k, ones, ones, self.eps, rope)
        q, k, v = (part.unflatten(0, (tiles, -1)).transpose(1, 2) for part in (q, k, v))
        h = attention(q, k, v).transpose(1, 2).reshape(len(x), -1)
        del q, k, v
        if _folds(self.out):
            x = self.out.int8_linear(h, residual=x, residual_scale=self.scale1)
        else:
            x.addcmul_(self.out(h), self.scale1)
        h = _project_normed(self.mlp.fc1, self.norm2, x)
        if _folds(self.mlp.fc2):
            return self.mlp.fc2.int8_linear(h, input_act="swiglu", residual=x, residual_scale=self.scale2)
        return x.addcmul_(self.mlp.project_down(h, ops), self.scale2)


def _folds(layer: Linear) -> TypeGuard[Int8Linear]:
    """Tell whether the layer's int8 kernel can normalise its input and add its residual, with no pass of their own."""
    return isinstance(layer, Int8Linear) and layer.folds_norm_and_residual


def _project_normed(layer: Linear, norm: RMSNorm, x: Tensor) -> Tensor:
    if _folds(layer):
        return layer.int8_linear(x, input_act="rms_norm", input_act_weight=norm.weight, input_act_eps=norm.eps)
    return layer(norm(x))


def offloaded_decoder_blocks(config: VideoVAEConfig, weights: Weights) -> OffloadedBlocks[DecoderBlock]:
    blocks = weights.at("decoder.transformer_blocks")
    return OffloadedBlocks(blocks, config.decoder_blocks, partial(DecoderBlock, config))


def choose_decoder_ops(device: Device, dtype: torch.dtype, config: VideoVAEConfig) -> Ops:
    """Choose among the DiT's fused kernels, each tried at the decoder's widths."""
    widths = replace(
        PUBLISHED_DIT,
        heads=config.decoder_width // config.head_dim,
        head_dim=config.head_dim,
        ffn=config.decoder_ffn,
        rope_frequencies=_frequencies(config),
    )
    return registry.choose(device, dtype, widths, only=("rms_rope_", "swiglu")).ops


def _frequencies(config: VideoVAEConfig) -> tuple[float, ...]:
    """Return RoPE's frequencies for one axis. The rotated channels are pairs, shared among three axes."""
    return rope_frequencies(int(config.head_dim * config.rope_share) // 6, config.rope_theta)


class VideoDecoder:
    def __init__(
        self, config: VideoVAEConfig, weights: Weights, blocks: OffloadedBlocks[DecoderBlock], ops: Ops = REFERENCE_OPS
    ) -> None:
        self.config = config
        self.dtype = weights.dtype
        self.blocks = blocks
        self.ops = ops
        channels = len(config.mean)
        width = config.decoder_width
        exact = weights.in_float32()
        self.post_quant = DenseLinear(
            exact.tensor("post_quant_conv.weight", channels, channels, 1, 1, 1).view(channels, channels),
            exact.tensor("post_quant_conv.bias", channels),
        )
        self.embed = exact.linear("decoder.x_embedder", channels, width, bias=True)
        self.registers = weights.tensor("decoder.register_tokens", 1, config.registers, width)
        self.norm_weight = weights.tensor("decoder.norm_out.weight", width)
        self.norm_bias = weights.tensor("decoder.norm_out.bias", width)
        self.out = weights.linear("decoder.proj_out", width, 3 * FRAMES_PER_LATENT * PIXELS_PER_LATENT**2, bias=True)

    def __call__(self, latents: Tensor, attention: TileAttention = exact_attention) -> Tensor:
        """Decode normalised [tiles, 24, T, h, w] to pixels [tiles, 3, 4 T, 16 h, 16 w], in 0..1 but not clamped."""
        tiles, _, frames, height, width = latents.shape
        x = self._embed(latents)
        rope = _tile_rope(self.config, (frames, height, width), x.device, self.dtype)
        rope = RoPE(rope.freqs_cis.repeat(tiles, 1, 1, 1, 1))
        ones = x.new_ones(self.config.head_dim)
        for index in self.blocks.prefetched():
            x = self.blocks[index](x, tiles, rope, ones, self.ops, attention)

        patches = x.unflatten(0, (tiles, -1))[:, : frames * height * width].flatten(0, 1)
        patches = F.layer_norm(patches, x.shape[1:], self.norm_weight, self.norm_bias, self.config.decoder_eps)
        patch = {"f": FRAMES_PER_LATENT, "p": PIXELS_PER_LATENT, "q": PIXELS_PER_LATENT}
        pattern = "(n t h w) (c f p q) -> n c (t f) (h p) (w q)"
        pixels = rearrange(self.out(patches), pattern, n=tiles, h=height, w=width, **patch)
        return denormalised(pixels, PIXEL_MEAN, PIXEL_STD, out=pixels)

    def _embed(self, latents: Tensor) -> Tensor:
        """Return [tiles × tokens, width]. Each tile has its patches, the registers, and a class token of zeros."""
        tiles = len(latents)
        rows = rearrange(denormalised(latents, self.config.mean, self.config.std), "n c t h w -> (n t h w) c")
        patches = self.embed(self.post_quant(rows)).to(self.dtype).unflatten(0, (tiles, -1))
        class_token = torch.zeros_like(patches[:, :1])
        return torch.cat((patches, self.registers.expand(tiles, -1, -1), class_token), dim=1).flatten(0, 1)


@lru_cache(1)  # all tiles of a clip have one size, and an upload waits for the work that is queued on the device
def _tile_rope(config: VideoVAEConfig, sides: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> RoPE:
    """Return the rotations of one tile. Patch centres span -1..1 along each axis, and other tokens sit at 0."""
    centres = torch.cartesian_prod(*((2 * torch.arange(side) + 1) / side - 1 for side in sides))
    positions = 2 * math.pi * F.pad(centres, (0, 0, 0, config.registers + 1))
    return RoPE.of(positions, torch.tensor(_frequencies(config)), device, dtype)
