from dataclasses import replace

import comfy_kitchen
import numpy as np
import pytest
import torch
from scipy.signal import stft
from skimage.metrics import structural_similarity

from h3_core import cli
from h3_core.attention.backends import sdpa
from h3_core.attention.sparse import kernels, vsa
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.loras import open_loras
from h3_core.cli import metrics
from h3_core.cli.doctor import kernel_checks
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.workload import ModelSummary, RunSummary
from h3_core.runtime.devices import Device, DeviceFacts, QuantKernels
from support import runs
from support.formula import relative_error
from support.forward import forward

QUANTISED = ["int8", "int8, one scale", "fp8", "NVFP4"]
SPARSE = ["Sol", "SLA", "VSA", *(f"FastH3's VSA, {kind}" for kind in ("tile 64", "tile 128", "tile 256", "--fast"))]


def rows_of(table):
    """The cells of a Markdown table, without its heading."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_doctor_passes_what_is_sound_and_catches_a_misrouted_shard(spy, capsys):
    """The fault is in gloo's all-to-all, which only Ulysses uses in bfloat16, and the host transport never does."""
    with spy.fault("all_to_all_single", 1, "misroute"):
        assert cli.main(["doctor", "--devices", "cpu,cpu", "--dtype", "bfloat16"]) == 1
    preamble, layout_table, kernel_table, notes = capsys.readouterr().out.split("\n\n")

    layouts = rows_of(layout_table)
    assert {(row[0], row[1]): row[-1] for row in layouts} == {
        (layout, transport): "FAILED" if transport == "gloo" and "Ulysses" in layout else "ok"
        for layout in ("Ulysses 2", "Ring 2", "TP 2", "Ulysses 2, shares 2,1")
        for transport in ("gloo", "host")
    }
    assert all(float(row[3]) > 2 * metrics.MAX_LATENT_ERROR["bfloat16"] for row in layouts if row[-1] == "FAILED")

    kernel_rows = rows_of(kernel_table)
    assert {(row[0], row[1]): row[-1] for row in kernel_rows} == {
        (check, transport): "FAILED" if transport == "gloo" else "ok"
        for check in QUANTISED + SPARSE
        for transport in ("gloo", "host")
    }
    assert {row[2] for row in kernel_rows if row[0] in QUANTISED} == {"dequantised"}
    assert all("(portable)" in row[2] for row in kernel_rows if row[0] in SPARSE)

    assert "- FAILED: The demo's clip over gloo is wrong" in preamble
    assert "- ok: The demo's clip over host is right: a red ball" in preamble
    assert f"torch {torch.__version__.partition('+')[0]}" in preamble
    assert "Kernels on cpu: " in notes and "rms_modulate: torch" in notes
    for absent in ("attention=laser", "attention=int8", "The int8 exchange"):
        assert f"unavailable: {absent}" in notes


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    return {check.name: check for check in kernel_checks.quantised_checks(folder) + kernel_checks.sparse_checks(folder)}


def nvfp4_matmul(a, b, a_scale, b_scale, a_blocks, b_blocks, bias, dtype):
    """What the GPU's kernel computes. comfy-kitchen cannot run this one on a CPU."""
    x = comfy_kitchen.dequantize_nvfp4(a, a_scale, a_blocks, torch.float32)
    weight = comfy_kitchen.dequantize_nvfp4(b, b_scale, b_blocks, torch.float32)
    return (x @ weight.T).to(dtype)


@pytest.mark.parametrize("name", QUANTISED)
def test_a_formats_limit_allows_for_the_rounding_of_its_kernel(checks, monkeypatch, name):
    """comfy-kitchen's CPU forms round the activations as its GPU kernels do."""
    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", nvfp4_matmul)
    check = checks[name]
    arguments = open_checkpoint(check.model, {}), sdpa.plain, 131, torch.bfloat16, torch.device("cpu")
    rounded = forward(*arguments, has=QuantKernels[check.quant_kernel])
    error = max(map(relative_error, rounded, forward(*arguments)))

    card = DeviceFacts("cuda:0", "Card", 1.0, True, True, (), quant_kernels=(check.quant_kernel,))
    limit = check.limit([card], "float32")
    assert limit / 8 < error < limit / 1.5
    assert check.limit([replace(card, quant_kernels=())], "float32") == metrics.MAX_LATENT_ERROR["float32"]


@pytest.mark.parametrize("name", ["int8 exchange", "int8 exchange, LoRA"])
def test_the_exchanges_checks_have_layers_that_can_send_int8(checks, name):
    """Other layers would send their input whole, and the check would show nothing."""
    checkpoint = open_checkpoint(checks[name].model, {})
    loras = open_loras(checks[name].params.loras, checkpoint)
    work = ModelSummary.of(checkpoint).workload(2, RunSummary([100], loras=loras))
    assert work.int8 and bool(work.qkv_lora_rank) == ("LoRA" in name)


@pytest.mark.parametrize("name", ["Sol", "FastH3's VSA, tile 256"])
def test_attention_that_stayed_dense_would_fail_a_sparse_check(checks, pools, name):
    check = checks[name]
    keeps_all = replace(check.params, sparse=None, vsa_sparsity=0.0 if check.params.vsa_sparsity else None)
    sparse, _ = check.one_step(pools(1), ExecutionConfig())
    dense, _ = replace(check, params=keeps_all).one_step(pools(1), ExecutionConfig())
    assert metrics.latent_error(dense, sparse) > 1.5 * check.inexact_limit


def test_fasth3_on_comfy_kitchens_kernel_is_compared_with_that_kernels_rule(checks, pools, monkeypatch):
    check = checks["FastH3's VSA, --fast"]
    h3 = runs.on(pools(1), open_checkpoint(check.model, {}))
    pattern = h3.sampling(check.params).attention.pattern
    monkeypatch.setattr(kernels, "choose", lambda *arguments: replace(kernels.PORTABLE, label=kernels.KITCHEN))
    monkeypatch.setattr(vsa, "REGISTERED_KERNELS", {})
    reference = check.reference(pattern.describe(Device("cpu"), torch.bfloat16, 128).label)

    segments = [kernel_checks.PROMPT_TOKENS, check.shape.audio_tokens, check.shape.grid]
    expected = pattern.routing(segments).with_neighbours()
    routing = h3.sampling(reference.params).attention.pattern.routing(segments)
    assert replace(routing, tiling=None) == replace(expected, tiling=None)
    assert routing.tiling.slot_of_token.equal(expected.tiling.slot_of_token)


def test_ssim_is_scikit_images():
    a = torch.rand(2, 40, 50, 3).cumsum(1) / 30
    b = a + 0.05 * torch.randn_like(a)
    options = {"channel_axis": 2, "data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    expected = np.mean([structural_similarity(x.numpy(), y.numpy(), **options) for x, y in zip(a, b, strict=True)])
    assert metrics.ssim(a, b) == pytest.approx(expected, abs=1e-4) and expected < 0.9


def test_the_spectrum_cosine_is_scipys():
    a, b = torch.randn(2, 8192), torch.randn(2, 8192).cumsum(1)
    x, y = (abs(stft(wave.numpy(), nperseg=1024, noverlap=768, boundary="even")[2]).ravel() for wave in (a, b))
    assert metrics.spectrum_cosine(a, b) == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-4)


@pytest.mark.parametrize(
    "figures",
    [(0.06, 1, 1, 1), (0, 0.96, 1, 1), (0, 1, 0.79, 1), (0, 1, 1, 0.49), (0, 1, 1, 2.1), (float("nan"), 1, 1, 1)],
)
def test_each_gate_can_fail_alone(figures):
    assert metrics.Likeness(0.01, 0.97, 0.8, 2).passes("bfloat16") and not metrics.Likeness(*figures).passes("bfloat16")
