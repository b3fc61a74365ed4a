"""Which kernel runs: the table of all of them, and the checks that refuse a choice before weights load."""

import functools
import importlib.util
import logging

import torch

from ..errors import H3Error, UnavailableError, one_of
from ..runtime.devices import Device, Vendor
from ..runtime.kernel_probe import Failure, probe, require_close
from .backends import ascend, flash, laser, sage, sdpa
from .kernel import Attend, Kernel

log = logging.getLogger("h3_pool")

KERNELS = [  # as a rule fastest first, among those that one device can run
    flash.VERSION_3,
    flash.VERSION_4,
    sdpa.CUDNN,
    flash.VERSION_2,
    sdpa.FLASH,
    sdpa.EFFICIENT,
    ascend.FUSED,
    sdpa.CPU_FLASH,
    sdpa.PLAIN,
    sdpa.UNFUSED,
    *laser.PROVIDERS,
    sage.VERSION_2,
    sage.VERSION_1,
]
BACKENDS = ("auto", "sdpa", "fa", "laser", "sage")
TRIAL_TOKENS = 2053  # long enough for Laser, and no multiple of any kernel's tile
RACE, CPU_RACE = (16_384, 14), (2048, 2)  # tokens and heads: enough to fill the largest card, in 200 MB
MARGIN = 1.03  # by which a kernel must win to displace an earlier one, so that noise does not decide


def candidates(backend: str, vendor: Vendor, dtype: torch.dtype | None, need_lse: bool) -> list[Kernel]:
    """The installed kernels that could serve, judged by what they declare. Imports none of them."""
    one_of("attention", backend, BACKENDS)
    found = [kernel for kernel in KERNELS if (kernel.exact if backend == "auto" else kernel.backend == backend)]

    def narrowed(kept: list[Kernel], problem: str, remedy: str) -> list[Kernel]:
        if not kept:
            raise UnavailableError(f"attention={backend} {problem}. {remedy}.")
        return kept

    found = narrowed(
        [k for k in found if vendor in k.vendors], f"does not run on {vendor.value} devices", "Use attention=auto"
    )
    found = narrowed(
        [k for k in found if dtype is None or dtype in k.dtypes],
        f"does not compute in {dtype}",
        "Use dtype=bfloat16, or attention=auto",
    )
    found = narrowed(
        [k for k in found if k.lse or not need_lse],
        f"gives no log-sum-exp on {vendor.value} devices, which Ring needs",
        "Use ring=1, or attention=fa in bfloat16",
    )
    packages = " or ".join(dict.fromkeys(kernel.package for kernel in found))
    return narrowed(
        [k for k in found if _installed(k)],
        "is not installed",
        f"Install {packages} into this Python, or use attention=auto",
    )


def _installed(kernel: Kernel) -> bool:
    return importlib.util.find_spec(kernel.package) is not None


def import_early(vendor: Vendor) -> None:
    """Import the kernels that cannot be imported once the device has run something."""
    for kernel in KERNELS:
        if kernel.import_first and vendor in kernel.vendors and _installed(kernel):
            try:
                kernel.load()
            except Exception as error:  # an optional package; asking for it by name repeats this as an error
                log.warning("%s is installed but does not load: %s", kernel.label, error)


def choose(
    backend: str, device: Device, dtype: torch.dtype, head_dim: int, need_lse: bool, earlier: str | None = None
) -> tuple[Kernel, Attend]:
    """The fastest candidate that works, unless the `earlier` one does: a resumed run must round as it began."""
    found = _working(backend, device, dtype, head_dim, need_lse)
    return next((own for own in found if own[0].label == earlier), None) or _fastest(found, device, dtype, head_dim)


@functools.cache
def _fastest(
    found: tuple[tuple[Kernel, Attend], ...], device: Device, dtype: torch.dtype, head_dim: int
) -> tuple[Kernel, Attend]:
    if len(found) == 1:
        return found[0]
    size = CPU_RACE if device.torch.type == "cpu" else RACE
    q, k, v = torch.randn(3, *size, head_dim, dtype=dtype, device=device.torch)
    seconds = device.race([functools.partial(attend, q, k, v, False) for _, attend in found])
    times = ", ".join(f"{kernel.label} {own * 1e3:.1f} ms" for (kernel, _), own in zip(found, seconds, strict=True))
    log.info("Attention on %s: %s.", device.name, times)
    return next(own for own, taken in zip(found, seconds, strict=True) if taken <= MARGIN * min(seconds))


@functools.cache
def _working(
    backend: str, device: Device, dtype: torch.dtype, head_dim: int, need_lse: bool
) -> tuple[tuple[Kernel, Attend], ...]:
    """The candidates that load and give the right answer. Only the exact, fused ones are worth comparing."""
    found, failures = list[tuple[Kernel, Attend]](), []
    for kernel in candidates(backend, device.vendor, dtype, need_lse):
        if found and not (kernel.exact and kernel.lse):
            continue
        if device.vendor is Vendor.NVIDIA and device.generation not in kernel.generations:
            failures.append(f"{kernel.label} does not run on compute capability {device.generation}")
            continue
        result = probe(kernel.label, device, functools.partial(_load_and_try, kernel, device.torch, dtype, head_dim))
        if isinstance(result, Failure):
            failures.append(f"{kernel.label}: {result.reason}")
            log.info("Passing over %s on %s: %s", kernel.label, device.name, result.reason)
        else:
            found.append((kernel, result))
    if found:
        return tuple(found)
    raise H3Error(
        f"attention={backend} does not work on {device.name} ({'; '.join(failures)}). Install a build that matches "
        "this device and your torch, or use attention=sdpa."
    )


def _load_and_try(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_dim: int) -> Attend:
    """Load a kernel and compare it with the formula, on strided views like those that Ulysses hands over."""
    attend = kernel.load()
    packed = torch.randn(TRIAL_TOKENS, 3, 2, head_dim, generator=torch.Generator().manual_seed(0)).to(dtype)
    packed[:, 0, :, 0] += kernel.trial_offset
    packed[:, 1, :, 0] -= kernel.trial_offset
    q, k, v = packed.float().unbind(1)
    checked = slice(-64, None)
    scores = torch.einsum("qhd,khd->qhk", q[checked], k) * head_dim**-0.5
    expected = torch.einsum("qhk,khd->qhd", scores.softmax(-1), v)
    on_device = packed.to(device).unbind(1)
    for want_lse in {False, kernel.lse}:
        out, lse = attend(on_device[0], on_device[1], on_device[2], want_lse)
        require_close(out[checked], expected, kernel.tolerance)
        if want_lse:
            if lse is None:
                raise ValueError("it returned no log-sum-exp")
            # Ring weighs its partial results by the sums, so it is their ratio to the exact ones that matters.
            ratios = (lse[checked].cpu() - scores.logsumexp(-1)).exp()
            require_close(ratios, torch.ones_like(ratios), kernel.tolerance)
    return attend
