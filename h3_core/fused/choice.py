"""For each operation, the first kernel that loads and agrees with plain torch on this device."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..devices import Device, LowBits, Vendor
from ..trials import trying
from ..weights.linear import Dense
from .operands import Bands, Rotary, Run
from .plain import PLAIN, Operations

log = logging.getLogger("h3_pool")

TOLERANCE = 0.02  # relative; bfloat16 alone accounts for 0.005


def providers(device: Device) -> list[str]:
    if device.vendor in (Vendor.CPU, Vendor.ASCEND):
        return ["on_ascend" if device.vendor is Vendor.ASCEND else "on_cpu"]
    return ["in_kitchen"] * (LowBits.INT8 in device.low_bits) + ["in_triton"]  # which tells that its kernels are built


@functools.cache
def choose(device: Device, dtype: torch.dtype, config: DiTConfig) -> Operations:
    chosen: dict[str, Any] = {}
    for provider in providers(device):
        try:
            offered = vars(importlib.import_module(f".{provider}", __package__))
        except Exception as error:  # absent, as Triton is on Windows, or built for another torch
            log.info("%s has no %s kernels: %s", device.name, provider[3:], error)
            continue
        for name in [name for name in vars(PLAIN) if name in offered and name not in chosen]:
            try:
                with trying(f"{provider[3:]}'s {name}", device):
                    trial(name, offered[name], device.torch, dtype, config)
            except Exception as error:  # no C compiler, or a card or a shape that it does not serve
                log.info("Passing over %s's %s on %s: %s", provider[3:], name, device.name, error)
            else:
                chosen[name] = offered[name]
    return Operations(**chosen)


def trial(name: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype, config: DiTConfig) -> None:
    """At the model's widths and on strided views like those of a run, so this also compiles what the run needs."""

    def result(operation: Callable[..., Any], device: torch.device, precision: torch.dtype) -> Tensor:
        generator, rows, hidden, heads = torch.Generator().manual_seed(0), 5, config.hidden, min(config.heads, 9)

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator).to(dtype).to(device, precision)

        bands = Bands.of([Run(slice(0, 2), 1, 2), Run(slice(2, rows), torch.tensor([2, 0, 1]), 0)], device)
        modulation, x = random(3, 3, 2, 3, hidden)[:, :, 1], random(rows, hidden)
        if name == "swiglu":
            return operation(random(rows, 8), *map(Dense, random(2, hidden, 8)), hidden).float().cpu()
        if name != "norm_rotate_":
            operands = (random(hidden), 0.1) if name == "modulated" else (random(rows, hidden),)
            return operation(x, *operands, modulation, bands).float().cpu()
        positions, packed = torch.randn(rows, 3, generator=generator), random(rows, heads, 3, config.head_dim)
        rotary = Rotary.of(positions, torch.tensor(config.rope_frequencies) + 1, device, precision)
        operation(packed[:, :, 0], packed[:, :, 1], random(config.head_dim), random(config.head_dim), 0.1, rotary)
        return packed.float().cpu()

    expected = result(vars(PLAIN)[name], torch.device("cpu"), torch.float32)
    if not (error := float((result(kernel, device, dtype) - expected).norm() / expected.norm())) <= TOLERANCE:
        raise ValueError(f"a trial run was off by {error:.1%}")
