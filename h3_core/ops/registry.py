"""For each operation, the first kernel that loads and agrees with plain torch on this device."""

import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..runtime.devices import Device, LowBits, Vendor
from ..runtime.kernel_probe import trying
from .adaln_index import Bands, Run
from .linear import Dense
from .reference import PLAIN, Operations
from .rope import Rotary

log = logging.getLogger("h3_pool")

TOLERANCE = 0.02  # relative; bfloat16 alone accounts for 0.005


@dataclass(frozen=True)
class Provider:
    """A module that offers some of the operations, under their own names."""

    label: str
    serves: Callable[[Device], bool]
    package: str  # which the module imports
    module: str  # its name, which may be relative to this folder


PROVIDERS = [  # the first that passes its trial supplies an operation
    Provider("comfy-kitchen", lambda device: LowBits.INT8 in device.low_bits, "comfy_kitchen", ".kitchen_ops"),
    Provider("Triton", lambda device: device.vendor in (Vendor.NVIDIA, Vendor.AMD), "triton", ".triton_ops"),
    Provider("torch_npu", lambda device: device.vendor is Vendor.ASCEND, "torch_npu", ".ascend_ops"),
]


@functools.cache
def choose(device: Device, dtype: torch.dtype, config: DiTConfig) -> Operations:
    chosen: dict[str, Any] = {}
    for provider in PROVIDERS:
        if not provider.serves(device):
            continue
        try:
            importlib.import_module(provider.package)
        except Exception as error:  # absent, as Triton is on Windows, or built for another torch
            log.info("%s has no %s kernels: %s", device.name, provider.label, error)
            continue
        offered = vars(importlib.import_module(provider.module, __package__))
        for name in [name for name in vars(PLAIN) if name in offered and name not in chosen]:
            try:
                with trying(f"{provider.label}'s {name}", device):
                    trial(name, offered[name], device.torch, dtype, config)
            except Exception as error:  # no C compiler, or a card or a shape that it does not serve
                log.info("Passing over %s's %s on %s: %s", provider.label, name, device.name, error)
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
