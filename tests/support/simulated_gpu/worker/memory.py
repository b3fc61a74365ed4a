"""CUDA tensors with addresses but no memory behind them, pinned host buffers, and the launches that use either."""

import functools
import math
import os
import sys
import threading
import weakref
from pathlib import Path

import torch

from ..record import Access, Work
from .allocator import ALLOCATOR
from .recorder import CURRENT, RECORDER

_PINNED = {}  # a range of host addresses -> its space, and where it starts in that space


class UnwrittenMemoryError(BaseException):
    """It is no Exception, so that a kernel trial cannot take it for a kernel that does not work."""


class Buffer:
    """What is known of one allocation."""

    def __init__(self, block, keeps_values):
        self.block = block
        self.written = range(0)  # from the first byte that was written to the last
        self.values = torch.zeros(block.size, dtype=torch.uint8).untyped_storage() if keeps_values else None


def _keeps_values(size, dtype):
    """Indices, masks and the transport's probe decide what the host does next, so they are computed on the CPU."""
    steers_the_host = dtype in (torch.bool, torch.int32, torch.int64) or (dtype is torch.float32 and len(size) == 1)
    return math.prod(size) <= (2**22 if steers_the_host else 256)


def _span(size, stride):
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def new_tensor(size, stride, dtype):
    device = torch.device("cuda", RECORDER.card)
    nbytes = _span(size, stride) * dtype.itemsize
    block = ALLOCATOR.allocate(max(nbytes, 1))
    storage = torch._C._construct_storage_from_data_pointer(block.address, device, nbytes)
    storage.buffer = Buffer(block, _keeps_values(size, dtype))
    weakref.finalize(storage, ALLOCATOR.free, block)
    layout = {"size": size, "stride": stride, "storage_offset": 0, "dtype": dtype, "device": device}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def buffer_of(tensor):
    return tensor.untyped_storage().buffer


def has_values(tensor):
    return not tensor.is_cuda or buffer_of(tensor).values is not None


def values_of(tensor):
    """A CPU tensor that shares a CUDA tensor's values, or zeros where it has none."""
    if not tensor.is_cuda:
        return tensor
    if not has_values(tensor):
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(buffer_of(tensor).values, tensor.storage_offset(), tensor.shape, tensor.stride())


def pin(address, length):
    """Memory that several workers map is one space, so that a race between them shows."""
    place = (os.getpid(), address), 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, offset, _, inode = line.split()[:5]
        start, stop = (int(bound, 16) for bound in addresses.split("-"))
        if start <= address < stop and permissions.endswith("s"):
            place = ("shared", inode), int(offset, 16) + address - start
    _PINNED[range(address, address + length)] = place
    return 0


def unpin(address):
    del _PINNED[next(addresses for addresses in _PINNED if addresses.start == address)]
    return 0


def pinned_place(tensor):
    """The space and the offset of a host tensor, or None if it is not pinned."""
    address = tensor.data_ptr()
    for addresses, (space, offset) in list(_PINNED.items()):
        if address in addresses:
            return space, offset + address - addresses.start
    return None


@functools.cache
def _geometry(size, stride, itemsize):
    """In bytes: the distinct elements, the span, and the pitch and the width of the outermost rows."""
    axes = sorted((step, length) for length, step in zip(size, stride, strict=True) if step and length > 1) or [(1, 1)]
    steps, lengths = zip(*axes, strict=True)
    counts = math.prod(lengths), _span(lengths, steps), steps[-1], _span(lengths[:-1], steps[:-1])
    return tuple(count * itemsize for count in counts)


def bytes_of(tensor):
    return _geometry(tensor.shape, tensor.stride(), tensor.itemsize)[0] if tensor.numel() else 0


def _access(tensor, writes, name):
    _, span, pitch, width = _geometry(tensor.shape, tensor.stride(), tensor.itemsize)
    if not tensor.is_cuda:
        space, start = pinned_place(tensor)
        return Access(space, start, start + span, pitch, width, writes)
    buffer, start = buffer_of(tensor), tensor.data_ptr()
    buffer.block.threads.add(threading.get_ident())
    written = buffer.written or range(start, start)
    if writes:
        buffer.written = range(min(written.start, start), max(written.stop, start + span))
    elif start >= written.stop or start + span <= written.start:
        raise UnwrittenMemoryError(f"{name} at {_caller()[0]} reads memory that nothing has written")
    return Access((os.getpid(), buffer.block.segment.start), start, start + span, pitch, width, writes)


@functools.cache
def _origin(code):
    if "comfy_kitchen/backends/eager" in code.co_filename:  # the CUDA backend also borrows helpers from there
        return "eager" if code.co_name in sys.modules["comfy_kitchen.backends.eager"].__all__ else "library"
    libraries = "site-packages/", "comfy_kitchen/", "simulated_gpu/worker/"
    return "library" if any(library in code.co_filename for library in libraries) else "caller"


def _caller():
    """The innermost line outside any library, and whether it got here through comfy-kitchen's eager backend."""
    frame, eager = sys._getframe(), False
    while (origin := _origin(frame.f_code)) != "caller":
        eager |= origin == "eager"
        frame = frame.f_back
    return sys.intern(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"), eager


def launch(name, kind, backend, reads, writes, *, computed=False, moved=None, **counts):
    """Record a kernel or a copy on the current stream. Unless they were `computed`, its results have no values."""
    uses = [(tensor, False) for tensor in reads] + [(tensor, True) for tensor in writes]
    tracked = [
        (tensor, writing) for tensor, writing in uses if tensor.numel() and (tensor.is_cuda or pinned_place(tensor))
    ]
    accesses = tuple(_access(tensor, writing, name) for tensor, writing in tracked)
    for tensor in writes:
        if tensor.is_cuda and not computed:
            buffer_of(tensor).values = None
    source, eager = _caller()
    backend = "kitchen eager" if eager else CURRENT.backend or backend
    moved = sum(bytes_of(tensor) for tensor, _ in uses) if moved is None else moved
    work = Work(name, kind, backend, moved, accesses=accesses, allocated=ALLOCATOR.allocated, source=source, **counts)
    if kind == "host copy":
        RECORDER.on_thread(work=work)
    else:
        CURRENT.stream.queue(work)
