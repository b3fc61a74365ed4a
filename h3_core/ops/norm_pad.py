"""What comes before each convolution of the video encoder: a group norm of each frame, SiLU, and causal padding."""

import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import Device, QuantKernels
from ..runtime.kernel_probe import Failure, probe, require_close

log = logging.getLogger("h3_pool")

TOLERANCE = 0.005  # relative; float16 alone accounts for 0.0005
VECTOR_CHANNELS = 8  # that the fused kernel loads at once


@dataclass(frozen=True)
class GroupNorm:
    weight: Tensor
    bias: Tensor
    groups: int
    eps: float


class Padding(NamedTuple):
    before: int  # reflected pixels at the left and the top
    after: int  # and at the right and the bottom
    frames: int  # of zeros, before the first


NormPad = Callable[[Tensor, GroupNorm | None, Padding], Tensor]


def norm_silu_pad(x: Tensor, norm: GroupNorm | None, padding: Padding) -> Tensor:
    """Normalise each frame of `x` [1, C, T, H, W] alone, apply SiLU, and pad. Without a `norm`, only pad."""
    if norm is not None:
        frames = F.group_norm(x[0].transpose(0, 1), norm.groups, norm.weight, norm.bias, norm.eps)
        x = F.silu(frames, inplace=True).transpose(0, 1)[None]
    if padding.after:
        x = F.pad(x[0], (padding.before, padding.after) * 2, mode="reflect")[None]
    return F.pad(x, (0, 0, 0, 0, padding.frames, 0)) if padding.frames else x


def kitchen_norm_silu_pad(x: Tensor, norm: GroupNorm | None, padding: Padding) -> Tensor:
    """Do the same in one kernel of comfy-kitchen's. The result has its channels last in memory."""
    if x.shape[1] % VECTOR_CHANNELS:  # the pixels themselves
        return norm_silu_pad(x, norm, padding)
    kernel = importlib.import_module("comfy_kitchen").group_norm_silu_pad3d
    pad = (padding.before, padding.after, padding.before, padding.after, padding.frames)
    if norm is None:
        return kernel(x, None, None, 1, 0.0, pad, silu=False)
    return kernel(x, norm.weight, norm.bias, norm.groups, norm.eps, pad, silu=True)


@functools.cache
def choose_norm_pad(device: Device, dtype: torch.dtype) -> NormPad:
    """Return comfy-kitchen's kernel if this device and this version have it and it passes a trial, or else torch's."""
    if QuantKernels.INT8 not in device.quant_kernels or dtype.itemsize != 2:  # that flag vouches for its extension
        return norm_silu_pad
    if not hasattr(importlib.import_module("comfy_kitchen"), "group_norm_silu_pad3d"):
        log.info("A newer comfy-kitchen would fuse the video encoder's norms, activations and padding.")
        return norm_silu_pad
    label = "comfy-kitchen's group_norm_silu_pad3d"
    result = probe(label, device, functools.partial(_try_kitchen, device.torch, dtype))
    if isinstance(result, Failure):
        log.warning("%s does not work on %s, so a slower kernel runs: %s", label, device.name, result.reason)
        return norm_silu_pad
    return kitchen_norm_silu_pad


def _try_kitchen(device: torch.device, dtype: torch.dtype) -> None:
    """Try the calls before a residual block's convolution and before a downsampling one."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 128, 3, 8, 12, generator=generator).to(dtype)
    weight, bias = torch.randn(2, 128, generator=generator).to(dtype)
    on_device = x.contiguous(memory_format=torch.channels_last_3d).to(device)
    norm = GroupNorm(weight.to(device), bias.to(device), 32, 0.1)
    expected = norm_silu_pad(x.float(), GroupNorm(weight.float(), bias.float(), 32, 0.1), Padding(1, 1, 2))
    require_close(kitchen_norm_silu_pad(on_device, norm, Padding(1, 1, 2)), expected, TOLERANCE)
    expected = norm_silu_pad(x.float(), None, Padding(0, 1, 2))
    require_close(kitchen_norm_silu_pad(on_device, None, Padding(0, 1, 2)), expected, TOLERANCE)
