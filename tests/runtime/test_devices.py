"""The device interface. The accelerator APIs are mocks limited to functions that their vendors publish."""

import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import call, create_autospec

import pytest
import torch

from h3_core import H3Error
from h3_core.runtime.accelerator import Accelerator
from h3_core.runtime.devices import (
    Device,
    QuantKernels,
    Vendor,
    resolve_devices,
    vendor_of,
    worker_environment,
)
from support import ROOT


@pytest.mark.parametrize("count", [1, 2, 5])
def test_auto_takes_every_visible_card(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert resolve_devices("auto") == tuple(f"cuda:{index}" for index in range(count))


def test_names_are_tidied_and_remote_devices_come_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert resolve_devices(" remote, CUDA:1 ,cuda,cuda:1") == ("cuda:1", "cuda:0", "cuda:1", "remote")
    assert resolve_devices([torch.device("cpu"), "cpu:0"]) == ("cpu", "cpu")


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("cuda:2", "sees 2 cuda device.*CUDA_VISIBLE_DEVICES"),
        ("cpu,cuda:0", "mixes kinds"),
        ("remote", "on this machine"),
        (3, "Write it like"),
    ],
)
def test_impossible_devices_are_explained(monkeypatch, devices, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(H3Error, match=message):
        resolve_devices(devices)


def test_an_npu_without_torch_npu_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(H3Error, match="need torch_npu"):
        resolve_devices("npu:0")


def test_a_rocm_torch_means_amd(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert vendor_of("cuda:0") is Vendor.AMD


def test_workers_keep_the_masks_and_lose_only_comfyuis_allocator():
    masks = {"CUDA_VISIBLE_DEVICES": "2,3", "ASCEND_RT_VISIBLE_DEVICES": "4,5", "HCCL_BUFFSIZE": "64"}
    allocator = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,backend:cudaMallocAsync",
        "PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync",
    }
    environment = worker_environment(masks | allocator, "cuda:0")
    assert environment.items() >= masks.items() and "PYTORCH_ALLOC_CONF" not in environment
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


@pytest.mark.parametrize(("generation", "bfloat16"), [(7, False), (8, True)])
def test_a_gpu_describes_itself_through_torchs_own_signatures(monkeypatch, generation, bfloat16):
    answers = {
        "device_count": 3,
        "memory_reserved": 2,
        "get_device_name": "Card",
        "mem_get_info": (5, 9),
        "get_device_capability": (generation, 0),
    }
    for name in (*answers, "set_device", "empty_cache", "can_device_access_peer"):
        monkeypatch.setattr(
            torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=answers.get(name))
        )
    torch.cuda.can_device_access_peer.side_effect = lambda own, other: other == 2
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(Accelerator, "_measure_tflops", lambda self, dtype: 1.0)
    monkeypatch.setattr(Accelerator, "_measure_upload", lambda self: 1.0)
    device = Accelerator("cuda:1")
    facts = device.describe()
    assert (device.memory(), facts.peers, facts.bfloat16) == ((5, 2), ("cuda:2",), bfloat16)
    torch.cuda.set_device.assert_called_once_with(torch.device("cuda:1"))


@pytest.mark.parametrize(
    ("capability", "cuda", "expected"),
    [
        ((7, 0), "13.0", QuantKernels.NONE),
        ((8, 6), "13.0", QuantKernels.INT8 | QuantKernels.UNPACK),
        ((8, 9), "13.2", QuantKernels.INT8 | QuantKernels.UNPACK | QuantKernels.FLOAT8),
        ((12, 0), "13.0", QuantKernels.INT8 | QuantKernels.UNPACK | QuantKernels.FLOAT8 | QuantKernels.FLOAT4),
        ((9, 0), "12.8", QuantKernels.NONE),
    ],
)
def test_low_precision_kernels_need_the_card_and_the_cuda_for_them(monkeypatch, capability, cuda, expected):
    for name, answer in (("set_device", None), ("Stream", None), ("get_device_capability", capability)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert Accelerator("cuda:0").quant_kernels == expected


def test_an_npu_is_opened_as_torch_npu_documents(tmp_path):
    """In a process of its own, because teaching torch the name "npu" cannot be undone."""
    (tmp_path / "torch_npu.py").write_text(
        """if True:
        import os, types, torch
        calls, torch.npu = [], types.SimpleNamespace()
        torch.utils.rename_privateuse1_backend("npu")
        vars(torch.npu).update(
            device_count=lambda: len(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")),
            set_device=lambda device: calls.append(str(device)),
            set_compile_mode=lambda jit_compile=False: calls.append(jit_compile),
            Stream=object,
            conv=types.SimpleNamespace(allow_hf32=True),
            memory_reserved=lambda device=None: 1,
            is_bf16_supported=lambda including_emulation=False: True,
            can_device_access_peer=lambda device_id, peer_device_id: True,
            get_device_name=lambda device_name=None: "Ascend910B",
            mem_get_info=lambda device=None: (60, 64),
            empty_cache=lambda: None,
        )
        """
    )
    script = """if True:
        import os, sys
        sys.path.insert(0, sys.argv[1])
        os.environ.update(ASCEND_RT_VISIBLE_DEVICES="4,6", CUDA_VISIBLE_DEVICES="")
        from h3_core.runtime import accelerator, devices
        accelerator.Accelerator._measure_tflops = accelerator.Accelerator._measure_upload = lambda *_: 1.0
        assert "torch_npu" not in sys.modules
        names = devices.resolve_devices("auto")
        device = accelerator.open_device(names[1])
        facts = device.describe()
        assert not sys.modules["torch"].npu.conv.allow_hf32
        print(names, devices.library_of(names[1]), sys.modules["torch_npu"].calls, end=" ")
        print(facts.model, device.memory(), facts.peers)
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True)
    assert output.strip() == "('npu:0', 'npu:1') hccl ['npu:1', False] Ascend910B (60, 1) ('npu:0',)"


def test_a_race_is_fair_while_the_machine_slows_down(monkeypatch):
    """Timed one after the other, the slower work would have all the machine's fast spell and win."""
    now = [0.0]

    def work(cost):
        now[0] += cost * (1 if now[0] < 20 else 2)

    with monkeypatch.context() as patch:
        patch.setattr("h3_core.runtime.devices.time.perf_counter", lambda: now[0])
        seconds = Device("cpu").race([lambda: work(3), lambda: work(2)])
    assert seconds == [3, 2]


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "CPU-only build.*whl/cu130"), ("13.0", "driver supports CUDA 13.0")]
)
def test_the_warning_that_there_is_no_gpu_names_the_likely_cause(monkeypatch, caplog, cuda, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    assert resolve_devices("auto") == ("cpu",) and re.search(cause, caplog.text)
    with pytest.raises(H3Error, match="does not exist" if cuda else cause):
        resolve_devices("cuda:0")


@pytest.mark.parametrize(
    ("system", "release", "capped"),
    [("win32", "11", True), ("linux", "6.6.87.2-microsoft-standard-WSL2", True), ("linux", "6.8.0-generic", False)],
)
def test_the_allocator_is_capped_where_the_driver_would_spill(monkeypatch, system, release, capped):
    answers = {"set_device": None, "Stream": None, "get_device_capability": (8, 9), "mem_get_info": (0, 16 * 2**30)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    cap = create_autospec(torch.cuda.set_per_process_memory_fraction)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", cap)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr("h3_core.runtime.accelerator.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr("platform.release", lambda: release)
    Accelerator("cuda:1").forbid_spilling(int(12.25 * 2**30))
    assert cap.call_args_list == [call(0.75, 1)] * capped
