"""Everything that differs between CPUs, NVIDIA and AMD GPUs, and Ascend NPUs. No other module names a vendor's API."""

import importlib
import importlib.util
import logging
import math
import os
import platform
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import H3Error
from .staging import PinnedUploader

log = logging.getLogger("h3_pool")

REMOTE = "remote"  # stands for a device that another machine brings
EXAMPLES = '"auto", "cuda:0,cuda:1", "npu:0,npu:1" or "cpu,cpu"'
MAX_DEVICES = 64
CUDA_INDEX = "https://download.pytorch.org/whl/cu130"
UPLOAD_PROBE_BYTES = 2**26
LIBRARY_BYTES = 2**28  # left outside torch's allocator, for kernels that libraries load at their first use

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


_LEAST_CAPABILITY = {
    QuantKernels.INT8 | QuantKernels.UNPACK: (7, 5),
    QuantKernels.FLOAT8: (8, 9),
    QuantKernels.FLOAT4: (10, 0),
}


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


def _family_of(name: str) -> str:
    return name.partition(":")[0]


def _api(family: str) -> Any:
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
    return int(_api(family).device_count())


def vendor_of(name: str) -> Vendor:
    gpu = Vendor.AMD if torch.version.hip else Vendor.NVIDIA
    return {"cuda": gpu, "npu": Vendor.ASCEND, "cpu": Vendor.CPU}[_family_of(name)]


def library_of(name: str) -> str:
    return _FAMILIES[_family_of(name)].library


def resolve_devices(devices: str | Sequence[str]) -> tuple[str, ...]:
    """One name per rank, this machine's first. Indices count the devices that the visibility masks leave."""
    entries = devices.split(",") if isinstance(devices, str) else devices
    if not isinstance(entries, Sequence):
        raise H3Error(f"devices is {devices!r}. Write it like {EXAMPLES}.")
    names = [str(entry).strip().lower() for entry in entries]
    remote = names.count(REMOTE)
    local = [name for name in names if name != REMOTE]
    local = _all_devices() if local == ["auto"] else [_checked(name) for name in local]
    if not local or len(local) + remote > MAX_DEVICES:
        raise H3Error(f"devices must name 1 to {MAX_DEVICES} devices, one of them on this machine, like {EXAMPLES}.")
    if len({_family_of(name) for name in local}) > 1:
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
    """Judged by its text, because each vendor and library raises its own class."""
    return bool(re.search(r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|can't allocate memory", error))


def worker_environment(parent: Mapping[str, str], device: str) -> dict[str, str]:
    """The parent's environment, visibility masks included, made fit for a worker."""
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
    return environment | (huge_pages(parent) if _family_of(device) == "cpu" else {})


def huge_pages(parent: Mapping[str, str]) -> dict[str, str]:
    """A large tensor on the CPU is fresh memory, which otherwise faults page by page. torch reads this only once."""
    wanted = "THP_MEM_ALLOC_ENABLE" not in parent and os.path.isdir("/sys/kernel/mm/transparent_hugepage")
    return {"THP_MEM_ALLOC_ENABLE": "1"} if wanted else {}


def network_environment(interface: str) -> dict[str, str]:
    """Variables that keep every collective library's sockets on one network interface."""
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
        self.quant_kernels = QuantKernels.NONE  # torch's int8 product on a CPU can be far slower than dequantising
        self.int8_kernel: str | None = None  # the label of the int8 matmul that passed its trial
        self.int8_obstacle: str | None = None  # why an accelerator has none to try, and the remedy

    def describe(self) -> DeviceFacts:
        tflops, capacity = self._measure_tflops(torch.float32), psutil.virtual_memory().total
        return DeviceFacts(self.name, "CPU", tflops, True, True, (), capacity=capacity)

    def memory(self) -> tuple[int, int] | None:
        """The bytes that are free, and those that this process holds. None where weights stay memory-mapped."""
        return None

    def used(self) -> int:
        """The bytes that this process holds. It makes no driver call, so a hung device does not block it."""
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
        """A context for another thread, whose copies follow the work queued so far and overlap what comes next.

        Copies in one lane do not wait for those in another.
        """
        return nullcontext

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copy weights from ordinary host memory to a contiguous tensor on the device, on the current stream."""
        target.copy_(source)

    def copy_both_ways(self, leaving: Copies, arriving: Copies) -> None:
        """To the host and from it, at the same time. Both are complete when it returns."""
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
        """The least seconds of a few tries each. They take turns, so that a change of clock speed reaches all alike."""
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


class Accelerator(Device):
    _MATMUL_SIDE = 6144

    def __init__(self, name: str) -> None:
        self._api = _api(_family_of(name))  # first: torch knows "npu" only once torch_npu is imported
        super().__init__(name)
        self._api.set_device(self.torch)
        self._lanes = defaultdict[str, Any](self._api.Stream)
        self._uploader = PinnedUploader(lambda: self._api.current_stream().record_event())
        # The convolutions that we run in float32 are meant to be float32, not each vendor's shorter default.
        if self.vendor is Vendor.ASCEND:
            self._api.set_compile_mode(jit_compile=False)
            self._api.conv.allow_hf32 = False
        else:
            torch.backends.cudnn.allow_tf32 = False
        capability = self._api.get_device_capability(self.torch) if self.vendor is Vendor.NVIDIA else (0, 0)
        self.generation = capability[0]
        self.int8_obstacle = _int8_obstacle(self.vendor, capability)
        for kernels, least in _LEAST_CAPABILITY.items():
            if capability >= least and not self.int8_obstacle:
                self.quant_kernels |= kernels

    def describe(self) -> DeviceFacts:
        # torch also reports bfloat16 on NVIDIA cards that only emulate it.
        bfloat16 = self.generation >= 8 if self.vendor is Vendor.NVIDIA else bool(self._api.is_bf16_supported())
        tflops, upload = self._measure_tflops(torch.bfloat16 if bfloat16 else torch.float32), self._measure_upload()
        self.release()
        others = [index for index in range(self._api.device_count()) if index != self.torch.index]
        peers = [index for index in others if self._api.can_device_access_peer(self.torch.index, index)]
        return DeviceFacts(
            device=self.name,
            model=self._api.get_device_name(self.torch.index),
            tflops=tflops,
            bfloat16=bfloat16,
            has_library=self.vendor is Vendor.ASCEND or (dist.is_available() and dist.is_nccl_available()),
            peers=tuple(f"{self.torch.type}:{index}" for index in peers),
            upload=upload,
            int8=QuantKernels.INT8 in self.quant_kernels,
            quant_kernels=tuple(name for name, flag in QuantKernels.__members__.items() if flag & self.quant_kernels),
            capacity=int(self._api.mem_get_info(self.torch.index)[1]),
        )

    def memory(self) -> tuple[int, int] | None:
        return int(self._api.mem_get_info(self.torch.index)[0]), self.used()

    def used(self) -> int:
        return int(self._api.memory_reserved(self.torch.index))

    def forbid_spilling(self, free_bytes: int) -> None:
        if sys.platform == "win32" or "microsoft" in platform.release().lower():  # WSL has Windows' driver too
            capacity = self._api.mem_get_info(self.torch.index)[1]
            fraction = min(1.0, max(0, free_bytes - LIBRARY_BYTES) / capacity)
            self._api.set_per_process_memory_fraction(fraction, self.torch.index)

    def synchronize(self) -> None:
        self._api.synchronize()

    def release(self) -> None:
        self._api.empty_cache()

    def pin(self, buffer: Tensor) -> None:
        if self.vendor is Vendor.ASCEND:
            return  # torch_npu cannot register memory that it did not allocate
        if status := int(self._api.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
            log.warning(
                "%s could not page-lock its exchange buffer (error %d); copies will be slower.", self.name, status
            )
            try:  # The runtime keeps the error and raises it at the next launch, so spend it on this one.
                torch.ones(1, device=self.torch)
            except RuntimeError as error:
                log.debug("Cleared: %s", error)

    def upload(self, target: Tensor, source: Tensor) -> None:
        self._uploader(target, source)

    def side_stream(self, lane: str = "exchange") -> SideStream:
        copies, queued = self._lanes[lane], self._api.current_stream().record_event()

        @contextmanager
        def context() -> Iterator[None]:
            self._api.set_device(self.torch)  # the current device is per thread
            with self._api.stream(copies):
                copies.wait_event(queued)
                yield
                copies.synchronize()

        return context

    def copy_both_ways(self, leaving: Copies, arriving: Copies) -> None:
        self.start_arriving(arriving)
        for target, source in leaving:
            target.copy_(source, non_blocking=True)
        self._lanes["arriving"].synchronize()
        self._api.current_stream().synchronize()

    def start_arriving(self, arriving: Copies) -> Fence:
        lane = self._lanes["arriving"]
        lane.wait_event(self._api.current_stream().record_event())  # queued work may still use the targets' memory
        with self._api.stream(lane):
            for target, source in arriving:
                target.copy_(source, non_blocking=True)
        arrived = lane.record_event()
        return lambda: self._api.current_stream().wait_event(arrived)


def _int8_obstacle(vendor: Vendor, capability: tuple[int, int]) -> str | None:
    if vendor is Vendor.ASCEND:
        return None
    if capability < _LEAST_CAPABILITY[QuantKernels.INT8 | QuantKernels.UNPACK]:
        return "The int8 kernel needs an NVIDIA card from Turing on. Use a bf16 file if it fits."
    # comfy-kitchen's kernels are built for CUDA 13, and its stand-ins for them need more memory than dequantising.
    if int((torch.version.cuda or "0").partition(".")[0]) < 13:
        return f"The int8 kernel needs a torch for CUDA 13, not {torch.version.cuda}. Install one from {CUDA_INDEX}."
    if not importlib.util.find_spec("comfy_kitchen"):
        return "The int8 kernel is in comfy-kitchen. Install that package."
    return None


def open_device(name: str) -> Device:
    return Device(name) if vendor_of(name) is Vendor.CPU else Accelerator(name)
