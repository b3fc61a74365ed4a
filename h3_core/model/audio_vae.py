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
    """Apply the periodic Snake activation, `x + sin²(αx) / β`."""
    return x + torch.sin(frequency * x).square() / (damping + 1e-9)


def _encoder_snake(weights: Weights, width: int) -> Layer:
    alpha = weights.tensor("alpha", 1, width, 1)
    return partial(_snake, frequency=alpha, damping=alpha)


class SmoothSnake:
    """The Snake activation, applied at twice the sample rate between two low-pass filters so that it does not alias."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.log_alpha = weights.tensor("act.alpha", width)
        self.log_beta = weights.tensor("act.beta", width)
        self.up = weights.tensor("upsample.filter", 1, 1, FILTER_TAPS)
        self.down = weights.tensor("downsample.lowpass.filter", 1, 1, FILTER_TAPS)

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        pad = FILTER_TAPS // 2 - 1
        x = F.pad(x, (pad, pad), mode="replicate")
        x = F.conv_transpose1d(x, self.up.repeat(width, 1, 1), stride=2, groups=width)
        x = 2 * x[..., 3 * pad : -3 * pad]  # cuts off the doubled padding and the filter's overhang
        x = _snake(x, self.log_alpha.exp()[:, None], self.log_beta.exp()[:, None])
        x = F.pad(x, (pad, pad + 1), mode="replicate")
        return F.conv1d(x, self.down.repeat(width, 1, 1), stride=2, groups=width)


def _latent_statistics(config: AudioVAEConfig, device: torch.device) -> Sequence[Tensor]:
    """Return the latent channels' mean and standard deviation, each [C, 1]."""
    return torch.tensor((config.mean, config.std), device=device)[..., None].unbind()


def decoder_reach(config: AudioVAEConfig) -> int:
    """Return a bound on how many audio latents away, in either direction, a latent still affects the waveform."""
    snake = FILTER_TAPS // 2  # its two filters each reach half their length, at twice the rate
    widest_block = max(
        sum(2 * snake + (kernel // 2) * (dilation + 1) for dilation in dilations)
        for kernel, dilations in zip(config.block_kernels, config.block_dilations, strict=True)
    )
    reach = 3.0  # of the first convolution
    rate = 1  # samples for each latent
    for stride, kernel in zip(config.decoder_strides, config.decoder_kernels, strict=True):
        rate *= stride
        reach += (kernel + widest_block) / rate
    return math.ceil(reach + (snake + 3) / rate)


class AudioDecoder:
    """Turns audio latents into a waveform. Each stage upsamples, halves the width and averages residual blocks."""

    def __init__(self, config: AudioVAEConfig, weights: Weights) -> None:
        weights = weights.in_float32()
        decoder = weights.at("decoder")
        width = config.decoder_width
        layers = [
            _conv(weights.at("dec_in_proj"), len(config.mean), config.trunk_width, 1),
            _conv(decoder.at("conv_pre"), config.trunk_width, width, 7),
        ]
        block_sizes = list(zip(config.block_kernels, config.block_dilations, strict=True))
        for stage, (stride, kernel) in enumerate(zip(config.decoder_strides, config.decoder_kernels, strict=True)):
            layers.append(self._upsample(decoder.at(f"ups.{stage}.0"), width, kernel, stride))
            width //= 2
            blocks = [
                self._block(decoder.at(f"resblocks.{index}"), width, block_kernel, dilations)
                for index, (block_kernel, dilations) in enumerate(block_sizes, start=stage * len(block_sizes))
            ]
            layers.append(_mean(blocks))
        layers += [
            SmoothSnake(decoder.at("activation_post"), width),
            _conv(decoder.at("conv_post"), width, 1, 7, bias=False),
        ]
        self.config = config
        self.network = _chain(layers)

    @staticmethod
    def _upsample(weights: Weights, width: int, kernel: int, stride: int) -> Layer:
        return partial(
            F.conv_transpose1d,
            weight=weights.tensor("weight", width, width // 2, kernel),
            bias=weights.tensor("bias", width // 2),
            stride=stride,
            padding=(kernel - stride) // 2,
        )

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
        """Decode normalised latents [1, 32, 2, A] to a waveform [2, 800 A] in -1..1."""
        mean, std = _latent_statistics(self.config, latents.device)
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
        trunk = config.trunk_width
        channels = len(config.mean)
        attention = weights.at("attn")
        mlp = weights.at("mlp")
        self.channels = channels
        self.heads = config.heads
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
        qkv = self.qkv(x) + torch.cat(self.qkv_bias)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each [2, heads, T, head_dim]
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).mean(1)  # heads are averaged, not joined
        x = self.skip(x) + self.out(F.adaptive_avg_pool1d(attended, self.channels))
        h = self.mlp_norm(x)
        return (x + self.down(F.gelu(self.gate(h), approximate="tanh") * self.value(h))).transpose(1, 2)


class AudioEncoder:
    """Turns a waveform into audio latents. Each stage has three residual units, downsamples and doubles the width."""

    def __init__(self, config: AudioVAEConfig, weights: Weights) -> None:
        weights = weights.in_float32()
        encoder = weights.at("encoder.block")
        width = config.encoder_width
        stages = len(config.encoder_strides)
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
        self.config = config
        self.network = _chain(layers)

    @staticmethod
    def _unit(weights: Weights, width: int, dilation: int) -> Layer:
        return _residual(
            _encoder_snake(weights.at("0"), width),
            _conv(weights.at("1"), width, width, 7, dilation=dilation),
            _encoder_snake(weights.at("2"), width),
            _conv(weights.at("3"), width, width, 1),
        )

    def __call__(self, waveform: Tensor) -> Tensor:
        """Encode a waveform [2, N] at 32 kHz to the posterior's mean, normalised: [1, 32, 2, ceil(N / 800)]."""
        mean, std = _latent_statistics(self.config, waveform.device)
        latents = self.network(F.pad(waveform, (0, -waveform.shape[1] % AUDIO_HOP))[:, None])
        return ((latents - mean) / std).transpose(0, 1)[None]
