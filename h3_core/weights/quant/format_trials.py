"""Trying a format's own kernels, when a worker first opens a file in that format.

A kernel is judged by what it computes, never by comfy-kitchen's version. Nobody is warned about a format that their
files do not have.
"""

import functools
import logging
from dataclasses import replace

import torch

from ...architecture import Part
from ...errors import UnavailableError
from ...ops.convrot import rotate
from ...runtime.devices import Device, QuantKernels, import_kitchen_backend
from ...runtime.kernel_probe import Failure, probe, require_close
from ..component import Component
from .formats import layer_classes
from .int8 import Int8Linear
from .schemes import Scheme
from .trials import TOKENS, TOLERANCE, WIDTH, activation_dtype, compiled_backend

log = logging.getLogger("h3_pool")


def with_tried_kernels(component: Component, device: Device) -> Component:
    """Return the component with the kernels that work on this device noted in its schemes. Warn of slower paths."""
    if component.part is Part.TEXT_ENCODER:  # it is always dequantised
        return component
    classes = layer_classes()
    used = {classes[scheme.format] for scheme in component.schemes.values() if not scheme.full_precision}
    if device.int8_obstacle and any(issubclass(layer_class, Int8Linear) for layer_class in used):
        message = "The %s's int8 layers are dequantised at every call on %s, which is slower. %s"
        log.warning(message, component.part.title, device.name, device.int8_obstacle)
    if QuantKernels.INT8 not in device.quant_kernels:  # that flag vouches for comfy-kitchen's extension
        return component
    schemes = {
        layer: replace(scheme, kernels=_working_kernels(device, _for_any_size(scheme)))
        for layer, scheme in component.schemes.items()
    }
    return replace(component, schemes=schemes)


def _for_any_size(scheme: Scheme) -> Scheme:
    """Return the scheme of the layer that stands in for this one in a trial."""
    scale = None if scheme.scale is None else (max(WIDTH, scheme.group),)
    return replace(scheme, scale=scale, input_scale=None, smoothed=False)


@functools.cache
def _working_kernels(device: Device, scheme: Scheme) -> tuple[str, ...]:
    if scheme.full_precision:
        return ()
    working = []
    for kernel in layer_classes()[scheme.format].kernels_to_try(scheme, device.quant_kernels):
        label = f"comfy-kitchen's {kernel} for {scheme.format}"
        result = probe(label, device, functools.partial(_try_kernel, device, scheme, kernel))
        if isinstance(result, Failure):
            message = "%s runs without %s (%s), so those layers are unpacked more slowly. Update ComfyUI's packages."
            log.warning(message, device.name, label, result.reason)
        else:
            working.append(kernel)
    return tuple(working)


def _try_kernel(device: Device, scheme: Scheme, kernel: str) -> None:
    """Compare a random layer that uses the kernel with the same layer dequantised on the CPU."""
    if kernel not in vars(import_kitchen_backend()):
        raise UnavailableError("this version lacks it")
    if not kernel.startswith("_"):  # a private one is called directly
        compiled_backend(kernel)
    layer_class = layer_classes()[scheme.format]
    generator = torch.Generator().manual_seed(0)
    width = max(WIDTH, scheme.group)

    def sample(name: str, *shape: int) -> torch.Tensor:
        return layer_class.sample_tensor(scheme, name, shape, generator)

    reference = layer_class.read(scheme, sample, width, width, range(width), range(width))
    layer = reference.map(lambda tensor: tensor.contiguous().to(device.torch))
    layer = replace(layer, scheme=replace(scheme, kernels=(kernel,)), quant_kernels=QuantKernels.INT8)
    # Once rotated, these activations are whole numbers that even 4 bits hold, so rounding them hides no fault.
    x = rotate(torch.randint(-7, 8, (TOKENS, width), generator=generator).float(), scheme.group)
    require_close(layer(x.to(device.torch, activation_dtype(device))), reference(x), TOLERANCE)
