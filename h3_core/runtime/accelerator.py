"""A worker's GPU or NPU. `torch.cuda` and `torch.npu` have nearly the same functions, so one class serves both."""

import importlib.util
import logging
import platform
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .devices import (
    CUDA_INDEX,
    Copies,
    Device,
    DeviceFacts,
    Fence,
    QuantKernels,
    SideStream,
    Vendor,
    family_of,
    vendor_api,
    vendor_of,
)
from .staging import PinnedUploader

log = logging.getLogger("h3_pool")

LIBRARY_BYTES = 2**28  # left outside torch's allocator, for kernels that libraries load at their first use
_LEAST_CAPABILITY = {
    QuantKernels.INT8 | QuantKernels.UNPACK: (7, 5),
    QuantKernels.FLOAT8: (8, 9),
    QuantKernels.FLOAT4: (10, 0),
}


class Accelerator(Device):
    _MATMUL_SIDE = 6144

    def __init__(self, name: str) -> None:
        self._api = vendor_api(family_of(name))  # first: torch knows "npu" only once torch_npu is imported
        super().__init__(name)
        self._api.set_device(self.torch)
        self._lanes = defaultdict[str, Any](self._api.Stream)
        self._uploader = PinnedUploader(lambda: self._api.current_stream().record_event())
        # The audio VAE and dtype=float32 need true float32 convolutions, not each vendor's shorter default.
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
        tflops = self._measure_tflops(torch.bfloat16 if bfloat16 else torch.float32)
        upload = self._measure_upload()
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
        copies = self._lanes[lane]
        queued = self._api.current_stream().record_event()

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
