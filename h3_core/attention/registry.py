"""Which dense kernel runs: the table of all of them, the checks before weights load, and the trial on the device."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..errors import H3Error, UnavailableError, one_of
from ..runtime.devices import Device, Vendor
from ..runtime.kernel_probe import Failure, probe, require_close
from .backends import ascend, flash, kitchen, laser, sage, sdpa
from .kernel import Attend, Kernel

log = logging.getLogger("h3_pool")

KERNELS = [  # the exact ones and then the others, each as a rule fastest first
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
    kitchen.INT8,
    *laser.PROVIDERS,
    sage.VERSION_2,
    sage.VERSION_1,
]
BACKENDS = ("auto", "sdpa", "fa", "laser", "sage", "int8")
FAST = "fast"  # stands for the first inexact kernel that works, or else for auto
TRIAL_TOKENS = 2053  # long enough for Laser, and no multiple of any kernel's tile
GPU_RACE_SIZE = (16_384, 14)  # tokens and heads: enough to fill the largest card, in 200 MB
CPU_RACE_SIZE = (2048, 2)
MARGIN = 1.03  # by which a kernel must win to displace an earlier one, so that noise does not decide


class LoadedKernel(NamedTuple):
    kernel: Kernel
    attend: Attend


def candidates(backend: str, vendor: Vendor, dtype: torch.dtype | None, need_lse: bool) -> list[Kernel]:
    """Return the installed kernels that could serve, judged by what they declare. It imports none of them."""
    if one_of("attention", backend, (*BACKENDS, FAST)) == FAST:
        kernels = sorted(KERNELS, key=lambda kernel: kernel.exact)
    elif backend == "auto":
        kernels = [kernel for kernel in KERNELS if kernel.exact]
    else:
        kernels = [kernel for kernel in KERNELS if kernel.backend == backend]

    def require(condition: Callable[[Kernel], bool], problem: str, remedy: str) -> None:
        kernels[:] = filter(condition, kernels)
        if not kernels:
            raise UnavailableError(f"attention={backend} {problem}. {remedy}.")

    require(
        lambda kernel: vendor in kernel.vendors,
        f"does not run on {vendor.value} devices",
        "Use attention=auto, or attention=fast for the quickest that they have",
    )
    require(
        lambda kernel: dtype is None or dtype in kernel.dtypes,
        f"does not compute in {dtype}",
        "Use dtype=bfloat16, or attention=auto",
    )
    require(
        lambda kernel: kernel.lse or not need_lse,
        f"gives no log-sum-exp on {vendor.value} devices, which Ring needs",
        "Use ring=1, or attention=fa in bfloat16",
    )
    packages = " or ".join(dict.fromkeys(kernel.package for kernel in kernels))
    require(_is_installed, "is not installed", f"Install {packages} into this Python, or use attention=auto")
    return kernels


def _is_installed(kernel: Kernel) -> bool:
    return importlib.util.find_spec(kernel.package) is not None


def import_early(vendor: Vendor) -> None:
    """Import the kernels that cannot be imported once the device has run something."""
    for kernel in KERNELS:
        if kernel.import_first and vendor in kernel.vendors and _is_installed(kernel):
            try:
                kernel.load()
            except Exception as error:  # an optional package; asking for it by name repeats this as an error
                log.warning("%s is installed but does not load: %s", kernel.label, error)


def choose(
    backend: str, device: Device, dtype: torch.dtype, head_dim: int, need_lse: bool, earlier: str | None = None
) -> LoadedKernel:
    """Return the fastest candidate that works. The `earlier` one comes first: a resumed run must round as it began."""
    working = _working(backend, device, dtype, head_dim, need_lse)
    for loaded in working:
        if loaded.kernel.label == earlier:
            return loaded
    return _fastest(working, device, dtype, head_dim)


@functools.cache
def has_faster_kernel(device: Device, dtype: torch.dtype) -> bool:
    """Whether attention=fast would find an inexact kernel here. It loads them, but runs none."""
    return any(
        not isinstance(probe(kernel.label, device, kernel.load), Failure)
        for kernel in candidates(FAST, device.vendor, dtype, need_lse=False)
        if not kernel.exact and kernel.runs_on(device)
    )


@functools.cache
def _fastest(working: tuple[LoadedKernel, ...], device: Device, dtype: torch.dtype, head_dim: int) -> LoadedKernel:
    if len(working) == 1:
        return working[0]
    size = CPU_RACE_SIZE if device.torch.type == "cpu" else GPU_RACE_SIZE
    q, k, v = torch.randn(3, *size, head_dim, dtype=dtype, device=device.torch)
    race = device.race([functools.partial(loaded.attend, q, k, v, False) for loaded in working])
    results = list(zip(working, race, strict=True))
    times = ", ".join(f"{loaded.kernel.label} {seconds * 1e3:.1f} ms" for loaded, seconds in results)
    log.info("Attention on %s: %s.", device.name, times)
    return next(loaded for loaded, seconds in results if seconds <= MARGIN * min(race))


@functools.cache
def _working(
    backend: str, device: Device, dtype: torch.dtype, head_dim: int, need_lse: bool
) -> tuple[LoadedKernel, ...]:
    """Return the first candidate that passes its trial. If it is exact, the exact fused ones follow, to race it."""
    working = list[LoadedKernel]()
    failures = list[str]()
    all_are_absent = True
    for kernel in candidates(backend, device.vendor, dtype, need_lse):
        if working and not (working[0].kernel.exact and kernel.exact and kernel.lse):
            continue
        if not kernel.runs_on(device):
            failures.append(f"{kernel.label} does not run on compute capability {device.generation}")
            continue
        result = probe(kernel.label, device, functools.partial(_load_and_try, kernel, device.torch, dtype, head_dim))
        if isinstance(result, Failure):
            failures.append(f"{kernel.label}: {result.reason}")
            all_are_absent &= result.is_absent
            log.info("Passing over %s on %s: %s", kernel.label, device.name, result.reason)
        else:
            working.append(LoadedKernel(kernel, result))
    if not working and all_are_absent:
        raise UnavailableError(
            f"attention={backend} is not available on {device.name} ({'; '.join(failures)}). attention=fast takes the "
            "quickest kernel that it has."
        )
    if not working:
        raise H3Error(
            f"attention={backend} does not work on {device.name} ({'; '.join(failures)}). Install a build that "
            "matches this device and your torch, or use attention=sdpa."
        )
    return tuple(working)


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
    q, k, v = packed.to(device).unbind(1)
    for want_lse in {False, kernel.lse}:
        out, lse = attend(q, k, v, want_lse)
        require_close(out[checked], expected, kernel.tolerance)
        if want_lse:
            if lse is None:
                raise ValueError("it returned no log-sum-exp")
            # Ring weighs its partial results by the sums, so it is their ratio to the exact ones that matters.
            ratios = (lse[checked].cpu() - scores.logsumexp(-1)).exp()
            require_close(ratios, torch.ones_like(ratios), kernel.tolerance)
    return attend
