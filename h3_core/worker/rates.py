"""Measuring the rates from which the planner estimates times."""

import functools
from dataclasses import replace

import torch

from ..architecture import PUBLISHED_DIT
from ..attention.kernel import Attend
from ..attention.registry import GPU_RACE_SIZE
from ..runtime.devices import Device, DeviceFacts
from ..weights.quant.int8 import Int8Linear
from ..weights.quant.schemes import INT8, Scheme

MATMUL_TOKENS = 2048
CONVROT_GROUP = 256
COPIED_BYTES = 2**28  # more than any card's cache holds
CPU_ATTENTION_SIZE = (512, 1)  # tokens and heads


def describe(device: Device) -> DeviceFacts:
    """Return the device's facts. Those of an accelerator include its rates for int8 matmuls and for memory."""
    facts = device.describe()
    if device.torch.type == "cpu":
        return facts
    dtype = torch.bfloat16 if facts.bfloat16 else torch.float32
    int8_tops = _int8_tops(device, dtype) if device.int8_kernel else None
    facts = replace(facts, int8_tops=int8_tops, memory_rate=_copy_rate(device))
    device.release()
    return facts


def _int8_tops(device: Device, dtype: torch.dtype) -> float:
    """Time an int8 layer of the QKV projection's size, through the code that a run uses."""
    inputs = PUBLISHED_DIT.hidden
    outputs = 3 * PUBLISHED_DIT.heads * PUBLISHED_DIT.head_dim
    stored = {
        "weight": torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, device=device.torch),
        "weight_scale": torch.full((outputs, 1), 1e-4, device=device.torch),
    }
    scheme = Scheme(INT8, CONVROT_GROUP, full_precision=False, scale=(outputs, 1), input_scale=None, smoothed=False)
    layer = Int8Linear.read(scheme, lambda name, *shape: stored[name], inputs, outputs, range(outputs), range(inputs))
    layer = replace(layer, quant_kernels=device.quant_kernels)
    x = torch.randn(MATMUL_TOKENS, inputs, dtype=dtype, device=device.torch)
    return 2 * MATMUL_TOKENS * inputs * outputs / device.seconds(lambda: layer(x)) / 1e12


def _copy_rate(device: Device) -> float:
    """Return the bytes a second that a kernel reads and writes."""
    values = torch.zeros(COPIED_BYTES // 4, dtype=torch.float32, device=device.torch)
    return 2 * COPIED_BYTES / device.seconds(lambda: values.add_(1))


@functools.cache
def attention_tflops(attend: Attend, device: Device, dtype: torch.dtype, head_dim: int) -> float:
    """Time a dense attention kernel. Its operations are counted alike whatever precision it works in."""
    tokens, heads = CPU_ATTENTION_SIZE if device.torch.type == "cpu" else GPU_RACE_SIZE
    q, k, v = torch.randn(3, tokens, heads, head_dim, dtype=dtype, device=device.torch)
    return 4 * tokens**2 * heads * head_dim / device.seconds(lambda: attend(q, k, v, False)) / 1e12
