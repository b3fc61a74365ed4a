"""Host memory as Windows counts it, where the pages of a mapped file are not available while a process has them.

Linux counts those pages as available throughout, because it can take them back at any time.
"""

import ctypes
import functools
import sys
from typing import Any

import psutil

CURRENT_PROCESS = ctypes.c_void_p(-1)


class _MemoryCounters(ctypes.Structure):
    """Windows' PROCESS_MEMORY_COUNTERS_EX2."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("page_faults", ctypes.c_uint32),
        ("peak_working_set", ctypes.c_size_t),
        ("working_set", ctypes.c_size_t),
        ("quotas_and_commit", ctypes.c_size_t * 7),
        ("private_working_set", ctypes.c_size_t),
        ("shared_commit", ctypes.c_uint64),
    )


@functools.cache
def _kernel32() -> Any:
    return vars(ctypes)["WinDLL"]("kernel32")  # ctypes has the name only on Windows


def trim_working_set(address: int, length: int) -> None:
    """On Windows, hand a range of mapped pages back to the page cache.

    VirtualUnlock does that for pages that were never locked. It then reports an error, which means nothing here.
    """
    _kernel32().VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(length))


def available_ram() -> int:
    """Return the bytes of RAM that could hold weights, with those that hold this process's mapped files already."""
    available = int(psutil.virtual_memory().available)
    if sys.platform == "win32":
        available += _mapped_working_set()
    return available


def _mapped_working_set() -> int:
    counters = _MemoryCounters(size=ctypes.sizeof(_MemoryCounters))
    succeeded = _kernel32().K32GetProcessMemoryInfo(CURRENT_PROCESS, ctypes.pointer(counters), counters.size)
    if not succeeded or not counters.private_working_set:  # an older Windows does not fill in that field
        return 0
    return int(counters.working_set - counters.private_working_set)
