"""Choosing a kernel. The GPU packages are stand-ins with their real signatures; tests/gpu runs the real ones."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from h3_core import H3Error
from h3_core.attention import registry
from h3_core.attention.backends import sdpa
from h3_core.runtime.devices import Vendor
from support import ROOT, kitchen, oldest_kitchen
from support.ascend import module
from support.formula import attention, relative_error

BF16 = torch.bfloat16


def batched(q, k, v):
    """[1, S, H, D] each -> out [1, S, H, D] and log-sum-exp [1, H, S], as the GPU packages have them."""
    out, lse = attention(q[0], k[0], v[0])
    return out[None].to(q.dtype), lse.T[None]


def flash_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
    return (*batched(q, k, v), None) if return_attn_probs else batched(q, k, v)[0]


def flash_3(q, k, v, softmax_scale=None, causal=False, return_attn_probs=False):
    return batched(q, k, v) if return_attn_probs else batched(q, k, v)[0]


def early_flash_3(q, k, v, softmax_scale=None, causal=False):
    return batched(q, k, v)


def flash_4(q, k, v, softmax_scale=None, causal=False, return_lse=False):
    out, lse = batched(q, k, v)
    return out, lse if return_lse else None


def sage_2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    assert tensor_layout == "NHD"
    return batched(q, k, v) if return_lse else batched(q, k, v)[0]


def sage_1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    k -= k.mean(1, keepdim=True)
    return sage_2(q, k, v, tensor_layout)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_cpu_kernel_matches_the_formula(posing, dtype):
    kernel, attend = registry.choose("auto", posing(Vendor.CPU), dtype, 32, True)
    q, (k, v) = torch.randn(11, 3, 32).to(dtype), torch.randn(17, 2, 3, 32).to(dtype).unbind(1)
    out, lse = attend(q, k, v, True)
    assert (kernel.backend, out.dtype) == ("sdpa", dtype)
    torch.testing.assert_close((out.float(), lse), attention(q, k, v), atol=0.02 if dtype == BF16 else 1e-5, rtol=0)


@pytest.mark.parametrize("kernel", [sdpa.CUDNN, sdpa.FLASH, sdpa.EFFICIENT], ids=lambda kernel: kernel.label)
def test_pytorchs_gpu_operators_accept_our_calls(kernel):
    """On the meta device, torch checks the schema and gives each result its GPU shape."""
    q, k = (torch.empty(rows, 3, 128, dtype=BF16, device="meta") for rows in (37, 53))
    out, lse = kernel.load()(q, k, k, True)
    assert (out.shape, lse.shape, lse.dtype) == ((37, 3, 128), (37, 3), torch.float32)


@pytest.mark.parametrize(
    ("vendor", "generation", "third", "label"),
    [
        (Vendor.NVIDIA, 8, flash_3, "FlashAttention 2"),
        (Vendor.NVIDIA, 9, flash_3, "FlashAttention 3"),
        (Vendor.NVIDIA, 9, early_flash_3, "FlashAttention 3"),
        (Vendor.NVIDIA, 10, flash_3, "FlashAttention 4"),
        (Vendor.AMD, 0, flash_3, "FlashAttention 2"),
    ],
)
@pytest.mark.parametrize("backend", ["fa", "auto"])
def test_the_flash_version_suits_the_card(monkeypatch, posing, backend, vendor, generation, third, label):
    for name, function in (("flash_attn", flash_2), ("flash_attn_interface", third), ("flash_attn.cute", flash_4)):
        module(monkeypatch, name, flash_attn_func=function)
    module(monkeypatch, "sageattention", sageattn=sage_1)  # present, but not exact
    assert registry.choose(backend, posing(vendor, generation), BF16, 32, True)[0].label == label


@pytest.mark.parametrize(
    ("seconds", "earlier", "version"), [((1, 0.9), None, 2), ((1, 0.99), None, 3), ((1, 0.9), "FlashAttention 3", 3)]
)
def test_a_clearly_faster_kernel_wins_unless_the_pool_began_with_another(
    monkeypatch, posing, seconds, earlier, version
):
    for name, function in (("flash_attn", flash_2), ("flash_attn_interface", flash_3)):
        module(monkeypatch, name, flash_attn_func=function)
    kernel, _ = registry.choose("auto", posing(Vendor.NVIDIA, 9, seconds), BF16, 32, True, earlier)
    assert kernel.label == f"FlashAttention {version}"


@pytest.mark.parametrize(
    ("vendor", "generation", "has_flash", "label"),
    [
        (Vendor.NVIDIA, 7, False, "PyTorch memory-efficient"),
        (Vendor.NVIDIA, 8, False, "PyTorch cuDNN"),
        (Vendor.NVIDIA, 9, False, "PyTorch cuDNN"),
        (Vendor.NVIDIA, 12, False, "PyTorch cuDNN"),
        (Vendor.NVIDIA, 7, True, "PyTorch memory-efficient"),
        (Vendor.NVIDIA, 8, True, "PyTorch flash"),
        (Vendor.AMD, 0, False, "PyTorch memory-efficient"),
        (Vendor.AMD, 0, True, "PyTorch flash"),
    ],
)
def test_auto_takes_the_fastest_of_torchs_kernels_with_or_without_flash(
    monkeypatch, posing, vendor, generation, has_flash, label
):
    """torch's Windows builds have no flash attention. Here it is the fastest, and memory-efficient the slowest."""

    def stand_in(kernel, seconds):
        def attend(q, k, v, want_lse):
            if kernel is sdpa.FLASH and not has_flash:
                raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
            return sdpa.CPU_FLASH.load()(q, k, v, want_lse)

        attend.seconds = seconds
        return replace(kernel, load=lambda: attend)

    times = {sdpa.FLASH: 1.0, sdpa.CUDNN: 1.1, sdpa.EFFICIENT: 2.0}
    kernels = [stand_in(kernel, times[kernel]) if kernel in times else kernel for kernel in registry.KERNELS]
    monkeypatch.setattr(registry, "KERNELS", kernels)
    card = posing(vendor, generation)
    card.race = lambda works: [work.func.seconds for work in works]
    assert registry.choose("auto", card, BF16, 8, False).kernel.label == label


def test_a_broken_build_is_passed_over_by_auto_and_refused_by_name(monkeypatch, posing):
    def broken(q, k, v):
        raise RuntimeError("no kernel image is available")

    module(monkeypatch, "flash_attn", flash_attn_func=broken)
    assert registry.choose("auto", posing(Vendor.NVIDIA, 8), BF16, 32, False)[0].backend == "sdpa"
    with pytest.raises(H3Error, match=r"no kernel image.*use attention=sdpa"):
        registry.choose("fa", posing(Vendor.NVIDIA, 8), BF16, 32, False)


def test_a_gpu_without_fused_attention_takes_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(sdpa, "MAX_SCORES", 200)
    q, k, v = torch.randn(3, 17, 3, 8)
    torch.testing.assert_close(sdpa.UNFUSED.load()(q, k, v, False)[0], attention(q, k, v)[0])


def test_a_log_sum_exp_in_base_two_is_caught(monkeypatch, posing):
    module(
        monkeypatch, "flash_attn", flash_attn_func=lambda q, k, v: (batched(q, k, v)[0], batched(q, k, v)[1] * 1.4427)
    )
    with pytest.raises(H3Error, match="a trial run was off"):
        registry.choose("fa", posing(Vendor.NVIDIA, 8), BF16, 32, True)


def test_sage_2_serves_ring(monkeypatch, posing):
    module(monkeypatch, "sageattention", sageattn=sage_2, sageattn_qk_int8_pv_fp16_triton=None)
    assert registry.choose("sage", posing(Vendor.NVIDIA, 8), BF16, 32, True)[0].label == "SageAttention 2"


def test_sage_1_leaves_its_keys_alone_and_is_refused_for_ring(monkeypatch, posing):
    module(monkeypatch, "sageattention", sageattn=sage_1)
    kernel, attend = registry.choose("sage", posing(Vendor.NVIDIA, 8), BF16, 32, False)
    k = torch.ones(5, 2, 32, dtype=BF16)
    attend(k, k, k, False)
    assert kernel.label == "SageAttention 1" and not kernel.lse and k.all()
    with pytest.raises(H3Error, match="version 1"):
        registry.choose("sage", posing(Vendor.NVIDIA, 8), BF16, 32, True)


@pytest.mark.parametrize(("backend", "package"), [("fa", "flash_attn"), ("sage", "sageattention")])
def test_a_missing_package_is_named(monkeypatch, backend, package):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(H3Error, match=f"is not installed. Install .*{package}"):
        registry.candidates(backend, Vendor.NVIDIA, None, False)


def test_int8_attention_takes_our_views_and_is_never_chosen_by_auto(monkeypatch, posing):
    kitchen.pose_as_compiled(monkeypatch)
    card = posing(Vendor.NVIDIA, 8)
    kernel, attend = registry.choose("int8", card, BF16, 128, False)
    monkeypatch.setattr("h3_core.attention.backends.kitchen.MAX_VALUES", 2 * 37 * 128)  # two heads at a time
    q, k, v = torch.randn(37, 3, 5, 128).to(BF16)[:, :, 1:4].unbind(1)  # some heads of one projection
    assert kernel.label == "comfy-kitchen int8"
    assert relative_error(attend(q[:11], k, v, False)[0], attention(q[:11], k, v)[0]) < 0.01
    assert registry.choose("auto", card, BF16, 128, False).kernel.exact and registry.has_faster_kernel(card, BF16)


def test_int8_attention_is_refused_for_ring_and_on_a_card_without_the_kernel(posing):
    card = posing(Vendor.NVIDIA, 8)
    with pytest.raises(H3Error, match=r"no log-sum-exp.*which Ring needs"):
        registry.choose("int8", card, BF16, 128, True)
    with pytest.raises(H3Error, match=r"no int8 attention for this device. It needs an NVIDIA card from RTX 20 on"):
        registry.choose("int8", card, BF16, 128, False)
    assert not registry.has_faster_kernel(card, BF16)


def test_fast_takes_int8_attention_then_sage_then_an_exact_kernel(monkeypatch, posing):
    def fast():
        return registry.choose("fast", posing(Vendor.NVIDIA, 8), BF16, 32, False).kernel

    assert fast().exact
    module(monkeypatch, "sageattention", sageattn=sage_1)
    assert fast().label == "SageAttention 1"
    kitchen.pose_as_compiled(monkeypatch)
    assert fast().label == "comfy-kitchen int8"


def test_the_oldest_comfy_kitchen_is_told_to_update_and_sol_still_runs():
    script = """if True:
        import sys, pytest, torch
        from h3_core import H3Error, SparseConfig
        from h3_core.attention import registry
        from h3_core.attention.sparse.training_free import SolFamily
        from h3_core.runtime.devices import Device, Vendor
        sys.modules["h3_core.attention.sparse.triton_tiles"] = None
        card = Device("cpu")
        card.vendor, card.generation = Vendor.NVIDIA, 8
        with pytest.raises(H3Error, match="came with 0.2.30. Update ComfyUI, or run pip install --upgrade"):
            registry.choose("int8", card, torch.bfloat16, 128, False)
        label, notices = SolFamily(SparseConfig()).describe(card, torch.bfloat16, 128)
        assert label == "Sol (portable, without extra tokens)" and "Update comfy-kitchen" in notices[0]
        assert not registry.has_faster_kernel(card, torch.bfloat16)
    """
    environment = os.environ | {"PYTHONPATH": f"{oldest_kitchen()}{os.pathsep}{ROOT}"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
