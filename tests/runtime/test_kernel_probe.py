"""Which endings of a trial count against its kernel. A real worker's crash is in pool/test_failures.py."""

import os
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest

from h3_core.runtime import kernel_probe

LABEL = "Triton's a/b"


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_probe, "_marker", None)
    kernel_probe.keep_record(tmp_path, 0, crashed=False)
    return mock.Mock()


def expect(passed_over, device):
    refused = pytest.raises(RuntimeError, match="crashed a worker") if passed_over else nullcontext()
    with refused, kernel_probe.trying(LABEL, device):
        assert not passed_over
    with kernel_probe.trying("another", device):
        pass


@pytest.mark.parametrize("crashed", [True, False])
def test_a_worker_that_was_only_killed_during_a_trial_says_nothing_of_the_kernel(
    device, tmp_path_factory, tmp_path, crashed
):
    with kernel_probe.trying(LABEL, device):
        left_behind = shutil.copytree(tmp_path, tmp_path_factory.mktemp("next") / "scratch")
    kernel_probe.keep_record(left_behind, 0, crashed)
    expect(crashed, device)


def test_a_crash_after_the_trial_says_nothing_either(device, tmp_path):
    expect(False, device)
    kernel_probe.keep_record(tmp_path, 0, crashed=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("spoilt", [True, False])
def test_an_error_ends_the_worker_only_if_it_leaves_the_device_unusable(device, monkeypatch, spoilt):
    monkeypatch.setattr(os, "_exit", mock.Mock(side_effect=SystemExit))
    device.synchronize.side_effect = RuntimeError("an illegal memory access") if spoilt else None
    with pytest.raises(SystemExit if spoilt else ValueError), kernel_probe.trying(LABEL, device):
        raise ValueError
    expect(spoilt, device)
