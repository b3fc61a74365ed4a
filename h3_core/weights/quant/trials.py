"""Trying a device's kernels for quantised layers before any layer is given them."""

import inspect
import logging
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from ...ops.reference import swiglu
from ...runtime.devices import Device, QuantKernels, Vendor
from ...runtime.kernel_probe import Failure, probe, require_close
from . import minifloat
from .int8 import Int8Linear
from .linear import import_kitchen
from .schemes import INT8, NVFP4, Scheme

log = logging.getLogger("h3_pool")

TOKENS = 67  # a few would reach other kernels than a run's
WIDTH = 512
GROUP = 256
TOLERANCE = 0.03  # relative; rounding the activations to int8 accounts for 0.01
RACE_BYTES = 2**22

KITCHEN_FUNCTIONS = {
    QuantKernels.FLOAT8: "quantize_per_tensor_fp8",
    QuantKernels.FLOAT4: "scaled_mm_nvfp4",
    QuantKernels.UNPACK: "dequantize_nvfp4",
}
KITCHEN_REMEDY = "Reinstall comfy-kitchen in the version that ComfyUI asks for, and update the NVIDIA driver."
ASCEND_REMEDY = "It needs an Atlas A2 or later, and a torch_npu that matches CANN."


def verify_quant_kernels(device: Device) -> None:
    """Leave in `device.quant_kernels` the kernels that work there, and warn of each that should have."""
    if QuantKernels.INT8 in device.quant_kernels:
        _verify_kitchen(device)
    if device.vendor is Vendor.ASCEND:
        _verify_ascend(device)
    if device.vendor is not Vendor.CPU and QuantKernels.UNPACK not in device.quant_kernels:
        _choose_minifloat_decoder(device)


def _verify_kitchen(device: Device) -> None:
    backend = probe("comfy-kitchen's int8_linear", device, partial(_try_kitchen_int8, device))
    if isinstance(backend, Failure):
        device.quant_kernels &= ~QuantKernels.INT8
        _warn_of_dequantising(device, "comfy-kitchen", backend, KITCHEN_REMEDY)
    else:
        device.int8_kernel = f"comfy-kitchen ({backend})"
        _verify_folding(device)
    for kernel, function in KITCHEN_FUNCTIONS.items():
        if kernel in device.quant_kernels:
            result = probe(f"comfy-kitchen's {function}", device, partial(compiled_backend, function))
            if isinstance(result, Failure):
                device.quant_kernels &= ~kernel
                log.warning("%s runs without comfy-kitchen's %s: %s", device.name, function, result.reason)


def compiled_backend(function: str, **arguments: object) -> str:
    """Name the backend that comfy-kitchen gives this call. It takes plain torch without a word if no other loaded."""
    kitchen = import_kitchen()
    backend = str(kitchen.registry.get_capable_backend(function, arguments))
    if backend == "eager":
        raise RuntimeError("only its eager backend serves it, so its extension or cuBLASLt did not load")
    return backend


def activation_dtype(device: Device) -> torch.dtype:
    """Return the 16-bit dtype in which an NVIDIA card's kernels are tried."""
    return torch.bfloat16 if device.generation >= 8 else torch.float16


def _try_kitchen_int8(device: Device) -> str:
    dtype = activation_dtype(device)
    trial = _Trial(device, dtype, QuantKernels.INT8)
    x = trial.random(TOKENS, 2 * WIDTH)
    layer = trial.layer
    arguments = {"weight": layer.codes, "weight_scale": layer.scale.view(-1), "bias": layer.bias, "out_dtype": dtype}
    backend = compiled_backend("int8_linear", x=trial.upload(x), convrot=True, convrot_groupsize=GROUP, **arguments)
    require_close(layer.int8_linear(trial.upload(x), input_act="swiglu"), trial.reference(swiglu(x)), TOLERANCE)
    return backend


def _verify_folding(device: Device) -> None:
    if not {"input_act_weight", "residual"} <= set(inspect.signature(import_kitchen().int8_linear).parameters):
        log.info("A newer comfy-kitchen would fold the video decoder's norms and residuals into its int8 matmuls.")
        return
    result = probe("comfy-kitchen's folded norm and residual", device, partial(_try_folding, device))
    if isinstance(result, Failure):
        log.warning("%s runs the video decoder's norms and residuals unfused: %s", device.name, result.reason)
    else:
        device.quant_kernels |= QuantKernels.FOLDING


def _try_folding(device: Device) -> None:
    trial = _Trial(device, torch.float16, QuantKernels.INT8)
    x, residual = trial.random(2, TOKENS, WIDTH)
    norm_weight, scale = trial.random(2, WIDTH)
    result = trial.layer.int8_linear(
        trial.upload(x),
        input_act="rms_norm",
        input_act_weight=trial.upload(norm_weight),
        input_act_eps=0.5,
        residual=trial.upload(residual),
        residual_scale=trial.upload(scale),
    )
    require_close(result, residual + scale * trial.reference(F.rms_norm(x, (WIDTH,), norm_weight, 0.5)), TOLERANCE)


def _verify_ascend(device: Device) -> None:
    result = probe("torch_npu's int8 matmul", device, partial(_try_ascend_int8, device))
    if isinstance(result, Failure):
        _warn_of_dequantising(device, "torch_npu", result, ASCEND_REMEDY)
    else:
        device.quant_kernels |= QuantKernels.ASCEND_INT8
        device.int8_kernel = "torch_npu"


def _try_ascend_int8(device: Device) -> None:
    for dtype in (torch.bfloat16, torch.float16):  # the transformer's and the video decoder's
        trial = _Trial(device, dtype, QuantKernels.ASCEND_INT8)
        x = trial.random(TOKENS, WIDTH)
        require_close(trial.layer(trial.upload(x)), trial.reference(x), TOLERANCE)


def _warn_of_dequantising(device: Device, provider: str, failure: Failure, remedy: str) -> None:
    message = "%s's int8 matmul does not work on %s (%s), so int8 layers are dequantised at every call. %s"
    log.warning(message, provider, device.name, failure.reason, remedy)


def _choose_minifloat_decoder(device: Device) -> None:
    result = probe("the arithmetic decoding of NVFP4", device, partial(_arithmetic_is_faster, device))
    if isinstance(result, Failure):
        log.warning("%s decodes NVFP4 and float8 by a table, which may be slow: %s", device.name, result.reason)
    elif result:
        device.quant_kernels |= QuantKernels.ARITHMETIC


def _arithmetic_is_faster(device: Device) -> bool:
    finite_codes = torch.arange(256, dtype=torch.uint8).view(2, 128)[:, :124]
    for format in (NVFP4, *minifloat.FLOAT8_BITS):
        expected = minifloat.looked_up(finite_codes, format)
        require_close(minifloat.computed(finite_codes.to(device.torch), format), expected, 1e-6)
    codes = torch.randint(256, (RACE_BYTES,), dtype=torch.uint8).to(device.torch)
    arithmetic, table = device.race([partial(way, codes, NVFP4) for way in (minifloat.computed, minifloat.looked_up)])
    return arithmetic < table


class _Trial:
    """A random ConvRot layer on the device, and the same layer dequantised on the CPU."""

    def __init__(self, device: Device, dtype: torch.dtype, kernels: QuantKernels) -> None:
        self._device = device.torch
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)
        stored = {
            "weight": torch.randint(-127, 128, (WIDTH, WIDTH), generator=self._generator, dtype=torch.int8),
            "weight_scale": (1 + torch.rand(WIDTH, 1, generator=self._generator)) / 2000,
        }
        scheme = Scheme(INT8, GROUP, full_precision=False, scale=(WIDTH, 1), input_scale=None, smoothed=False)
        whole = range(WIDTH)
        layer = Int8Linear.read(scheme, lambda name, *shape: stored[name], WIDTH, WIDTH, whole, whole)
        bias = self.random(WIDTH)
        self.reference = replace(layer, bias=bias)
        self.layer = replace(layer.map(lambda x: x.to(self._device)), bias=self.upload(bias), quant_kernels=kernels)

    def random(self, *shape: int) -> torch.Tensor:
        """Draw float32 values on the CPU that the trial's precision holds exactly."""
        return torch.randn(shape, generator=self._generator).to(self._dtype).float()

    def upload(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self._device, self._dtype)
