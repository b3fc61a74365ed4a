"""Choosing, for each operation, the first kernel that loads and agrees with plain torch on this device."""

import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..architecture import DiTConfig
from ..runtime.devices import Device, QuantKernels, Vendor
from ..runtime.kernel_probe import Failure, probe, require_close
from . import reference
from .reference import REFERENCE_OPS, Ops
from .trials import TRIALS, TrialInputs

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


@dataclass(frozen=True)
class ChosenOps:
    ops: Ops
    providers: dict[str, str]  # the label of each operation's provider, for the report


@functools.cache
def choose(device: Device, dtype: torch.dtype, config: DiTConfig, only: tuple[str, ...] | None = None) -> ChosenOps:
    """Try the kernels of all operations, or of those named in `only`."""
    kernels: dict[str, Any] = {}
    providers = {name: "torch" for name, default in vars(REFERENCE_OPS).items() if default}
    if device.int8_kernel:
        providers["int8_linear"] = device.int8_kernel
    for provider in PROVIDERS:
        for name, kernel in _offered(provider, device).items():
            if name in kernels or (only is not None and name not in only):
                continue
            label = f"{provider.label}'s {name}"
            result = probe(label, device, functools.partial(_check, name, kernel, device.torch, dtype, config))
            if isinstance(result, Failure):  # no C compiler, or a card or a shape that it does not serve
                log.warning("%s does not work on %s, so a slower kernel runs: %s", label, device.name, result.reason)
            else:
                kernels[name], providers[name] = kernel, provider.label
    return ChosenOps(Ops(**kernels), providers)


def _offered(provider: Provider, device: Device) -> dict[str, Callable[..., Any]]:
    if not provider.serves(device):
        return {}
    try:
        importlib.import_module(provider.package)
    except Exception as error:  # absent, as Triton is on Windows, or built for another torch
        log.info("%s has no %s kernels: %s", device.name, provider.label, error)
        return {}
    module = importlib.import_module(provider.module, __package__)
    return {name: kernel for name, kernel in vars(module).items() if name in vars(REFERENCE_OPS)}


def _check(name: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype, config: DiTConfig) -> None:
    """Raise unless the kernel agrees with the reference, which runs on the CPU in float32."""
    expected = TRIALS[name](vars(reference)[name], TrialInputs(config, dtype, torch.device("cpu"), torch.float32))
    require_close(TRIALS[name](kernel, TrialInputs(config, dtype, device, dtype)), expected, TOLERANCE)
