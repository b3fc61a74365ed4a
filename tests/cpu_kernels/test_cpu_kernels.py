"""The CPU's own matmul and norms, and the whole pipeline with all its kernels. Every other test runs without them."""

import pytest
import torch

from h3_core import cpu_kernels
from h3_core.cpu_kernels import matmul, norms
from h3_core.ops.reference import Ops
from h3_core.pool.pool import Pool
from support import difference, reference, runs
from support.formula import check_operations


@pytest.mark.parametrize("values", [1, 3 * 11 * 128, 4 * 5376, 2**18])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
def test_the_norms_follow_the_formulas_in_pieces_of_any_size(monkeypatch, dtype, tolerance, values):
    monkeypatch.setattr(norms, "VALUES_PER_THREAD", values)
    check_operations(Ops(rms_modulate=norms.rms_modulate, rms_rope_=norms.rms_rope_), dtype, tolerance)


def test_the_widened_matmul_is_the_exact_one_rounded_once(monkeypatch):
    monkeypatch.setattr(matmul, "WIDENED_VALUES", 7 * 40)
    x, weight, bias = (torch.randint(-9, 9, size).bfloat16() for size in ((2, 5, 40), (30, 50), (30,)))
    exact = x.double() @ weight[:, 5:45].double().T + bias
    assert matmul.widened(x, weight[:, 5:45], bias, None).equal(exact.bfloat16())
    matmul.widened(x[1], weight[:, 5:45], bias, out := torch.empty(5, 30, dtype=torch.bfloat16))
    assert out.equal(exact[1].bfloat16())


def test_workers_with_the_cpu_kernels_match_diffusers_and_the_portable_path(monkeypatch, pools, pipeline, checkpoint):
    portable, portable_report = runs.sample(runs.on(pools(1), checkpoint), vsa_sparsity=0.5)
    size = {"width": 96, "height": 64, "frames": 22}
    generator = torch.Generator().manual_seed(5)
    noise = tuple(torch.randn(shape, generator=generator) for shape in ((1, 24, 7, 4, 6), (1, 32, 2, 37)))
    monkeypatch.delenv(cpu_kernels.SWITCH)
    with Pool("cpu") as pool:
        clip = runs.on(pool, checkpoint).generate("Cats", **size, steps=3, noise=noise)
        sparse, report = runs.sample(runs.on(pool, checkpoint), vsa_sparsity=0.5)
    expected = reference.generate(pipeline, "Cats", noise, 3, **size)
    assert difference((clip.latents, clip.video, clip.audio), tuple(expected)) < 2e-4
    assert "VSA (CPU)" in report["attention"] and "VSA (portable)" in portable_report["attention"]
    assert difference(sparse, portable) < 1e-4
