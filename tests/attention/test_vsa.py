"""Video sparse attention against a plain statement of its rules. engine/test_fasth3.py runs it in the DiT."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from h3_core.attention.backends import sdpa
from h3_core.attention.sparse import kernels, portable
from h3_core.attention.sparse.routing import TrainedRouting
from h3_core.attention.sparse.tiled import TiledAttention
from h3_core.attention.sparse.vsa import VSA
from h3_core.attention.sparse.vsa_tiles import Sparsity, Tiling
from h3_core.cpu_kernels import vsa_cpu
from support import difference, sparse
from support.sparse import Largest
from support.triton import run_with_triton

CPU = torch.device("cpu")
ONE_REGION = [70, 30, 45, (9, 10, 13)]
SEVERAL = [33, 12, 80, (7, 5, 9), 150, (2, 11, 3), 64, (9, 9, 10)]
each_kernel = pytest.mark.parametrize("kernel", [portable.attend_tiles, vsa_cpu.attend_tiles], ids=["portable", "CPU"])


def ours(kernel, q, k, v, gate, segments, settings):
    tiling = Tiling(segments, settings)
    fine, coarse = TiledAttention(kernel, TrainedRouting(tiling), sdpa.plain, q.device)(q, k, v)
    return fine + gate * coarse[tiling.slot_of_token // settings.tile]


def inputs(segments, heads=2, width=32):
    rows = len(Tiling(segments, Sparsity(64, 0)).slot_of_token)
    return torch.randn(rows, 4, heads, width, generator=torch.Generator().manual_seed(0)).unbind(1)


@each_kernel
@pytest.mark.parametrize("tile", [64, 128, 256])
@pytest.mark.parametrize(
    ("segments", "sparsity", "keep_rate"),
    [
        (ONE_REGION, 0.8, None),
        (SEVERAL, 0.6, 0.3),
        (SEVERAL, 0.6, None),  # reference videos stay dense
        (SEVERAL, 0.0, 0.1),  # so does everything, but the gate still counts
        ([(5, 1, 17)], 0.99, None),
        ([20, 4, (1, 23, 41)], 0.8, None),  # a still
    ],
    ids=str,
)
def test_it_follows_the_rules_on_ragged_grids(segments, sparsity, keep_rate, tile, kernel):
    given = inputs(segments)
    expected = sparse.attention(*given, *sparse.tiles_of(segments, tile, sparsity, keep_rate))
    assert difference(ours(kernel, *given, segments, Sparsity(tile, sparsity, keep_rate)), expected) < 1e-5
    assert difference(expected, sdpa.plain(*given[:3], False)[0]) > 0.1


def test_in_bfloat16_the_cpu_kernel_is_about_as_exact_as_the_portable_one():
    q, k, v, gate = (x.bfloat16() for x in inputs(SEVERAL))
    given = (q, k, v, 0 * gate)
    expected = sparse.attention(*(x.float() for x in given), *sparse.tiles_of(SEVERAL, 64, 0.6, 0.3))
    portable_error, cpu_error = (
        (ours(kernel, *given, SEVERAL, Sparsity(64, 0.6, 0.3)) - expected).norm()
        for kernel in (portable.attend_tiles, vsa_cpu.attend_tiles)
    )
    assert cpu_error < 1.5 * portable_error < 0.01 * expected.norm()  # merging rounds again: √2 at most


@each_kernel
def test_many_heads_go_in_groups_and_few_tiles_at_a_time(monkeypatch, kernel):
    monkeypatch.setattr(portable, "GATHERED_VALUES", 1)
    monkeypatch.setattr(vsa_cpu, "GATHERED_IN_CACHE", 1)
    given = inputs(SEVERAL, heads=11, width=8)
    expected = sparse.attention(*given, *sparse.tiles_of(SEVERAL, 64, 0.7, 0.5))
    assert difference(ours(kernel, *given, SEVERAL, Sparsity(64, 0.7, 0.5)), expected) < 1e-5


@pytest.mark.parametrize(
    ("tile", "sparsity", "tiles", "keep"), [(64, 0.9, 660, 66), (64, 0.8, 660, 132), (128, 0.9, 360, 36)]
)
def test_the_standard_clip_keeps_as_many_tiles_as_in_training(tile, sparsity, tiles, keep):
    [region] = Tiling([256, 414, (37, 24, 42)], Sparsity(tile, sparsity)).regions
    assert (len(region.tiles), region.keep) == (tiles, keep)


def test_the_cpu_kernel_skips_the_work_and_builds_nothing_of_the_sequences_square():
    def pairs(q, k, *_, **__):
        return q[0] * q[1] * q[2] * k[2]

    segments = [256, 414, (37, 24, 42)]
    tiling, (q, k, v, _) = Tiling(segments, Sparsity(64, 0.9)), inputs(segments, heads=1, width=8)
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: pairs}
    )
    with counter, Largest() as largest:
        TiledAttention(vsa_cpu.attend_tiles, TrainedRouting(tiling), sdpa.CPU_FLASH.load(), CPU)(q, k, v)
    assert 0.1 < counter.get_total_flops() / len(q) ** 2 < 0.17 and largest.values < len(q) ** 2 / 100


@pytest.mark.parametrize("tile", [64, 128, 256])
def test_a_kernel_that_follows_the_rules_passes_the_trial(tile):
    routing = VSA(tile, 1 - kernels.TRIAL_KEEP).routing(kernels.TRIAL_SEGMENTS)
    kernels.run_trial(TiledAttention(portable.attend_tiles, routing, sdpa.plain, CPU), 0.01, CPU, torch.bfloat16, 128)
    with pytest.raises(ValueError, match="a trial run was off"):
        kernels.run_trial(lambda q, k, v: (v, None), 0.1, CPU, torch.bfloat16, 128)


def test_the_portable_kernel_skips_the_work_and_builds_nothing_of_the_sequences_square():
    tiling, meta = Tiling([256, 414, (37, 24, 42)], Sparsity(64, 0.9)), torch.device("meta")
    routing = TrainedRouting(tiling)
    attention = TiledAttention(portable.attend_tiles, routing, sdpa.plain, meta)
    rows = len(tiling.slot_of_token)
    with FlopCounterMode(display=False) as flops, Largest() as largest:
        attention(*torch.empty(3, rows, 1, 128, device=meta))
    share = flops.get_total_flops() / (4 * rows**2 * 128)
    assert 0.1 < share < routing.density < 0.17 and largest.values <= 2 * portable.GATHERED_VALUES < rows**2 / 10


def test_the_triton_kernel_follows_the_rules_in_tritons_interpreter():
    script = """if True:
        import torch
        from h3_core.attention.backends import sdpa
        from h3_core.attention.sparse import tiled, triton_tiles
        from h3_core.attention.sparse.vsa import VSA
        from support import difference, sparse
        segments, cpu = [33, (5, 3, 9), 70, (5, 9, 10)], torch.device("cpu")
        q, k, v = torch.randn(688, 3, 2, 32, generator=torch.Generator().manual_seed(0)).unbind(1)
        for tile in (64, 128, 256):
            routing = VSA(tile, 0.7, 0.4).routing(segments)
            fine, _ = tiled.TiledAttention(triton_tiles.attend_tiles, routing, sdpa.plain, cpu)(q, k, v)
            assert difference(fine, sparse.attention(q, k, v, 0, *sparse.tiles_of(segments, tile, 0.7, 0.4))) < 1e-5
    """
    run_with_triton(script, TRITON_INTERPRET="1")


def test_it_compiles_for_real_cards_within_their_shared_memory(tmp_path):
    script = """if True:
        import triton
        from triton.backends.compiler import GPUTarget
        from h3_core.attention.sparse.triton_tiles import settings, tile_kernel
        types = ["*bf16"] * 4 + ["*i32"] * 3 + ["*fp32"] * 2 + ["fp32"] + ["i32"] * 3 + ["constexpr"] * 5
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(9)}
        for capability, tile, shared in ((86, 64, 99), (120, 128, 99), (90, 128, 227)):
            sizes = settings(tile, 128) | {"HAS_TAIL": tile == 64}
            options = {name: sizes.pop(name) for name in ("num_warps", "num_stages")}
            source = triton.compiler.ASTSource(tile_kernel, dict(zip(tile_kernel.arg_names, types)), sizes, aligned)
            built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert "mma" in built.asm["ptx"] and built.metadata.shared <= shared * 1024, built.metadata.shared
    """
    run_with_triton(script, TRITON_CACHE_DIR=str(tmp_path))
