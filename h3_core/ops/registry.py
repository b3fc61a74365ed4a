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
from ..runtime.devices import Device, QuantKernels, Vendor
from ..runtime.kernel_probe import trying
from .adaln_index import AdaLNIndex, AdaLNRun
from .linear import DenseLinear
from .reference import REFERENCE_OPS, Ops
from .rope import RoPE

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
    Provider(
        "comfy-kitchen", lambda device: QuantKernels.INT8 in device.quant_kernels, "comfy_kitchen", ".kitchen_ops"
    ),
    Provider("Triton", lambda device: device.vendor in (Vendor.NVIDIA, Vendor.AMD), "triton", ".triton_ops"),
    Provider("torch_npu", lambda device: device.vendor is Vendor.ASCEND, "torch_npu", ".ascend_ops"),
]


@functools.cache
def choose(device: Device, dtype: torch.dtype, config: DiTConfig) -> Ops:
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
        for name in [name for name in vars(REFERENCE_OPS) if name in offered and name not in chosen]:
            try:
                with trying(f"{provider.label}'s {name}", device):
                    trial(name, offered[name], device.torch, dtype, config)
            except Exception as error:  # no C compiler, or a card or a shape that it does not serve
                log.info("Passing over %s's %s on %s: %s", provider.label, name, device.name, error)
            else:
                chosen[name] = offered[name]
    return Ops(**chosen)


def trial(name: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype, config: DiTConfig) -> None:
    """At the model's widths and on strided views like those of a run, so this also compiles what the run needs."""

    def result(operation: Callable[..., Any], device: torch.device, precision: torch.dtype) -> Tensor:
        generator, tokens, hidden, heads = torch.Generator().manual_seed(0), 5, config.hidden, min(config.heads, 9)

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator).to(dtype).to(device, precision)

        adaln_index = AdaLNIndex.of(
            [AdaLNRun(slice(0, 2), 1, 2), AdaLNRun(slice(2, tokens), torch.tensor([2, 0, 1]), 0)], device
        )
        modulation, x = random(3, 3, 2, 3, hidden)[:, :, 1], random(tokens, hidden)
        if name == "swiglu":
            return operation(random(tokens, 8), *map(DenseLinear, random(2, hidden, 8)), hidden).float().cpu()
        if name != "rms_rope_":
            operands = (random(hidden), 0.1) if name == "rms_modulate" else (random(tokens, hidden),)
            return operation(x, *operands, modulation, adaln_index).float().cpu()
        positions, packed = torch.randn(tokens, 3, generator=generator), random(tokens, heads, 3, config.head_dim)
        rope = RoPE.of(positions, torch.tensor(config.rope_frequencies) + 1, device, precision)
        operation(packed[:, :, 0], packed[:, :, 1], random(config.head_dim), random(config.head_dim), 0.1, rope)
        return packed.float().cpu()

    expected = result(vars(REFERENCE_OPS)[name], torch.device("cpu"), torch.float32)
    if not (error := float((result(kernel, device, dtype) - expected).norm() / expected.norm())) <= TOLERANCE:
        raise ValueError(f"a trial run was off by {error:.1%}")
