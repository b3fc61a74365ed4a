"""The parts of the check for a real GPU that can be held to something without one."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import default_files, gpu_check, peers
from benchmarks.model import shapes_of
from h3_core import SparseConfig
from h3_core.attention.backends import sdpa
from h3_core.attention.pattern import Position
from h3_core.attention.sparse.training_free import SolFamily
from h3_core.geometry import ClipShape
from h3_core.model.conditioning import Conditioning
from h3_core.model.packing import Packing
from h3_core.runtime.devices import Device
from h3_core.weights.safetensors_file import DTYPES
from support.formula import relative_error
from support.holes import published
from support.workers import alive, eventually

NEVER_READ = r"logs_proj|mask_token"  # published tensors that only training uses


@pytest.mark.parametrize("file", default_files.FILES)
def test_a_made_up_file_has_the_published_files_tensors(monkeypatch, file):
    expected = {
        name: (DTYPES[dtype], tuple(shape))
        for name, (dtype, shape) in published(Path(file).stem)["tensors"].items()
        if not re.search(NEVER_READ, name)
    }

    def no_values(config, qkv):
        return {name: torch.empty(shape, device="cpu").numpy() for name, shape in shapes_of(config).items()}

    # The values take gigabytes and much time, and the shapes do not depend on them.
    monkeypatch.setattr(default_files, "random_weights", no_values)
    with torch.device("meta"):
        state = default_files.FILES[file](None)
    assert {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()} == expected


def test_comfyui_is_given_the_same_sol_as_ours():
    packing = Packing(Conditioning(torch.zeros(70, 8), torch.ones(70, dtype=torch.long)), ClipShape(512, 256, 22))
    config = SparseConfig(min_tokens=0)
    q, k, v = torch.randn(3, len(packing), 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    ours = SolFamily(config).build(packing.segments, sdpa.plain, Device("cpu"), torch.float32, 128)
    expected = ours(q, k, v, Position())[0].flatten(1)
    theirs = peers._sol_attention(config, packing, None, *(x.transpose(0, 1)[None] for x in (q, k, v)), 2)
    assert relative_error(theirs[0], expected) < 0.01
    assert relative_error(sdpa.plain(q, k, v, False)[0].flatten(1), expected) > 0.1


def test_a_part_that_hangs_is_stopped_with_its_workers_and_keeps_its_figures(tmp_path):
    script = f"""
import json, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
with open({str(tmp_path / "stuck.jsonl")!r}, "w") as file:
    print(json.dumps(dict(measure="Worker", value=str(worker.pid))), file=file)
time.sleep(600)
"""
    outcome, worker = gpu_check.run_part(gpu_check.Part("stuck", ["-c", script]), 3, tmp_path)
    assert outcome.met is False and "its time was up" in outcome.value
    eventually(lambda: not alive(int(worker.value)))


def test_the_check_goes_on_past_a_failure_and_says_what_it_skipped(monkeypatch, tmp_path):
    doctors_rows = "print('| fp8 | host | FAILED |\\n| int8 | host | ok     |'); raise SystemExit(1)"
    parts = [
        gpu_check.Part("tests", ["-c", "pass"], needs="no_such_package"),
        gpu_check.Part("doctor", ["-c", doctors_rows]),
        gpu_check.Part("main_job", ["-c", "pass"]),
    ]
    monkeypatch.setattr(gpu_check, "all_parts", lambda device, logs: parts)
    monkeypatch.setattr("sys.argv", ["gpu_check", "--device", "cpu", "--logs", str(tmp_path)])
    assert gpu_check.main() == 1
    summary = re.sub(r" +", " ", (tmp_path / "summary.md").read_text())
    assert "| tests | Outcome | skipped, since no_such_package is not installed | |" in summary
    assert "| doctor | Checks | 1 passed, 1 failed | |" in summary
    assert "| doctor | Check | fp8 host FAILED | FAILED |" in summary
    assert re.search(r"\| main_job \| Outcome \| exit code 0, after \d+ s \| ok \|", summary)
