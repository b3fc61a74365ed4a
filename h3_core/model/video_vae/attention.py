"""The attention inside the video decoder's tiles: exact, or comfy-kitchen's in int8."""

import logging
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.backends import kitchen
from ...runtime.devices import Device
from ...runtime.kernel_probe import Failure, probe, require_close

log = logging.getLogger("h3_pool")

TileAttention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v and the result are [tiles, heads, tokens, D]
TRIAL_TOKENS = 1797  # those of a whole tile


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


@cache
def int8_attention_if_working(device: Device, dtype: torch.dtype, head_dim: int) -> TileAttention:
    """Return comfy-kitchen's int8 attention if it passes a trial, and exact attention otherwise. The log says which."""

    def trial() -> TileAttention:
        attend: TileAttention = kitchen.with_int8_attention().int8_attention
        generator = torch.Generator().manual_seed(0)
        packed = torch.randn(3, 2, TRIAL_TOKENS, 2, head_dim, generator=generator).to(dtype).transpose(2, 3)
        expected = exact_attention(*packed.float())
        require_close(attend(*packed.to(device.torch)), expected, kitchen.INT8.tolerance)
        return attend

    if not kitchen.INT8.runs_on(device):
        return exact_attention
    result = probe("the video decoder's int8 attention", device, trial)
    if isinstance(result, Failure):
        level = logging.INFO if result.is_absent else logging.WARNING
        log.log(level, "The video decoder keeps exact attention on %s: %s", device.name, result.reason)
        return exact_attention
    log.info("The video decoder uses %s attention on %s.", kitchen.INT8.label, device.name)
    return result
