"""Each provider of the fused operations against the formulas. tests/gpu runs the real kernels."""

import sys

import pytest
import torch

from h3_core.architecture import PUBLISHED_DIT
from h3_core.ops import reference, registry
from h3_core.runtime.devices import Device, QuantKernels, Vendor
from support.ascend import module
from support.formula import check_operations
from support.triton import run_with_triton

PRECISIONS = [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)]  # bfloat16 rounds by 0.002, a few times over


def chosen(vendor, dtype, quant_kernels=QuantKernels.NONE):
    device = Device("cpu")
    device.vendor, device.quant_kernels = vendor, quant_kernels
    result = registry.choose(device, dtype, PUBLISHED_DIT)
    return result.ops, result.providers


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_plain_torch_follows_the_formulas(dtype, tolerance):
    check_operations(reference.REFERENCE_OPS, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_a_gpu_without_triton_takes_comfy_kitchens_kernel_and_plain_torch(monkeypatch, dtype, tolerance):
    """On a CPU, the same call reaches comfy-kitchen's own statement of its kernel."""
    monkeypatch.setitem(sys.modules, "triton", None)
    ops, homes = chosen(Vendor.NVIDIA, dtype, QuantKernels.INT8)
    assert homes == dict.fromkeys(homes, "torch") | dict.fromkeys(("rms_rope_", "quantise_int8"), "comfy-kitchen")
    check_operations(ops, dtype, tolerance)


@pytest.mark.parametrize("interleaves", [False, True])
def test_ascends_operators_are_called_by_their_rules_and_a_wrong_one_is_passed_over(monkeypatch, interleaves):
    def npu_rms_norm(x, gamma, epsilon=1e-6):
        scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        assert x.dtype == gamma.dtype and gamma.shape == x.shape[-1:]
        return (x * scale * gamma).to(x.dtype), scale

    def npu_rotary_mul(x, cos, sin):
        assert x.ndim == 4 and cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3]) and x.dtype == cos.dtype
        first, second = (x[..., ::2], x[..., 1::2]) if interleaves else x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    def npu_swiglu(x, dim=-1):
        assert x.is_contiguous() and x.numel() and x.shape[dim] % 2 == 0
        gate, value = x.float().chunk(2, dim)
        return (gate * gate.sigmoid() * value).to(x.dtype)

    module(monkeypatch, "torch_npu", npu_rms_norm=npu_rms_norm, npu_rotary_mul=npu_rotary_mul, npu_swiglu=npu_swiglu)
    monkeypatch.delitem(sys.modules, "h3_core.ops.ascend_ops", raising=False)
    ops, homes = chosen(Vendor.ASCEND, torch.bfloat16)
    assert homes["rms_modulate"] == homes["swiglu"] == "torch_npu"
    assert homes["rms_rope_"] == ("torch" if interleaves else "torch_npu")
    check_operations(ops, *PRECISIONS[1])


def test_the_triton_kernels_follow_the_formulas_triton_opss_interpreter():
    script = """if True:
        import torch
        from h3_core.architecture import PUBLISHED_DIT
        from h3_core.runtime.devices import Device
        from h3_core.runtime.devices import Vendor
        from h3_core.ops import registry
        from support.formula import check_operations
        device = Device("cpu")
        device.vendor = Vendor.AMD
        for dtype, tolerance in ((torch.float32, 1e-6), (torch.float16, 5e-4)):
            chosen = registry.choose(device, dtype, PUBLISHED_DIT)
            assert list(chosen.providers.values()).count("Triton") == 4
            check_operations(chosen.ops, dtype, tolerance)
    """
    run_with_triton(script, TRITON_INTERPRET="1")


def test_they_compile_for_a_real_card(tmp_path):
    script = """if True:
        import triton
        from triton.backends.compiler import GPUTarget
        from h3_core.ops import triton_ops as own
        sizes = {"WIDTH": 128, "PAIRS": 48, "HALF": 64, "REST": 32, "GROUP": own.HEADS, "BLOCK": 8192}
        types = dict.fromkeys("x out weight table h gates freqs_cis gate_and_value".split(), "*bf16")
        types |= dict.fromkeys(sizes, "constexpr") | {"index": "*i32", "eps": "fp32"}
        for kernel in (own._rms_modulate, own._gated_add, own._rms_rope, own._swiglu):
            signature = {name: types.get(name, "i32") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in sizes.items() if k in signature})
            assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
    """
    run_with_triton(script, TRITON_CACHE_DIR=str(tmp_path))
