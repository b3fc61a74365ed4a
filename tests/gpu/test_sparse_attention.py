"""Every sparse kernel that a real GPU or NPU has, against references that run on the CPU."""

import pytest
import torch

from h3_core import H3, SparseConfig
from h3_core.attention.backends import sdpa
from h3_core.attention.pattern import Position, token_count
from h3_core.attention.sparse import kernels
from h3_core.attention.sparse.rainfusion import RainFusion
from h3_core.attention.sparse.training_free import SolFamily
from h3_core.attention.sparse.vsa import VSA
from h3_core.errors import UnavailableError
from h3_core.runtime.accelerator import open_device
from h3_core.runtime.devices import Vendor, resolve_devices, vendor_of
from support import sparse
from support.formula import attention, relative_error

CARDS = [name for name in resolve_devices("auto") if vendor_of(name) is not Vendor.CPU]
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CARDS, reason="needs a GPU or NPU")]

BF16 = torch.bfloat16
SEGMENTS = [33, (7, 5, 9), 150, (9, 17, 18)]


@pytest.fixture(scope="module")
def device():
    return open_device(CARDS[0])


def load(label, device):
    """Load a kernel without its trial, so that a wrong one fails here and is not passed over."""
    if label == kernels.PORTABLE.label:
        return kernels.PORTABLE
    if device.vendor is Vendor.ASCEND:
        pytest.skip("is for GPUs")
    try:
        return kernels.GPU_KERNELS[label](BF16)
    except (ImportError, UnavailableError) as error:
        pytest.skip(str(error))


def inputs(heads=3):
    return torch.randn(token_count(SEGMENTS), 3, heads, 128, generator=torch.Generator().manual_seed(0)).to(BF16)


def tile_errors(out, expected, tiling):
    """The relative error of each query tile in each head."""

    def by_tile(x):
        sums = torch.zeros(len(tiling.slots), x.shape[1])
        return sums.index_add_(0, tiling.tile_of_token, x.square().sum(-1))

    return (by_tile(out.cpu().float() - expected) / by_tile(expected)).sqrt()


@pytest.mark.parametrize("label", [kernels.TRITON, kernels.PORTABLE.label])
@pytest.mark.parametrize("tile", [64, 128, 256])
def test_fasth3s_attention_follows_its_rules(device, label, tile):
    routing, packed = VSA(tile, 0.7, 0.4).routing(SEGMENTS), inputs(heads=9)
    expected = sparse.attention(*packed.unbind(1), 1, *sparse.tiles_of(SEGMENTS, tile, 0.7, 0.4))
    fine, coarse = load(label, device).build(routing, sdpa.plain, device.torch)(*packed.to(device.torch).unbind(1))
    assert relative_error(fine.cpu().float() + coarse.cpu()[routing.tiling.tile_of_token], expected) < 0.02


@pytest.mark.parametrize("label", [*kernels.GPU_KERNELS, kernels.PORTABLE.label])
@pytest.mark.parametrize("method", ["sol", "sla", "vsa"])
def test_a_method_matches_comfy_kitchens_cpu_form(device, label, method):
    """Rounding may flip a tile's choice where two scores are close, so the median tile is judged."""
    pytest.importorskip("comfy_kitchen.backends.eager.sol_attn")
    from support import kitchen

    config, kernel, packed = SparseConfig(method, extra_tokens=0), load(label, device), inputs()
    routing = SolFamily(config).routing(SEGMENTS)
    out, _ = kernel.build(routing, sdpa.plain, device.torch)(*packed.to(device.torch).unbind(1))
    expected = kitchen.reference(config, SEGMENTS, *packed.float().unbind(1))
    assert out.isfinite().all() and tile_errors(out, expected, routing.tiling).median() < kernel.tolerance


def test_extra_tokens_bring_sol_nearer_to_dense_attention(device):
    kernel, packed = load(kernels.KITCHEN, device), inputs()
    if not kernel.has_extra_tokens:
        pytest.skip("needs comfy-kitchen 0.2.33")
    packed[:, 0] = packed[:, 0] / 4 + 2 * packed[0, 0]  # all queries like the same few keys, in any tile
    dense, errors = attention(*packed.unbind(1))[0], []
    for extra_tokens in (0, 256):
        routing = SolFamily(SparseConfig(extra_tokens=extra_tokens)).routing(SEGMENTS)
        out, _ = kernel.build(routing, sdpa.plain, device.torch)(*packed.to(device.torch).unbind(1))
        errors.append(relative_error(out.cpu(), dense))
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("label", kernels.GPU_KERNELS)
@pytest.mark.parametrize("method", ["sol", "sla", "vsa"])
def test_a_kernel_that_loads_passes_its_trial(device, label, method):
    load(label, device)
    on_trial = SolFamily(SparseConfig(method, keep=kernels.TRIAL_KEEP))
    assert kernels.choose((label,), on_trial, device, BF16, 128).label == label


def test_rainfusion_with_nearly_every_tile_is_dense_attention(device):
    pytest.importorskip("mindiesd")
    pattern, packed = RainFusion(SparseConfig("rainfusion", keep=0.999, min_tokens=0)), inputs()
    assert pattern.describe(device, BF16, 128).label
    built = pattern.build(SEGMENTS, sdpa.plain, device, BF16, 128)
    out, _ = built(*packed.to(device.torch).unbind(1), Position())
    assert relative_error(out.cpu(), attention(*packed.unbind(1))[0]) < 0.02


def test_fast_makes_a_clip_on_two_ranks_and_names_its_kernels():
    with H3.load("demo", devices=CARDS[:1] * 2, attention="fast", progress=False) as h3:
        clip = h3.generate("A cat", width=864, height=480, frames=124, steps=3)
    print(clip.report["attention"])
    is_sparse = clip.report["attention"].startswith(("Sol", "RainFusion"))
    assert clip.video.isfinite().all() and clip.report["sparse"]["steps"] == ([1, 2] if is_sparse else [])
