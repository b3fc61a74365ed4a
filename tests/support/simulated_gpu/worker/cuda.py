"""Stand-ins for `torch.cuda`, for pinned memory and for the clock by which a worker times its card."""

import time
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from ..machine import GIB
from . import memory
from .allocator import ALLOCATOR
from .recorder import CURRENT, MACHINE, RECORDER, STREAMS, Event, Stream

_empty, _copy = torch.empty, torch.Tensor.copy_
LARGE_COPY_BYTES = 2**20


def _set_device(device):
    RECORDER.card = device if isinstance(device, int) else torch.device(device).index or 0


@contextmanager
def _on_stream(stream):
    previous = CURRENT.stream
    CURRENT.stream = stream or previous
    try:
        yield
    finally:
        CURRENT.stream = previous


def _set_memory_fraction(fraction, device=None):
    ALLOCATOR.limit = min(ALLOCATOR.capacity, int(fraction * MACHINE.card.gib * GIB))


def _reset_peak(device=None):
    ALLOCATOR.peak = ALLOCATOR.allocated


def _empty_maybe_pinned(*size, pin_memory=False, **options):
    tensor = _empty(*size, **options)
    if pin_memory:
        memory.pin(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), memory.unpin, tensor.data_ptr())
    return tensor


def _pinned_copy(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def _copy_maybe_staging(target, source, non_blocking=False):
    """A host copy to or from pinned memory is recorded. A large one into it is left out: the card keeps no values."""
    if torch.is_tensor(source) and target.is_cpu and source.is_cpu and (target.is_pinned() or source.is_pinned()):
        memory.launch("copy_", "host copy", "host", [source], [target], moved=target.nbytes)
        if target.is_pinned() and target.nbytes > LARGE_COPY_BYTES:
            return target
    return _copy(target, source, non_blocking)


def install():
    card = MACHINE.card
    properties = SimpleNamespace(
        name=f"NVIDIA {MACHINE.model}",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.gib * GIB,
        multi_processor_count=128,
        L2_cache_size=2**25,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=(227 if card.capability[0] == 9 else 99) * 1024,
    )
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, length, flags: memory.pin(address, length), cudaHostUnregister=memory.unpin
    )
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: MACHINE.cards,
        current_device=lambda: RECORDER.card,
        set_device=_set_device,
        device=lambda device: nullcontext(),
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda including_emulation=True: True,
        can_device_access_peer=lambda device, peer: False,
        cudart=lambda: runtime,
        Stream=Stream,
        Event=Event,
        stream=_on_stream,
        current_stream=lambda device=None: CURRENT.stream,
        default_stream=lambda device=None: STREAMS[0],
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: ALLOCATOR.synchronize(),
        empty_cache=ALLOCATOR.empty_cache,
        mem_get_info=lambda device=None: (ALLOCATOR.capacity - ALLOCATOR.reserved, properties.total_memory),
        memory_reserved=lambda device=None: ALLOCATOR.reserved,
        memory_allocated=lambda device=None: ALLOCATOR.allocated,
        max_memory_allocated=lambda device=None: ALLOCATOR.peak,
        reset_peak_memory_stats=_reset_peak,
        set_per_process_memory_fraction=_set_memory_fraction,
    )
    torch._C._ensureCUDADeviceGuardSet()  # lets C++ switch to a card that is not there
    torch.empty = _empty_maybe_pinned
    torch.Tensor.copy_ = _copy_maybe_staging
    torch.Tensor.is_pinned = lambda tensor: memory.pinned_place(tensor) is not None
    torch.Tensor.pin_memory = _pinned_copy
    torch.Tensor.record_stream = lambda tensor, stream: memory.buffer_of(tensor).block.other_streams.add(stream)
    if MACHINE.windows:
        torch.distributed.is_nccl_available = lambda: False
    time.perf_counter = lambda: RECORDER.clock
