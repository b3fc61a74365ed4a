"""The trials of the kernels for quantised layers, on a CPU that poses as an accelerator."""

import logging
import sys

import comfy_kitchen
import pytest
import torch

from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.runtime.devices import QuantKernels, Vendor
from h3_core.weights.quant import minifloat
from h3_core.weights.quant.trials import verify_quant_kernels
from h3_core.worker.model_cache import ModelCache
from support import ascend, layouts, quantise

KITCHEN = QuantKernels.INT8 | QuantKernels.UNPACK
EAGER_INT8_LINEAR = comfy_kitchen.int8_linear


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def card(posing):
    device = posing(Vendor.NVIDIA, generation=8)
    device.quant_kernels = KITCHEN
    return device


@pytest.fixture
def compiled(monkeypatch):
    """comfy-kitchen's eager backend is registered as the CUDA one too, so that it takes CPU tensors."""
    registry = comfy_kitchen.registry
    monkeypatch.setitem(registry._backends, "cuda", registry._backends["eager"])
    monkeypatch.setitem(registry._capabilities, "cuda", registry._capabilities["eager"])
    monkeypatch.setattr(registry, "_constraints", {})


def test_a_kernel_that_passes_is_named_and_folds(card, compiled, caplog):
    verify_quant_kernels(card)
    assert card.quant_kernels == KITCHEN | QuantKernels.FOLDING
    assert card.int8_kernel == "comfy-kitchen (cuda)" and not warnings_in(caplog)


def test_the_eager_backend_is_not_trusted_and_the_warning_has_the_remedy(card, caplog):
    verify_quant_kernels(card)
    assert card.quant_kernels == QuantKernels.NONE and card.int8_kernel is None
    assert "only its eager backend" in warnings_in(caplog)[0] and "Reinstall comfy-kitchen" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("ignored", "left"), [("convrot", QuantKernels.UNPACK), ("input_act_eps", KITCHEN), ("residual", KITCHEN)]
)
def test_a_kernel_that_ignores_an_argument_is_found_out(card, compiled, monkeypatch, caplog, ignored, left):
    def int8_linear(*arguments, input_act_weight=None, residual=None, **options):
        options |= {"input_act_weight": input_act_weight, "residual": residual}
        options.pop(ignored, None)
        return EAGER_INT8_LINEAR(*arguments, **options)

    monkeypatch.setattr(comfy_kitchen, "int8_linear", int8_linear)
    verify_quant_kernels(card)
    [warning] = warnings_in(caplog)
    assert card.quant_kernels == left and "off by" in warning


def test_an_older_kitchen_multiplies_without_folding_and_without_a_warning(card, compiled, monkeypatch, caplog):
    def int8_linear(x, weight, scale, bias, dtype, convrot, convrot_groupsize, input_act=None):
        return EAGER_INT8_LINEAR(x, weight, scale, bias, dtype, convrot, convrot_groupsize, input_act)

    monkeypatch.setattr(comfy_kitchen, "int8_linear", int8_linear)
    verify_quant_kernels(card)
    assert card.quant_kernels == KITCHEN and not warnings_in(caplog)


@pytest.mark.parametrize(("seconds", "decoder"), [((1, 2), QuantKernels.ARITHMETIC), ((2, 1), QuantKernels.NONE)])
def test_ascend_gets_its_int8_matmul_and_the_faster_way_of_decoding(posing, monkeypatch, caplog, seconds, decoder):
    npu = posing(Vendor.ASCEND, seconds=seconds)
    with ascend.installed(monkeypatch):
        verify_quant_kernels(npu)
    assert npu.quant_kernels == QuantKernels.ASCEND_INT8 | decoder
    assert npu.int8_kernel == "torch_npu" and not warnings_in(caplog)


def test_an_npu_without_the_operator_dequantises_and_says_so(posing, monkeypatch, caplog):
    npu = posing(Vendor.ASCEND)
    with ascend.installed(monkeypatch):
        del sys.modules["torch_npu"].npu_quant_matmul
        verify_quant_kernels(npu)
    [warning] = warnings_in(caplog)
    assert npu.quant_kernels == QuantKernels.NONE and "npu_quant_matmul" in warning and "Atlas A2" in warning


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_arithmetic_decodes_every_finite_float8_as_torch_does(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(dtype).float()
    finite = expected.isfinite()
    assert minifloat.computed(codes, str(dtype).removeprefix("torch."))[finite].equal(expected[finite])


def test_a_card_with_no_int8_kernel_warns_once_and_only_of_an_int8_file(posing, single_files, tmp_path, caplog):
    device = posing(Vendor.NVIDIA)
    device.int8_obstacle = "Install that package."
    models = ModelCache(device, {})
    tensors = quantise.transformer(single_files["model"], "pruned int8")
    int8 = layouts.save(tmp_path / "minimax_h3_fl2va_int8.safetensors", tensors)
    for path in (single_files["model"], int8, int8):
        models[open_checkpoint(path, {}).components[Part.DIT].address]
    [warning] = warnings_in(caplog)
    assert "transformer's int8 layers are dequantised" in warning and warning.endswith("Install that package.")
