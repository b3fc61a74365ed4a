"""Naming and finding CPUs, NVIDIA and AMD GPUs and Ascend NPUs, and the interface that they all have.

Only this module and accelerator.py name a vendor's API.
"""

import importlib
import importlib.util
import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from ..errors import H3Error

log = logging.getLogger("h3_pool")

REMOTE = "remote"  # stands for a device that another machine brings
EXAMPLES = '"auto", "cuda:0,cuda:1", "npu:0,npu:1" or "cpu,cpu"'
MAX_DEVICES = 64
CUDA_INDEX = "https://download.pytorch.org/whl/cu130"
UPLOAD_PROBE_BYTES = 2**26


T = TypeVar("T")
SideStream = Callable[[], AbstractContextManager[None]]
Fence = Callable[[], None]  # makes the work that the calling thread queues next wait for some copies
Copies = Sequence[tuple[Tensor, Tensor]]  # (target, source)


class Vendor(Enum):
    CPU = "CPU"
    NVIDIA = "NVIDIA"
    AMD = "AMD"
    ASCEND = "Ascend"


class QuantKernels(Flag):
    """The kernels that a device has for quantised layers. The first four are comfy-kitchen's, on NVIDIA cards."""

    NONE = 0
    INT8 = auto()
    FLOAT8 = auto()
    FLOAT4 = auto()
    UNPACK = auto()  # dequantises NVFP4
    # The rest are set only by weights/quant/trials.py.
    FOLDING = auto()  # INT8 can also normalise its input and add a residual
    ASCEND_INT8 = auto()
    ARITHMETIC = auto()  # decoding NVFP4 and float8 by arithmetic is faster than by a table


@dataclass(frozen=True)
class _Family:
    library: str  # the torch.distributed backend that moves its tensors
    masks: str  # what hides some of a machine's devices


_FAMILIES = {
    "cuda": _Family("nccl", "CUDA_VISIBLE_DEVICES (HIP_VISIBLE_DEVICES on AMD)"),
    "npu": _Family("hccl", "ASCEND_RT_VISIBLE_DEVICES"),
    "cpu": _Family("gloo", ""),
}
LIBRARIES = tuple(family.library for family in _FAMILIES.values())


@dataclass(frozen=True)
class DeviceFacts:
    """What a worker reports about its device."""

    device: str
    model: str
    tflops: float
    bfloat16: bool
    has_library: bool
    peers: tuple[str, ...]  # devices of the same machine whose memory it reaches directly
    upload: float | None = None  # bytes a second from ordinary host memory; None where weights are used in place
    capacity: int | None = None  # its memory, in bytes
    int8: bool = False  # it has comfy-kitchen's int8 kernels
    int8_tops: float | None = None  # of its int8 matmul, which may also be a vendor's
    memory_rate: float | None = None  # bytes a second that an accelerator's kernels read and write
    quant_kernels: tuple[str, ...] = ()  # the names of its QuantKernels


def family_of(name: str) -> str:
    return name.partition(":")[0]


def vendor_api(family: str) -> Any:
    """Return `torch.cuda` or `torch.npu`."""
    if family == "npu":
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise H3Error(
                f"Ascend devices need torch_npu, which did not load ({error}). Install the release that matches "
                "your torch, and source CANN's set_env.sh before starting."
            ) from error
    return getattr(torch, family)


def _count(family: str) -> int:
    return int(vendor_api(family).device_count())


def vendor_of(name: str) -> Vendor:
    gpu = Vendor.AMD if torch.version.hip else Vendor.NVIDIA
    return {"cuda": gpu, "npu": Vendor.ASCEND, "cpu": Vendor.CPU}[family_of(name)]


def library_of(name: str) -> str:
    return _FAMILIES[family_of(name)].library


def resolve_devices(devices: str | Sequence[str]) -> tuple[str, ...]:
    """Return one name per rank, this machine's first. Indices count the devices that the visibility masks leave."""
    entries = devices.split(",") if isinstance(devices, str) else devices
    if not isinstance(entries, Sequence):
        raise H3Error(f"devices is {devices!r}. Write it like {EXAMPLES}.")
    names = [str(entry).strip().lower() for entry in entries]
    remote = names.count(REMOTE)
    local = [name for name in names if name != REMOTE]
    local = _all_devices() if local == ["auto"] else [_checked(name) for name in local]
    if not local or len(local) + remote > MAX_DEVICES:
        raise H3Error(f"devices must name 1 to {MAX_DEVICES} devices, one of them on this machine, like {EXAMPLES}.")
    if len({family_of(name) for name in local}) > 1:
        raise H3Error(f"devices mixes kinds ({', '.join(local)}). A pool uses devices of one kind; list only those.")
    return (*local, *[REMOTE] * remote)


def _all_devices() -> list[str]:
    for family in ("cuda", "npu") if importlib.util.find_spec("torch_npu") else ("cuda",):
        if count := _count(family):
            return [f"{family}:{index}" for index in range(count)]
    log.warning("No GPU or NPU is visible, so H3 runs on the CPU. %s", _why_no_gpu())
    return ["cpu"]


def _why_no_gpu() -> str:
    if torch.version.cuda:
        return f"If there is an NVIDIA card, check that its driver supports CUDA {torch.version.cuda}."
    if torch.version.hip:
        return f"If there is an AMD card, check that ROCm {torch.version.hip} supports it."
    return (
        f"This torch ({torch.__version__}) is a CPU-only build. For an NVIDIA card, run: "
        f'"{sys.executable}" -m pip install --upgrade torch torchvision --index-url {CUDA_INDEX}'
    )


def _checked(name: str) -> str:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name)
    if not match or match[1] not in _FAMILIES:
        raise H3Error(f"{name!r} is not a device. Write devices like {EXAMPLES}.")
    family, index = match[1], int(match[2] or 0)
    if family == "cpu":
        return family
    count = _count(family)
    if family == "cuda" and not count and not (torch.version.cuda or torch.version.hip):
        raise H3Error(f"{name} cannot be used. {_why_no_gpu()}")
    if index >= count:
        raise H3Error(
            f"{name} does not exist: this process sees {count} {family} device(s), numbered from 0. Use devices=auto, "
            f"or check {_FAMILIES[family].masks}. If ComfyUI hides a card, start it with --cuda-device all."
        )
    return f"{family}:{index}"


def import_kitchen_backend() -> Any:
    """Return comfy-kitchen's module for NVIDIA cards."""
    return importlib.import_module("comfy_kitchen.backends.cuda")


def is_out_of_memory(error: str) -> bool:
    """Judge an error by its text, because each vendor and library raises its own class."""
    return bool(re.search(r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|can't allocate memory", error))


def worker_environment(parent: Mapping[str, str], device: str) -> dict[str, str]:
    """Return the parent's environment, visibility masks included, made fit for a worker."""
    environment = dict(parent)
    # ComfyUI selects cudaMallocAsync for itself. Workers that inherit it run out of memory beside NCCL.
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = environment.pop(variable, "").split(",")
        if kept := [option for option in options if option and "cudaMallocAsync" not in option]:
            environment[variable] = ",".join(kept)
    environment.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")  # fused attention on consumer Radeons
    environment.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    environment.setdefault("HCCL_BUFFSIZE", "256")
    environment.setdefault("HCCL_NPU_SOCKET_PORT_RANGE", "auto")
    return environment | (huge_pages(parent) if family_of(device) == "cpu" else {})


def huge_pages(parent: Mapping[str, str]) -> dict[str, str]:
    """Ask torch for huge pages. A large tensor on the CPU is fresh memory, which otherwise faults page by page."""
    wanted = "THP_MEM_ALLOC_ENABLE" not in parent and os.path.isdir("/sys/kernel/mm/transparent_hugepage")
    return {"THP_MEM_ALLOC_ENABLE": "1"} if wanted else {}


def network_environment(interface: str) -> dict[str, str]:
    """Return the variables that keep every collective library's sockets on one network interface."""
    return {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # "=" asks for an exact match, not a prefix
        "HCCL_SOCKET_IFNAME": f"={interface}",
    }


class Device:
    """A worker's own device. This class is the CPU; `Accelerator` is the rest."""

    _MATMUL_SIDE = 384

    def __init__(self, name: str) -> None:
        self.name = name
        self.vendor = vendor_of(name)
        self.generation = 0  # NVIDIA's major compute capability
        self.torch = torch.device(name)
        self.quant_kernels = QuantKernels.NONE  # torch's int8 matmul on a CPU can be far slower than dequantising
        self.int8_kernel: str | None = None  # the label of the int8 matmul that passed its trial
        self.int8_obstacle: str | None = None  # why an accelerator has none to try, and the remedy

    def describe(self) -> DeviceFacts:
        tflops = self._measure_tflops(torch.float32)
        capacity = psutil.virtual_memory().total
        return DeviceFacts(self.name, "CPU", tflops, bfloat16=True, has_library=True, peers=(), capacity=capacity)

    def memory(self) -> tuple[int, int] | None:
        """Return the bytes that are free and those that this process holds, or None where weights stay mapped."""
        return None

    def used(self) -> int:
        """Return the bytes that this process holds. It makes no driver call, so a hung device does not block it."""
        return int(psutil.Process().memory_info().rss)

    def forbid_spilling(self, free_bytes: int) -> None:
        """Make allocations beyond `free_bytes` fail, where the driver would quietly put them in host memory."""

    def synchronize(self) -> None:
        """Wait for queued work."""

    def release(self) -> None:
        """Hand cached memory back to the driver."""

    def pin(self, buffer: Tensor) -> None:
        """Page-lock host memory for the life of the process, so that copies to and from it use DMA."""

    def side_stream(self, lane: str = "exchange") -> SideStream:
        """Return a context for another thread, whose copies follow the work queued so far and overlap what comes next.

        Copies in one lane do not wait for those in another.
        """
        return nullcontext

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copy weights from ordinary host memory to a contiguous tensor on the device, on the current stream."""
        target.copy_(source)

    def copy_both_ways(self, leaving: Copies, arriving: Copies) -> None:
        """Copy to the host and from it, at the same time. Both are complete when it returns."""
        for target, source in (*leaving, *arriving):
            target.copy_(source)

    def start_arriving(self, arriving: Copies) -> Fence:
        """Start copies from the host. They are complete after the fence, and after the next `copy_both_ways`."""
        self.copy_both_ways([], arriving)
        return lambda: None

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        """Run `work` once, and return its result with the seconds until the device has finished it."""
        self.synchronize()
        start = time.perf_counter()
        result = work()
        self.synchronize()
        return time.perf_counter() - start, result

    def seconds(self, work: Callable[[], object]) -> float:
        return self.race([work])[0]

    def race(self, works: Sequence[Callable[[], object]]) -> list[float]:
        """Return each work's best time of a few. They take turns, so that a change of clock speed reaches all alike."""
        least = [math.inf] * len(works)
        for _ in range(8):
            for index, work in enumerate(works):
                least[index] = min(least[index], self.timed(work)[0])
        return least

    def _measure_tflops(self, dtype: torch.dtype) -> float:
        matrix = torch.randn(self._MATMUL_SIDE, self._MATMUL_SIDE, dtype=dtype, device=self.torch)
        return 2 * self._MATMUL_SIDE**3 / self.seconds(lambda: torch.mm(matrix, matrix)) / 1e12

    def _measure_upload(self) -> float:
        data = torch.ones(UPLOAD_PROBE_BYTES, dtype=torch.uint8)
        target = torch.empty_like(data, device=self.torch)
        return data.nbytes / self.seconds(lambda: self.upload(target, data))
