"""Ascend's kernels against the stand-in in support/ascend.py."""

import pytest
import torch

from h3_core import H3Error, SparseConfig
from h3_core.attention import registry
from h3_core.attention.backends import laser, sdpa
from h3_core.attention.pattern import Position, token_count
from h3_core.attention.sparse.rainfusion import RainFusion
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.params import SamplingParams, resolve_params
from h3_core.planner.search import ParallelConfig
from h3_core.runtime.devices import Vendor
from support import ascend
from support.formula import attention, relative_error
from support.forward import forward

BF16 = torch.bfloat16


def qkv(rows, head_dim=128, size=1.0):
    return (size * torch.randn(rows, 3, 3, head_dim, generator=torch.Generator().manual_seed(rows))).to(BF16).unbind(1)


@pytest.fixture
def attend(monkeypatch, posing):
    with ascend.installed(monkeypatch, "mindiesd"):
        chosen = registry.choose("laser", posing(Vendor.ASCEND), BF16, 128, False)[1]
        ascend.laser_calls.clear()
        yield chosen


@pytest.mark.parametrize(
    ("provider", "label"),
    [("sgl_kernel_npu", "sgl-kernel-npu"), ("attentions", "attentions"), ("mindiesd", "MindIE-SD")],
)
def test_each_provider_of_laser_is_found_and_called_by_its_rules(monkeypatch, posing, provider, label):
    with ascend.installed(monkeypatch, provider):
        kernel, attend = registry.choose("laser", posing(Vendor.ASCEND), BF16, 128, False)
        q, k, v = qkv(2111)
        assert (
            kernel.label == f"Laser ({label})"
            and relative_error(attend(q, k, v, False)[0], attention(q, k, v)[0]) < 0.01
        )
    assert ascend.laser_calls[-1] == (2304, 2111)


@pytest.mark.parametrize(
    ("rows", "head_dim", "call"), [(2048, 128, (2048, 2048)), (2049, 64, (2304, 2049)), (2303, 96, (2304, 2303))]
)
def test_laser_pads_to_its_own_multiples_and_sees_only_real_keys(attend, rows, head_dim, call):
    q, k, v = qkv(rows, head_dim)
    out = attend(q, k, v, False)[0]
    assert ascend.laser_calls == [call] and out.dtype == BF16 and relative_error(out, attention(q, k, v)[0]) < 0.01


@pytest.mark.parametrize(("queries", "keys"), [(2047, 2047), (2100, 2200)])
def test_laser_falls_back_on_short_or_unequal_sequences(attend, queries, keys):
    q, (_, k, v) = qkv(queries)[0], qkv(keys)
    assert relative_error(attend(q, k, v, False)[0], attention(q, k, v)[0]) < 0.01 and not ascend.laser_calls


def test_activations_in_the_hundreds_overflow_without_the_compensation_and_match_with_it(attend, monkeypatch):
    """Each query is nearest to one key, as sharp heads are; float16 scores cannot rank near-ties at this size."""
    k, _, v = qkv(2111, size=300.0)
    q = k.roll(7, 0)
    expected = sdpa.plain(q.float(), k.float(), v.float(), False)[0]
    assert relative_error(attend(q, k, v, False)[0], expected) < 0.01
    monkeypatch.setattr(laser, "HEADROOM", 1.0)
    assert attend(q, k, v, False)[0].isnan().any()


def test_one_channel_in_the_hundreds_is_enough_to_overflow(attend, monkeypatch):
    q, k, v = (x.clone() for x in qkv(2111))
    q[..., 0], k[:5, :, 0], v[..., 1] = 400.0, 300.0, 500.0
    q[..., 1:] = 0
    assert relative_error(attend(q, k, v, False)[0], attention(q, k, v)[0]) < 0.01
    monkeypatch.setattr(laser, "HEADROOM", 1.0)
    assert attend(q, k, v, False)[0].isnan().all()


def test_the_transformer_runs_on_laser_and_on_fused_attention(attend, posing, demo_checkpoint):
    fused, cpu = registry.choose("fa", posing(Vendor.ASCEND), BF16, 128, False)[1], torch.device("cpu")
    exact = torch.cat([x.flatten() for x in forward(demo_checkpoint, sdpa.plain, 2053, torch.float32, cpu)])
    errors = [
        relative_error(torch.cat([x.flatten() for x in forward(demo_checkpoint, kernel, 2053, BF16, cpu)]), exact)
        for kernel in (sdpa.plain, attend, fused)
    ]
    assert max(errors[1:]) < 1.2 * errors[0] and ascend.laser_calls == [(2304, 2053)] * 3  # the refiner stays on SDPA


def test_auto_takes_fused_attention_which_gives_rings_log_sum_exp(attend, posing):
    kernel, fused = registry.choose("auto", posing(Vendor.ASCEND), BF16, 128, True)
    q, (_, k, v) = qkv(37)[0], qkv(53)
    (out, lse), (exact, exact_lse) = fused(q, k, v, True), attention(q, k, v)
    assert kernel.label == "Ascend fused attention" and relative_error(out, exact) < 0.01
    torch.testing.assert_close(lse, exact_lse)


def test_a_laser_build_that_counts_padding_as_keys_is_refused(monkeypatch, posing):
    real = ascend.laser
    monkeypatch.setattr(ascend, "laser", lambda *given: real(*given[:10]))
    with ascend.installed(monkeypatch, "attentions"), pytest.raises(H3Error, match="a trial run was off by"):
        registry.choose("laser", posing(Vendor.ASCEND), BF16, 128, False)


@pytest.mark.parametrize(
    ("provider", "execution", "message"),
    [
        ("mindiesd", ExecutionConfig(ParallelConfig(ring=2), "laser"), "no log-sum-exp.*Use ring=1"),
        ("mindiesd", ExecutionConfig(ParallelConfig(tensor=1, ulysses=1), "laser"), "no log-sum-exp"),
        ("mindiesd", ExecutionConfig(ParallelConfig(ring=2), "sdpa"), "no log-sum-exp"),
        ("mindiesd", ExecutionConfig(ParallelConfig(), "laser", "float32"), "Use dtype=bfloat16"),
        (None, ExecutionConfig(ParallelConfig(), "laser"), "Install sgl_kernel_npu or attentions or mindiesd"),
        (None, ExecutionConfig(ParallelConfig(), "sage"), "does not run on Ascend"),
    ],
)
def test_what_cannot_serve_is_refused_before_any_worker(monkeypatch, demo_checkpoint, provider, execution, message):
    with ascend.installed(monkeypatch, provider), pytest.raises(H3Error, match=message):
        execution.check(["npu:0", "npu:1"], demo_checkpoint.dit)


def pattern_on_ascend(checkpoint, attention="auto", **params):
    execution = ExecutionConfig(attention=attention)
    return resolve_params(SamplingParams(**params), checkpoint, execution, 2, Vendor.ASCEND).attention.pattern


def test_rainfusion_is_called_by_its_rules_in_the_sparse_steps(monkeypatch, posing, demo_checkpoint):
    """Every frame looks at the first, which RainFusion keeps dense: so it must know where the video starts."""
    segments, npu = [70, (2, 3, 5), 28, (9, 9, 17)], posing(Vendor.ASCEND)
    q, k, v = qkv(token_count(segments))
    q[..., 0] = k[128 : 128 + 9 * 17, :, 0] = 12
    with ascend.installed(monkeypatch, "mindiesd"):
        pattern = pattern_on_ascend(demo_checkpoint, sparse=SparseConfig("rainfusion", keep=0.05, min_tokens=0))
        assert pattern.describe(npu, BF16, 128).label == "RainFusion (MindIE-SD)"
        built = pattern.build(segments, sdpa.plain, npu, BF16, 128)
    ascend.rainfusion_calls.clear()
    for sigma in (1.0, 0.9):
        assert relative_error(built(q, k, v, Position(sigma=sigma))[0], attention(q, k, v)[0]) < 0.01
    assert ascend.rainfusion_calls == [{"txt_len": 128, "shape": (9, 9, 17), "sparsity": 0.95}]


def test_fast_on_ascend_is_laser_with_rainfusion_as_published(monkeypatch, posing, demo_checkpoint):
    npu, pattern = posing(Vendor.ASCEND), pattern_on_ascend(demo_checkpoint, "fast")
    with ascend.installed(monkeypatch, "mindiesd"):
        assert registry.choose("fast", npu, BF16, 128, False).kernel.label == "Laser (MindIE-SD)"
        assert pattern.describe(npu, BF16, 128).label == "RainFusion (MindIE-SD)" and pattern.config.keep == 0.2


def test_without_mindie_fast_stays_dense_and_rainfusion_is_refused(monkeypatch, posing, demo_checkpoint):
    npu, config = posing(Vendor.ASCEND), SparseConfig("rainfusion")
    with ascend.installed(monkeypatch):
        label, [notice] = pattern_on_ascend(demo_checkpoint, "fast").describe(npu, BF16, 128)
        assert label is None and "stays dense" in notice and "mindiesd" in notice
        assert registry.choose("fast", npu, BF16, 128, False).kernel.label == "Ascend fused attention"
        with pytest.raises(H3Error, match="Install mindiesd"):
            pattern_on_ascend(demo_checkpoint, sparse=config)
        with pytest.raises(H3Error, match="needs dtype=bfloat16"):
            RainFusion(config).describe(npu, torch.float32, 128)


@pytest.mark.parametrize("grid", [(1, 24, 42), (37, 7, 42)])
def test_a_clip_that_rainfusion_cannot_cut_stays_dense(grid):
    assert "8 by 8" in RainFusion(SparseConfig("rainfusion", min_tokens=0)).dense_reason([70, 58, grid])
