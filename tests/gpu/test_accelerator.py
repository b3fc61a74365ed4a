"""On real GPUs or NPUs: `python -m pytest tests/gpu`.

One card is enough, and neither ComfyUI nor diffusers is needed.
"""

import pytest
import torch
from safetensors.torch import save_file

from h3_core import H3, Keyframe, Lora
from h3_core.architecture import Part
from h3_core.attention.registry import KERNELS
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.cli import doctor, metrics
from h3_core.errors import UnavailableError
from h3_core.ops import registry as fused
from h3_core.ops.reference import REFERENCE_OPS, Ops
from h3_core.pool.pool import Pool
from h3_core.runtime.accelerator import open_device
from h3_core.runtime.devices import Vendor, resolve_devices, vendor_of
from support import difference, runs
from support.formula import attention, check_operations, relative_error

CARDS = [name for name in resolve_devices("auto") if vendor_of(name) is not Vendor.CPU]
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CARDS, reason="needs a GPU or NPU")]


@pytest.fixture(scope="module")
def two_ranks():
    with Pool(CARDS[:1] * 2) as pool:
        yield pool


def make(h3):
    picture = torch.rand(288, 320, 3, generator=torch.Generator().manual_seed(0))
    return h3.generate(
        "A cat says <d>hello</d>", width=320, height=288, frames=39, steps=3, conditions=[Keyframe(picture)]
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.label)
def test_a_kernel_matches_the_formula(kernel):
    device = open_device(CARDS[0])
    if not kernel.runs_on(device):
        pytest.skip("is for other devices")
    try:
        attend = kernel.load()
    except (ImportError, UnavailableError) as error:
        pytest.skip(str(error))
    q, k, v = torch.randn(4099, 3, 3, 128).bfloat16().to(device.torch).unbind(1)
    for queries, want_lse in ((q, False), (q[:1031], kernel.lse)):
        (out, lse), (exact, exact_lse) = attend(queries, k, v, want_lse), attention(queries.cpu(), k.cpu(), v.cpu())
        assert relative_error(out.cpu(), exact) < kernel.tolerance
        assert not want_lse or difference(lse.cpu(), exact_lse) < kernel.tolerance


@pytest.mark.parametrize("provider", fused.PROVIDERS, ids=lambda provider: provider.label)
def test_a_providers_fused_operations_follow_their_formulas(provider):
    device = open_device(CARDS[0])
    if not provider.serves(device):
        pytest.skip("is for other devices")
    pytest.importorskip(provider.package)
    offered = vars(pytest.importorskip(f"h3_core.ops{provider.module}"))
    ops = Ops(**{name: offered[name] for name in vars(REFERENCE_OPS) if name in offered})
    check_operations(ops, torch.bfloat16, 6e-3, device.torch)


@pytest.mark.parametrize("exchange", ["qkv", "input"])
def test_waves_change_nothing(two_ranks, demo_checkpoint, exchange):
    ours, plain = (
        runs.sample(
            runs.on(two_ranks, demo_checkpoint, ulysses=2, exchange=exchange, head_chunks=head_chunks), 20_001, 1
        )[0]
        for head_chunks in (2, 1)
    )
    assert difference(ours, plain) < 1e-3


@pytest.mark.parametrize("axis", ["ulysses", "ring", "tensor"])
def test_two_ranks_on_one_card_match_the_cpu_in_float32(two_ranks, pools, demo_checkpoint, axis):
    if axis == "ring" and vendor_of(CARDS[0]) is Vendor.ASCEND:
        pytest.skip("Ascend has no float32 kernel that gives the log-sum-exp")
    latents, report = runs.sample(runs.on(two_ranks, demo_checkpoint, **{axis: 2}), 2053)
    assert report["transport"] == "host"
    assert difference(latents, runs.sample(runs.on(pools(1), demo_checkpoint), 2053)[0]) < 1e-3


def test_a_whole_clip_in_the_default_precision_is_close_to_the_cpus(pools, demo_checkpoint):
    with H3.load("demo") as h3:
        clip = make(h3)
    assert metrics.compare(clip, make(runs.on(pools(1), demo_checkpoint))).passes("bfloat16")


@pytest.mark.parametrize("axis", ["ulysses", "ring", "tensor"])
def test_streamed_blocks_with_a_lora_give_the_same_bits(two_ranks, demo_checkpoint, tmp_path, axis):
    """Many steps, because a copy that overtakes the work on a block would do so only now and then."""
    generator = torch.Generator().manual_seed(0)
    halves = {"lora_A": (8, 128), "lora_B": (3072, 8)}
    tensors = {
        f"blocks.{index}.attn.qkv_proj.{half}.weight": 0.1 * torch.randn(size, generator=generator)
        for index in range(3)
        for half, size in halves.items()
    }
    save_file(tensors, tmp_path / "lora.safetensors")
    (whole, _), (streamed, report) = (
        runs.sample(
            runs.on(two_ranks, demo_checkpoint, dtype="auto", memory=memory, **{axis: 2}),
            20_011,
            steps=30,
            loras=[Lora(tmp_path / "lora.safetensors")],
        )
        for memory in (None, "1MiB")
    )
    assert report["streamed_blocks"] == [3, 3] and difference(streamed, whole) == 0


@pytest.mark.timeout(3600)
def test_the_doctor_finds_nothing():
    assert doctor.examine(print, ",".join(CARDS if len(CARDS) > 1 else CARDS * 2))


@pytest.mark.parametrize("kind", ["pruned int8", "pruned fp8", "nvfp4"])
def test_a_quantised_transformer_is_close_to_the_cpus(two_ranks, pools, demo_checkpoint, tmp_path, kind):
    pytest.importorskip("comfy_kitchen")
    from support import quantise

    tensors = quantise.transformer(demo_checkpoint.components[Part.DIT].path / "model.safetensors", kind)
    save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / "dit.safetensors")
    checkpoint = open_checkpoint(tmp_path / "dit.safetensors", {}, qkv_layout="interleaved")
    expected = runs.sample(runs.on(pools(1), checkpoint))[0]
    for axis in ("ulysses", "tensor"):
        latents = runs.sample(runs.on(two_ranks, checkpoint, dtype="auto", **{axis: 2}))[0]
        assert max(map(relative_error, latents, expected)) < metrics.MAX_LATENT_ERROR["bfloat16"]
