"""Attention from oneDNN's products. It runs in float32 too, where the method's own error is not hidden by rounding."""

import math

import pytest
import torch

from h3_core.attention import registry
from h3_core.attention.backends import sdpa
from h3_core.cpu_kernels import onednn
from h3_core.runtime.devices import Vendor
from support.formula import attention, relative_error

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
BF16 = torch.bfloat16
needs_bfloat16 = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    reason="oneDNN has no bfloat16 on this CPU",
)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "KERNELS", [*registry.KERNELS, onednn.KERNEL])


@pytest.fixture
def redone(monkeypatch):
    """The number of queries in each call of torch's flash kernel."""
    counts, flash = [], torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    monkeypatch.setattr(
        torch.ops.aten,
        "_scaled_dot_product_flash_attention_for_cpu",
        lambda q, k, v: counts.append(q.shape[2]) or flash(q, k, v),
    )
    return counts


def qkv(sharpness=1.0):
    """Strided views, with fewer queries than keys."""
    q, k, v = torch.randn(651, 2, 3, 128, generator=torch.Generator().manual_seed(0)).unbind(2)
    return q[50:].mul_(sharpness), k, v


def check(q, k, v):
    (out, lse), (exact, exact_lse) = onednn.attend(q, k, v, True), attention(q, k, v)
    torch.testing.assert_close((out, lse), (exact, exact_lse), atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize(("sharpness", "offset"), [(0, 0), (1, 0), (8, 0), (1, 40), (1, -40)])
def test_flat_sharp_and_far_off_scores_match_the_formula_without_help(monkeypatch, redone, sharpness, offset):
    monkeypatch.setattr(onednn, "SCORES_PER_MATMUL", 1)
    q, k, v = qkv(sharpness)
    q[:, :, 0], k[:, :, 0] = abs(offset), offset  # which moves all scores by 141
    check(q, k, v)
    assert not redone


def test_only_the_queries_whose_best_key_lies_far_above_the_sample_are_done_again(redone):
    q, k, v = qkv()
    q[:, 1, 0], k[:, 1, 0] = 0, 0
    q[[7, 400], 1, 0], k[1, 1, 0], k[2, 1, 0] = 30, 30, 29.5  # two scores near 80, which a sigmoid would level
    check(q, k, v)
    assert redone == [2]


@needs_bfloat16
def test_scores_too_large_for_a_bfloat16_shift_are_done_again(redone):
    q, k, v = (x.to(BF16) for x in qkv())
    q[:, :, 0], k[:, :, 0] = 1000, 1000
    out = onednn.attend(q, k, v, False)[0]
    assert sum(redone) > len(q) and relative_error(out, attention(q, k, v)[0]) < 0.02


def test_a_nan_is_not_hidden():
    q, k, v = qkv()
    k[1, 0, 0] = math.nan
    out = onednn.attend(q, k, v, False)[0]
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


@needs_bfloat16
@pytest.mark.parametrize("sharpness", [1, 4, 8])
def test_in_bfloat16_it_loses_little_more_than_rounding_its_inputs_does(redone, sharpness):
    """Scores that were rounded to bfloat16 would fail this."""
    exact = attention(*(inputs := qkv(sharpness)))[0]
    rounded = [x.to(BF16) for x in inputs]
    ours = onednn.attend(*rounded, False)[0]
    assert not redone and ours.dtype == BF16
    assert relative_error(ours, exact) < 1.35 * relative_error(sdpa.plain(*rounded, False)[0], exact)


@needs_bfloat16
@pytest.mark.parametrize(("seconds", "kernel"), [((1, 0.6), onednn.KERNEL), ((1, 1.4), sdpa.CPU_FLASH)])
def test_a_cpu_takes_it_only_where_it_is_faster(posing, seconds, kernel):
    assert registry.choose("auto", posing(Vendor.CPU, seconds=seconds), BF16, 32, True)[0] is kernel


def test_a_cpu_that_cannot_run_it_takes_torchs_kernel(monkeypatch, posing):
    def unsupported(*arguments):
        raise RuntimeError("bf16 path needs the cpu support avx512bw, avx512vl and avx512dq")

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", unsupported)
    assert registry.choose("auto", posing(Vendor.CPU, seconds=(1, 0.6)), BF16, 32, True)[0] is sdpa.CPU_FLASH
