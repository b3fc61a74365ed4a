"""The audio VAE: a DAC-style encoder and a BigVGAN decoder. It is mono, so left and right travel as a batch of two.

Everything is float32: lower precision makes the sound audibly quieter.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import AudioVAEConfig
from ..geometry import AUDIO_HOP
from ..weights.loader import Weights

Layer = Callable[[Tensor], Tensor]  # [2, C, T] -> [2, C', T']
FILTER_TAPS = 12


def _conv(
    weights: Weights, inputs: int, outputs: int, kernel: int, *, dilation: int = 1, stride: int = 1, bias: bool = True
) -> Layer:
    return partial(
        F.conv1d,
        weight=weights.tensor("weight", outputs, inputs, kernel),
        bias=weights.tensor("bias", outputs) if bias else None,
        stride=stride,
        padding=(kernel - 1) * dilation // 2 if stride == 1 else math.ceil(stride / 2),
        dilation=dilation,
    )


def _chain(layers: Sequence[Layer]) -> Layer:
    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return run


def _residual(*layers: Layer) -> Layer:
    branch = _chain(layers)
    return lambda x: x + branch(x)


def _mean(branches: Sequence[Layer]) -> Layer:
    return lambda x: torch.stack([branch(x) for branch in branches]).mean(0)


def _snake(x: Tensor, frequency: Tensor, damping: Tensor) -> Tensor:
    return x + torch.sin(frequency * x).square() / (damping + 1e-9)


def _encoder_snake(weights: Weights, width: int) -> Layer:
    alpha = weights.tensor("alpha", 1, width, 1)
    return partial(_snake, frequency=alpha, damping=alpha)


class SmoothSnake:
    """The snake activation at twice the sample rate, between two low-pass filters, so that it does not alias."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.log_alpha, self.log_beta = weights.tensor("act.alpha", width), weights.tensor("act.beta", width)
        self.up = weights.tensor("upsample.filter", 1, 1, FILTER_TAPS)
        self.down = weights.tensor("downsample.lowpass.filter", 1, 1, FILTER_TAPS)

    def __call__(self, x: Tensor) -> Tensor:
        width, reach = x.shape[1], FILTER_TAPS // 2 - 1
        x = F.pad(x, (reach, reach), mode="replicate")
        x = 2 * F.conv_transpose1d(x, self.up.repeat(width, 1, 1), stride=2, groups=width)[..., 3 * reach : -3 * reach]
        x = _snake(x, self.log_alpha.exp()[:, None], self.log_beta.exp()[:, None])
        return F.conv1d(
            F.pad(x, (reach, reach + 1), mode="replicate"), self.down.repeat(width, 1, 1), stride=2, groups=width
        )


def _statistics(config: AudioVAEConfig, like: Tensor) -> Sequence[Tensor]:
    return torch.tensor((config.mean, config.std), device=like.device)[..., None].unbind()


class AudioDecoder:
    def __init__(self, config: AudioVAEConfig, weights: Weights) -> None:
        weights = weights.in_float32()
        decoder, width = weights.at("decoder"), config.decoder_width
        layers = [
            _conv(weights.at("dec_in_proj"), len(config.mean), config.trunk_width, 1),
            _conv(decoder.at("conv_pre"), config.trunk_width, width, 7),
        ]
        for stage, (stride, kernel) in enumerate(zip(config.decoder_strides, config.decoder_kernels, strict=True)):
            up, width, inputs = decoder.at(f"ups.{stage}.0"), width // 2, width
            weight, bias = up.tensor("weight", inputs, width, kernel), up.tensor("bias", width)
            layers.append(
                partial(F.conv_transpose1d, weight=weight, bias=bias, stride=stride, padding=(kernel - stride) // 2)
            )
            blocks = enumerate(
                zip(config.block_kernels, config.block_dilations, strict=True), stage * len(config.block_kernels)
            )
            layers.append(
                _mean([self._block(decoder.at(f"resblocks.{index}"), width, *sizes) for index, sizes in blocks])
            )
        layers += [
            SmoothSnake(decoder.at("activation_post"), width),
            _conv(decoder.at("conv_post"), width, 1, 7, bias=False),
        ]
        self.config, self.network = config, _chain(layers)

    @staticmethod
    def _block(weights: Weights, width: int, kernel: int, dilations: Sequence[int]) -> Layer:
        return _chain(
            [
                _residual(
                    SmoothSnake(weights.at(f"activations.{2 * index}"), width),
                    _conv(weights.at(f"convs1.{index}"), width, width, kernel, dilation=dilation),
                    SmoothSnake(weights.at(f"activations.{2 * index + 1}"), width),
                    _conv(weights.at(f"convs2.{index}"), width, width, kernel),
                )
                for index, dilation in enumerate(dilations)
            ]
        )

    def __call__(self, latents: Tensor) -> Tensor:
        """Normalised [1, 32, 2, A] -> [2, 800 A] in -1..1."""
        mean, std = _statistics(self.config, latents)
        return self.network(latents[0].transpose(0, 1) * std + mean)[:, 0].clamp(-1, 1)


def _layer_norm(weights: Weights, width: int) -> Layer:
    return partial(
        F.layer_norm,
        normalized_shape=(width,),
        weight=weights.tensor("weight", width),
        bias=weights.tensor("bias", width),
    )


class Bottleneck:
    """Narrows the encoder's trunk to the latent width with one causal attention block."""

    def __init__(self, config: AudioVAEConfig, weights: Weights) -> None:
        trunk, self.channels, self.heads = config.trunk_width, len(config.mean), config.heads
        channels, attention, mlp = self.channels, weights.at("attn"), weights.at("mlp")
        self.skip = _chain(
            [_layer_norm(weights.at("norm3"), trunk), weights.linear("proj", trunk, channels, bias=True)]
        )
        self.qkv = _chain([_layer_norm(weights.at("norm1"), trunk), attention.linear("qkv", trunk, 3 * trunk)])
        self.qkv_bias = [attention.tensor(name, trunk) for name in ("q_bias", "zero_k_bias", "v_bias")]
        self.out = attention.linear("proj", channels, channels, bias=True)
        self.mlp_norm = _chain([_layer_norm(weights.at("norm2"), channels), _layer_norm(mlp.at("norm"), channels)])
        self.gate, self.value = (mlp.linear(name, channels, 2 * channels, bias=True) for name in ("w0", "w1"))
        self.down = mlp.linear("w2", 2 * channels, channels, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        q, k, v = (self.qkv(x) + torch.cat(self.qkv_bias)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).mean(1)  # heads are averaged, not joined
        x = self.skip(x) + self.out(F.adaptive_avg_pool1d(attended, self.channels))
        h = self.mlp_norm(x)
        return (x + self.down(F.gelu(self.gate(h), approximate="tanh") * self.value(h))).transpose(1, 2)


class AudioEncoder:
    def __init__(self, config: AudioVAEConfig, weights: Weights) -> None:
        weights = weights.in_float32()
        encoder, width, stages = weights.at("encoder.block"), config.encoder_width, len(config.encoder_strides)
        layers = [_conv(encoder.at("0"), 1, width, 7)]
        for index, stride in enumerate(config.encoder_strides, 1):
            stage = encoder.at(f"{index}.block")
            layers += [self._unit(stage.at(f"{unit}.block"), width, dilation=3**unit) for unit in range(3)]
            layers += [
                _encoder_snake(stage.at("3"), width),
                _conv(stage.at("4"), width, 2 * width, 2 * stride, stride=stride),
            ]
            width *= 2
        layers += [
            _encoder_snake(encoder.at(str(stages + 1)), width),
            _conv(encoder.at(str(stages + 2)), width, config.trunk_width, 3),
            Bottleneck(config, weights.at("pre_block")),
            _conv(weights.at("mean_proj"), len(config.mean), len(config.mean), 1),
        ]
        self.config, self.network = config, _chain(layers)

    @staticmethod
    def _unit(weights: Weights, width: int, dilation: int) -> Layer:
        return _residual(
            _encoder_snake(weights.at("0"), width),
            _conv(weights.at("1"), width, width, 7, dilation=dilation),
            _encoder_snake(weights.at("2"), width),
            _conv(weights.at("3"), width, width, 1),
        )

    def __call__(self, waveform: Tensor) -> Tensor:
        """[2, N] at 32 kHz -> the posterior's mean, normalised, [1, 32, 2, ceil(N / 800)]."""
        mean, std = _statistics(self.config, waveform)
        latents = self.network(F.pad(waveform, (0, -waveform.shape[1] % AUDIO_HOP))[:, None])
        return ((latents - mean) / std).transpose(0, 1)[None]
