"""The video VAE's encoder: causal 3D convolutions over one tile. Activations are [1, C, T, H, W]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...architecture import VideoVAEConfig
from ...ops.norm_pad import GroupNorm, NormPad, Padding, norm_silu_pad
from ...weights.loader import Weights
from .normalisation import PIXEL_MEAN, PIXEL_STD, normalised


class CausalConv:
    """A convolution that sees no later frame, with the group norm and SiLU that may come before it."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int,
        *,
        kernel: int = 3,
        time_stride: int = 1,
        stride: int = 1,
        norm: GroupNorm | None = None,
        norm_pad: NormPad = norm_silu_pad,
    ) -> None:
        self.weight = weights.tensor("weight", outputs, inputs, kernel, kernel, kernel)
        if norm_pad is not norm_silu_pad:  # the fused kernel writes channels last, which tensor cores read as they are
            self.weight = self.weight.contiguous(memory_format=torch.channels_last_3d)
        self.bias = weights.tensor("bias", outputs)
        self.stride = (time_stride, stride, stride)
        self.norm = norm
        self.norm_pad = norm_pad
        self.padding = Padding(before=kernel // 2 if stride == 1 else 0, after=kernel // 2, frames=kernel - 1)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[2] == 1:  # a still picture meets only the kernel's last frame
            x = self.norm_pad(x, self.norm, self.padding._replace(frames=0))
            return F.conv2d(x[:, :, 0], self.weight[:, :, -1], self.bias, self.stride[1:]).unsqueeze(2)
        return F.conv3d(self.norm_pad(x, self.norm, self.padding), self.weight, self.bias, self.stride)


def _group_norm(config: VideoVAEConfig, weights: Weights, width: int) -> GroupNorm:
    weight = weights.tensor("weight", width)
    return GroupNorm(weight, weights.tensor("bias", width), config.norm_groups, config.encoder_eps)


class ResidualBlock:
    def __init__(self, config: VideoVAEConfig, weights: Weights, inputs: int, width: int, norm_pad: NormPad) -> None:
        norm1 = _group_norm(config, weights.at("norm1"), inputs)
        self.conv1 = CausalConv(weights.at("conv1"), inputs, width, norm=norm1, norm_pad=norm_pad)
        norm2 = _group_norm(config, weights.at("norm2"), width)
        self.conv2 = CausalConv(weights.at("conv2"), width, width, norm=norm2, norm_pad=norm_pad)
        self.shortcut = CausalConv(weights.at("nin_shortcut"), inputs, width, kernel=1) if inputs != width else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x)).add_(x if self.shortcut is None else self.shortcut(x))


class VideoEncoder:
    def __init__(self, config: VideoVAEConfig, weights: Weights, norm_pad: NormPad = norm_silu_pad) -> None:
        self.dtype = weights.dtype
        encoder = weights.at("encoder")
        inputs = config.widths[0]
        self.layers: list[Callable[[Tensor], Tensor]] = [
            CausalConv(encoder.at("conv_in"), 3, inputs, norm_pad=norm_pad)
        ]
        for level, width in enumerate(config.widths):
            for index in range(config.blocks_per_level):
                block = encoder.at(f"down.{level}.block.{index}")
                self.layers.append(ResidualBlock(config, block, inputs, width, norm_pad))
                inputs = width
            time_stride = config.time_strides[level]
            stride = config.space_strides[level]
            if max(time_stride, stride) > 1:
                conv = encoder.at(f"down.{level}.downsample.conv")
                self.layers.append(
                    CausalConv(conv, width, width, time_stride=time_stride, stride=stride, norm_pad=norm_pad)
                )
        moments = 2 * len(config.mean)
        norm = _group_norm(config, encoder.at("norm_out"), inputs)
        self.layers.append(CausalConv(encoder.at("conv_out"), inputs, moments, norm=norm, norm_pad=norm_pad))
        self.layers.append(CausalConv(weights.at("quant_conv"), moments, moments, kernel=1))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map [3, T, H, W] to the posterior's mean and log-variance, float32 [48, ceil(T/4), H/16, W/16].

        The pixels are uint8, or floating-point in 0..1.
        """
        x = pixels if pixels.is_floating_point() else pixels / 255
        x = normalised(x, PIXEL_MEAN, PIXEL_STD).to(self.dtype)[None]
        for layer in self.layers:
            x = layer(x)
        return x[0].float()
