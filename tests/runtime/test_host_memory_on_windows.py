"""Mapped pages on Windows, against a stand-in for the two functions of kernel32."""

import ctypes
import mmap
import struct
from types import SimpleNamespace

import pytest
import torch

from h3_core.runtime import host_memory
from h3_core.weights import safetensors_file
from support import layouts


@pytest.fixture
def kernel32(monkeypatch):
    library = SimpleNamespace()
    monkeypatch.setattr(host_memory, "_kernel32", lambda: library)
    for module in (host_memory, safetensors_file):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    return library


def test_forgetting_a_tensor_trims_its_pages_from_the_working_set(kernel32, tmp_path):
    ranges = []
    kernel32.VirtualUnlock = lambda address, length: ranges.append((address.value, address.value + length.value))
    path = layouts.save(tmp_path / "two.safetensors", {"a": torch.zeros(5000), "b": torch.ones(5000)})
    stored = safetensors_file.read_header(path).tensors["b"]
    mapper = safetensors_file.Mapper()
    tensor = mapper.view(stored)
    mapper.forget(stored)
    assert ranges == [(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + 20_000)]


@pytest.mark.parametrize(("private", "available"), [(300, 1700), (0, 1000)], ids=["new", "old"])
def test_mapped_pages_count_as_available_where_windows_tells_them_apart(kernel32, monkeypatch, private, available):
    def fill_in(process, counters, size):
        """PROCESS_MEMORY_COUNTERS_EX2 is two DWORDs, ten SIZE_Ts and a ULONG64."""
        packed = struct.pack("2I10NQ", size, 1, 9000, 1000, *[5] * 7, private, 6)
        assert size == len(packed) and process.value == 2**64 - 1
        ctypes.memmove(counters, packed, size)
        return 1

    kernel32.K32GetProcessMemoryInfo = fill_in
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert host_memory.available_ram() == available
