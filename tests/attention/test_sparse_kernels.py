"""The kernels of Sol, SLA and VSA against comfy-kitchen's CPU form, and the choice among them."""

import sys
from dataclasses import replace

import comfy_kitchen
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from h3_core import H3Error, SparseConfig
from h3_core.attention.backends import sdpa
from h3_core.attention.pattern import Position, token_count
from h3_core.attention.sparse import kitchen as kitchen_kernel
from h3_core.attention.sparse import portable
from h3_core.attention.sparse.training_free import SolFamily
from h3_core.attention.sparse.vsa import VSA, FastVSA
from h3_core.runtime.devices import Vendor
from support import difference, kitchen, sparse
from support.formula import relative_error
from support.sparse import Largest
from support.triton import run_with_triton

BF16 = torch.bfloat16
SEGMENTS = [150, (2, 3, 4), 74, (9, 10, 13)]
CONFIGS = [
    SparseConfig("sol", min_tokens=0),
    SparseConfig("sol", tau=0.5, sinks="exact_kv", min_tokens=0),
    SparseConfig("sla", keep=0.3, sinks="off", min_tokens=0),
    SparseConfig("vsa", keep=0.2, min_tokens=0),
]
each_config = pytest.mark.parametrize("config", CONFIGS, ids=lambda config: f"{config.method} {config.sinks}")


def inputs(segments=SEGMENTS, heads=2, head_dim=128, dtype=torch.float32):
    """Strided q, k, v and a gate. The keys are off centre, as real ones are."""
    packed = torch.randn(token_count(segments), 4, heads, head_dim, generator=torch.Generator().manual_seed(0))
    packed[:, 1] += 1
    return packed.to(dtype).unbind(1)


def ours(pattern, device, q, k, v, gate, segments=SEGMENTS, dense=sdpa.plain):
    attention = pattern.build(segments, dense, device, q.dtype, q.shape[-1])
    out, coarse = attention(q, k, v, Position())
    return out if coarse is None else out + gate * coarse[attention.tile_of_token]


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "h3_core.attention.sparse.triton_tiles", None)


@each_config
@pytest.mark.parametrize("gathered", [portable.GATHERED_VALUES, 1], ids=["in batches", "one tile at a time"])
def test_the_portable_form_matches_comfy_kitchens(monkeypatch, posing, config, gathered):
    monkeypatch.setattr(portable, "GATHERED_VALUES", gathered)
    given = inputs(heads=9, head_dim=16)
    expected = kitchen.reference(config, SEGMENTS, *given)
    assert difference(ours(SolFamily(config, gated=True), posing(Vendor.CPU), *given), expected) < 1e-5
    assert difference(expected, sdpa.plain(*given[:3], False)[0]) > 0.1


@each_config
@pytest.mark.parametrize("segments", [[3, 2, (1, 1, 1)], [70, 58, (1, 8, 8)], [5, 10, (3, 7, 7)]], ids=str)
def test_a_sequence_with_nothing_to_skip_matches_too(posing, config, segments):
    given = inputs(segments)
    out = ours(SolFamily(config, gated=True), posing(Vendor.CPU), *given, segments)
    assert difference(out, kitchen.reference(config, segments, *given)) < 1e-5


@each_config
def test_in_bfloat16_the_portable_form_only_rounds(posing, config):
    q, k, v, _ = inputs(dtype=BF16)
    expected = kitchen.reference(config, SEGMENTS, q.float(), k.float(), v.float())
    assert relative_error(ours(SolFamily(config), posing(Vendor.CPU), q, k, v, None), expected) < 0.01


def test_the_portable_form_skips_the_work_and_builds_nothing_of_the_sequences_square(posing):
    def pairs(q, k, *_, **__):
        return q[0] * q[1] * q[2] * k[2]

    segments = [256, 414, (37, 24, 42)]
    pattern = SolFamily(SparseConfig(extra_tokens=0))
    q, k, v, _ = inputs(segments, heads=1, head_dim=8)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={flash: pairs}) as counter, Largest() as largest:
        ours(pattern, posing(Vendor.CPU), q, k, v, None, segments)
    share = counter.get_flop_counts()["Global"][flash] / len(q) ** 2
    print(f"{share:.3f} of the pairs; the planner expects {pattern.density(segments):.3f}")
    assert share < 0.16 and share == pytest.approx(pattern.density(segments), rel=0.2)
    assert largest.values < len(q) ** 2 / 10


def test_the_triton_kernel_matches_comfy_kitchens_form_in_tritons_interpreter():
    script = """if True:
        import torch
        from h3_core import SparseConfig
        from h3_core.attention.backends import sdpa
        from h3_core.attention.sparse import tiled, triton_tiles
        from h3_core.attention.sparse.training_free import SolFamily
        from support import difference, kitchen
        for segments in ([70, 30, (5, 9, 10)], [5, 10, (3, 7, 7)]):  # the second skips nothing
            tokens = segments[0] + segments[1] + torch.Size(segments[2]).numel()
            q, k, v = torch.randn(tokens, 3, 2, 32, generator=torch.Generator().manual_seed(0)).unbind(1)
            for config in (SparseConfig("sol", tau=0.5), SparseConfig("vsa", keep=0.2)):
                routing = SolFamily(config).routing(segments)
                out, _ = tiled.TiledAttention(triton_tiles.attend_tiles, routing, sdpa.plain, q.device)(q, k + 1, v)
                assert difference(out, kitchen.reference(config, segments, q, k + 1, v)) < 1e-5
    """
    run_with_triton(script, TRITON_INTERPRET="1")


@each_config
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_comfy_kitchens_kernel_is_called_as_comfyui_calls_it(monkeypatch, posing, config, dtype):
    calls = kitchen.pose_as_compiled(monkeypatch)
    pattern = SolFamily(config, gated=True)
    card = posing(Vendor.NVIDIA, 8)
    given = [x.bfloat16().to(dtype) for x in inputs()]
    expected = kitchen.reference(config, SEGMENTS, *(x.float() for x in given))
    out = ours(pattern, card, *given)
    assert out.dtype == dtype and relative_error(out, expected) < 0.01
    assert calls[-1]["token_aug"] == (0 if config.method == "vsa" else 256)
    label, notices = pattern.describe(card, dtype, 128)
    assert label.endswith("(comfy-kitchen int8)") and not notices


def test_a_long_clip_goes_to_comfy_kitchen_a_few_heads_at_a_time(monkeypatch, posing):
    calls = kitchen.pose_as_compiled(monkeypatch)
    given = inputs(heads=3, dtype=BF16)
    card = posing(Vendor.NVIDIA, 8)
    whole = ours(SolFamily(CONFIGS[0]), card, *given)
    monkeypatch.setattr(kitchen_kernel, "MAX_VALUES", 2 * token_count(SEGMENTS) * 128)
    assert difference(ours(SolFamily(CONFIGS[0]), card, *given), whole) == 0
    assert [call["heads"] for call in calls[-3:]] == [3, 1, 2]


def test_a_comfy_kitchen_without_extra_tokens_or_a_probe_serves_and_says_so(monkeypatch, posing):
    """Release 0.2.32 has neither."""
    kitchen.pose_as_compiled(monkeypatch)
    newest = comfy_kitchen.sol_attn

    def sol_attn(q, k, v, tau=1.0, sink_blocks=None, sink_q=None, topk_ratio=0.0, tail=True, block_len=None):
        return newest(q, k, v, tau=tau, sink_blocks=sink_blocks, sink_q=sink_q, topk_ratio=topk_ratio, tail=tail)

    monkeypatch.setattr(comfy_kitchen, "sol_attn", sol_attn)
    monkeypatch.delattr(comfy_kitchen, "sol_attn_is_available")
    with pytest.raises(H3Error, match="no sparse attention for this device"):
        kitchen_kernel.load()
    backends = {"cuda": {"available": True, "capabilities": ["sol_attn"]}}
    monkeypatch.setattr(comfy_kitchen, "list_backends", lambda: backends)
    label, [notice] = SolFamily(CONFIGS[0]).describe(posing(Vendor.NVIDIA, 8), BF16, 128)
    assert label == "Sol (comfy-kitchen int8, without extra tokens)" and "extra_tokens has no effect" in notice


@pytest.mark.parametrize("method", ["sol", "sla", "vsa"])
def test_a_correct_kernel_passes_even_the_stricter_trial(monkeypatch, posing, method):
    monkeypatch.setitem(sys.modules, "h3_core.attention.sparse.triton_tiles", portable)
    assert "(Triton" in SolFamily(SparseConfig(method)).describe(posing(Vendor.NVIDIA, 8), BF16, 128).label


def test_a_kernel_that_routes_wrongly_fails_its_trial(monkeypatch, posing, no_triton, caplog):
    kitchen.pose_as_compiled(monkeypatch)
    right = comfy_kitchen.sol_attn
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda q, k, v, **options: right(q, k, v, **options | {"tau": 99}))
    label, notices = SolFamily(CONFIGS[0]).describe(posing(Vendor.NVIDIA, 8), BF16, 128)
    assert label.startswith("Sol (portable") and "a trial run was off" in caplog.text and "slower" in notices[0]


def test_fast_stays_dense_on_a_gpu_with_only_the_portable_form(posing, no_triton):
    pattern = SolFamily(CONFIGS[0], only_if_faster=True)
    card = posing(Vendor.NVIDIA, 8)
    label, [notice] = pattern.describe(card, BF16, 128)
    assert label is None and "stays dense" in notice and pattern.build(SEGMENTS, sdpa.plain, card, BF16, 128) is None


def test_without_triton_fasth3_takes_comfy_kitchen_which_adds_only_the_neighbours(monkeypatch, posing, no_triton):
    kitchen.pose_as_compiled(monkeypatch)
    card = posing(Vendor.NVIDIA, 8)
    pattern = VSA(64, 0.8)  # of 36 tiles, FastH3 keeps 8, where rounding would keep 7
    given = inputs(dtype=BF16)
    tiles = sparse.tiles_of(SEGMENTS, 64, 0.8)
    out = ours(pattern, card, *given)
    assert relative_error(out, sparse.attention(*given, *tiles, neighbours=1)) < 0.01
    assert relative_error(out, sparse.attention(*given, *tiles)) > 0.1
    label, [notice] = pattern.describe(card, BF16, 128)
    assert label == "VSA (comfy-kitchen int8, with neighbouring tiles)" and "neighbours" in notice
    for beyond_kitchen in (replace(pattern, tile=128), replace(pattern, ref_keep_rate=0.1)):
        label, [notice] = beyond_kitchen.describe(card, BF16, 128)
        assert label == "VSA (portable)" and "slower" in notice


def test_fasth3_prefers_triton_except_under_fast(monkeypatch, posing):
    kitchen.pose_as_compiled(monkeypatch)
    monkeypatch.setitem(sys.modules, "h3_core.attention.sparse.triton_tiles", portable)
    card = posing(Vendor.NVIDIA, 8)
    assert VSA(64, 0.8).describe(card, BF16, 128) == ("VSA (Triton)", ())
    assert "comfy-kitchen" in FastVSA(64, 0.8).describe(card, BF16, 128).label
