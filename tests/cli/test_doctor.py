import numpy as np
import pytest
import torch
from scipy.signal import stft
from skimage.metrics import structural_similarity

from h3_core import cli
from h3_core.cli import metrics


def test_the_doctor_passes_sound_layouts_and_catches_a_misrouted_shard(spy, capsys):
    """The fault is in gloo's all-to-all, which only Ulysses uses in bfloat16, and the host transport never does."""
    with spy.fault("all_to_all_single", 1, "misroute"):
        assert cli.main(["doctor", "--devices", "cpu,cpu", "--dtype", "bfloat16"]) == 1
    output = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if "sdpa:" in line]
    assert {(row[0], row[1]): row[-1] for row in rows} == {
        (layout, transport): "FAILED" if transport == "gloo" and "Ulysses" in layout else "ok"
        for layout in ("Ulysses 2", "Ring 2", "TP 2", "Ulysses 2, shares 2,1")
        for transport in ("gloo", "host")
    }
    assert all(float(row[3]) > 2 * metrics.MAX_LATENT_ERROR["bfloat16"] for row in rows if row[-1] == "FAILED")
    assert "unavailable: attention=laser" in output and f"torch {torch.__version__.partition('+')[0]}" in output


def test_ssim_is_scikit_images():
    a = torch.rand(2, 40, 50, 3).cumsum(1) / 30
    b = a + 0.05 * torch.randn_like(a)
    options = {"channel_axis": 2, "data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    expected = np.mean([structural_similarity(x.numpy(), y.numpy(), **options) for x, y in zip(a, b, strict=True)])
    assert metrics.ssim(a, b) == pytest.approx(expected, abs=1e-4) and expected < 0.9


def test_the_spectrum_cosine_is_scipys():
    a, b = torch.randn(2, 8192), torch.randn(2, 8192).cumsum(1)
    x, y = (abs(stft(own.numpy(), nperseg=1024, noverlap=768, boundary="even")[2]).ravel() for own in (a, b))
    assert metrics.spectrum_cosine(a, b) == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-4)


@pytest.mark.parametrize(
    "figures",
    [(0.06, 1, 1, 1), (0, 0.96, 1, 1), (0, 1, 0.79, 1), (0, 1, 1, 0.49), (0, 1, 1, 2.1), (float("nan"), 1, 1, 1)],
)
def test_each_gate_can_fail_alone(figures):
    assert metrics.Likeness(0.01, 0.97, 0.8, 2).passes("bfloat16") and not metrics.Likeness(*figures).passes("bfloat16")
