"""The packed formats' own kernels and their trials, with comfy-kitchen's eager backend standing in for a card's."""

import types
from dataclasses import replace

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.backends.eager import w4a8_int8 as eager_w4a8

from h3_core.architecture import Part
from h3_core.checkpoint import demo_variants
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.random_weights import random_weights
from h3_core.ops.reference import REFERENCE_OPS, swiglu
from h3_core.runtime.devices import QuantKernels, Vendor
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import OnDisk, Weights
from h3_core.weights.quant import format_trials, grouped_int
from h3_core.weights.quant.format_trials import with_tried_kernels
from h3_core.weights.quant.int8_input import Int8Input
from support import ascend, layouts, quantise
from support.formula import relative_error

DIT = demo_variants.DIT
QKV, FC2 = "blocks.0.attn.qkv_proj", "blocks.0.mlp.fc2"
X = torch.randn(40, 2 * DIT.ffn, generator=torch.Generator().manual_seed(0))
GROUPED_KERNELS = ("w4a8_int8_linear", "_dequant_int4_grouped_to_int8")
KERNELS = dict.fromkeys(quantise.GROUPED, GROUPED_KERNELS)
KERNELS |= {"w4a4": ("convrot_w4a4_linear",), "mxfp8": ("quantize_mxfp8",)}
# What rounding Gaussian activations costs: 8 bits lose 0.8%, 3 bits of mantissa 2.7%, and 4 bits about 13%.
ROUNDING = {"w4a4": 0.17, "mxfp8": 0.04}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each kind, a transformer with two such layers, and its plain tensors."""
    folder, files = tmp_path_factory.mktemp("formats"), {}
    tensors = {name: torch.from_numpy(x) for name, x in random_weights(DIT, FusedOrder.STACKED).items()}
    for kind in KERNELS:
        stored, plain = quantise.file(tensors, {f"{QKV}|{FC2}": kind})
        path = layouts.save(folder / f"minimax_h3_fl2va_{kind}.safetensors", stored)
        files[kind] = open_checkpoint(path, {}).components[Part.DIT], plain
    return files


@pytest.fixture
def backend(monkeypatch):
    """What passes for the compiled backend. No CPU has MXFP8's product, so its definition stands in for it."""

    def scaled_mm(a, b, tiles_a, tiles_b, out_dtype):
        assert b.T.is_contiguous() and tiles_a.dtype == tiles_b.dtype == torch.float8_e8m0fnu
        pairs = (a, tiles_a), (b.T, tiles_b)
        return F.linear(*(comfy_kitchen.dequantize_mxfp8(*pair, torch.float32) for pair in pairs)).to(out_dtype)

    backend = types.SimpleNamespace(**dict.fromkeys(("w4a8_int8_linear", "convrot_w4a4_linear", "quantize_mxfp8")))
    backend._dequant_int4_grouped_to_int8 = eager_w4a8._dequant_int4_grouped_to_int8
    for module in (format_trials, grouped_int):
        monkeypatch.setattr(module, "import_kitchen_backend", lambda: backend)
    monkeypatch.setattr(format_trials, "compiled_backend", lambda function: "cuda")
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return backend


@pytest.fixture
def card(posing):
    device = posing(Vendor.NVIDIA, generation=12)
    device.quant_kernels = QuantKernels.INT8 | QuantKernels.FLOAT4
    return device


def weights_on(device, component, dtype=torch.bfloat16):
    return Weights(OnDisk(with_tried_kernels(component, device)), torch.device("cpu"), dtype, device.quant_kernels)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("kind", KERNELS)
def test_a_formats_kernel_adds_only_the_rounding_of_activations(files, backend, card, monkeypatch, caplog, kind):
    component, plain = files[kind]
    weights = weights_on(card, component)
    assert weights.source.schemes[FC2].kernels == KERNELS[kind] and not warnings_in(caplog)
    monkeypatch.delattr(comfy_kitchen, "int8_linear")
    layer = weights.linear(FC2, DIT.ffn, DIT.hidden, rows=range(128, 256), columns=range(300, DIT.ffn))
    layer = layer.map(torch.Tensor.contiguous)  # as an upload leaves it
    x = X[:, 300 : DIT.ffn].bfloat16()
    limit = ROUNDING.get(kind, 0.012)
    assert limit / 3 < relative_error(layer(x), F.linear(x.float(), plain[f"{FC2}.weight"][128:, 300:])) < limit


@pytest.mark.parametrize("kind", [*quantise.GROUPED, "w4a4"])
def test_without_its_kernel_a_packed_layer_still_multiplies_in_int8(files, backend, card, monkeypatch, caplog, kind):
    component, plain = files[kind]
    x = X[:, : DIT.ffn].bfloat16()
    expected = F.linear(x.float(), plain[f"{FC2}.weight"])
    vars(backend).clear()
    assert 0.004 < relative_error(weights_on(card, component).linear(FC2, DIT.ffn, DIT.hidden)(x), expected) < 0.012
    assert ["this version lacks it" in warning for warning in warnings_in(caplog)] == [True] * len(KERNELS[kind])
    card.quant_kernels = QuantKernels.ASCEND_INT8
    with ascend.installed(monkeypatch):
        assert 0.004 < relative_error(weights_on(card, component).linear(FC2, DIT.ffn, DIT.hidden)(x), expected) < 0.012


def test_a_kitchen_that_misreads_six_bits_is_trusted_only_with_four(files, backend, card, monkeypatch, caplog):
    real = comfy_kitchen.w4a8_int8_linear

    def four_bits_only(x, codes, *arguments, **options):
        return real(x, codes[:, : x.shape[1] // 2].contiguous(), *arguments, **options)

    monkeypatch.setattr(comfy_kitchen, "w4a8_int8_linear", four_bits_only)
    trusted = {kind: with_tried_kernels(files[kind][0], card).schemes[FC2].kernels for kind in ("w4a8", "w6a8")}
    assert trusted == {"w4a8": GROUPED_KERNELS, "w6a8": GROUPED_KERNELS[1:]}
    [warning] = warnings_in(caplog)
    assert "w4a8_int8_linear for w6a8_int8 (a trial run was off by" in warning


def test_mxfp8_is_dequantised_before_blackwell_without_a_warning(files, backend, card, caplog):
    card.quant_kernels = QuantKernels.INT8
    assert with_tried_kernels(files["mxfp8"][0], card).schemes[FC2].kernels == () and not warnings_in(caplog)


@pytest.mark.parametrize("has_input_act", [True, False])
def test_swiglu_is_fused_into_a_grouped_layer_with_any_kitchen(files, backend, card, monkeypatch, has_input_act):
    real = comfy_kitchen.w4a8_int8_linear

    def older(x, codes, scales, row_scales, codebook, bias, group_size, convrot_groupsize, out_dtype):
        return real(x, codes, scales, row_scales, codebook, None, bias, group_size, convrot_groupsize, out_dtype)

    monkeypatch.setattr(comfy_kitchen, "w4a8_int8_linear", real if has_input_act else older)
    component, plain = files["w6a8"]
    layer = weights_on(card, component, torch.float32).linear(FC2, DIT.ffn, DIT.hidden)
    expected = F.linear(swiglu(X.clone()), plain[f"{FC2}.weight"])
    assert layer.takes_input_as_is and relative_error(layer.int8_linear(X, input_act="swiglu"), expected) < 0.012


@pytest.mark.parametrize("kind", quantise.GROUPED)
def test_some_heads_of_a_grouped_layer_become_one_matrix_that_takes_int8_packets(files, backend, card, kind):
    component, plain = files[kind]
    qkv = weights_on(card, component, torch.float32).qkv(QKV, DIT.hidden, DIT.heads, DIT.head_dim, keep=range(1, 3))
    rows = plain[f"{QKV}.weight"].unflatten(0, (3, DIT.heads, -1))[:, 1:3].flatten(0, 2)
    x, out = X[:, : DIT.hidden], torch.empty(len(X), len(rows))

    def int8_matmul(codes, scales, weight, weight_scales, dtype):
        assert weight.dtype == torch.int8
        return F.linear(codes.float(), weight.float()) * scales * weight_scales.T

    sender = Int8Input.of(qkv.layer)
    for ops in (REFERENCE_OPS, replace(REFERENCE_OPS, int8_matmul=int8_matmul)):
        sender.project(sender.pack(x, ops), out.zero_(), ops)
        assert relative_error(out, qkv.layer(x)) < 1e-4 and relative_error(out, F.linear(x, rows)) < 0.012
