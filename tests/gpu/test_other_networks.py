"""The int8 kernels, the video VAE and the text encoder on a real GPU or NPU."""

import logging
import platform
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.model.text_encoder.language_model import offloaded_layers
from h3_core.model.text_encoder.qwen3_vl import TextEncoder, resident_vision_tower
from h3_core.model.text_encoder.tokenizer import Tokenizer
from h3_core.model.video_vae.attention import exact_attention, int8_attention_if_working
from h3_core.model.video_vae.decoder import VideoDecoder, choose_decoder_ops, offloaded_decoder_blocks
from h3_core.model.video_vae.encoder import VideoEncoder
from h3_core.ops.norm_pad import choose_norm_pad
from h3_core.runtime.accelerator import open_device
from h3_core.runtime.devices import Device, Vendor, resolve_devices, vendor_of
from h3_core.weights.quant.trials import verify_quant_kernels
from h3_core.worker.model_cache import Entry
from support.formula import relative_error

CARDS = [name for name in resolve_devices("auto") if vendor_of(name) is not Vendor.CPU]
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CARDS, reason="needs a GPU or NPU")]
CPU = Device("cpu")


@pytest.fixture
def card(caplog):
    """The first card. Its test fails if any kernel that it should have fails a trial."""
    device = open_device(CARDS[0])
    verify_quant_kernels(device)
    with torch.no_grad():
        yield device
    records = caplog.get_records("setup") + caplog.get_records("call")
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def read(component, device, dtype):
    return Entry(component.address, component, device).read(dtype)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_the_int8_matmul_passes_its_trial_or_the_card_says_why_it_has_none(card):
    assert bool(card.int8_kernel) != bool(card.int8_obstacle)


@pytest.mark.parametrize("frames", [1, 17])
def test_the_float16_video_encoder_is_close_to_the_cpus(card, demo_checkpoint, frames):
    vae = demo_checkpoint.components[Part.VIDEO_VAE]
    tile = pixels(3, frames, 256, 256)
    encoder = VideoEncoder(*read(vae, card, torch.float16), choose_norm_pad(card, torch.float16))
    expected = VideoEncoder(*read(vae, CPU, torch.float32))(tile)
    assert relative_error(encoder(tile.to(card.torch)).cpu(), expected) < 0.01


def test_the_fused_int8_video_decoder_is_close_to_the_cpus(card, demo_checkpoint, tmp_path):
    pytest.importorskip("comfy_kitchen")
    from support import quantise

    plain = demo_checkpoint.components[Part.VIDEO_VAE]
    [path] = {stored.path for stored in plain.tensors.values()}
    tensors, _ = quantise.file(load_file(path), {r"decoder\.transformer_blocks\.\d+\.(attn|ff)\.\w+": "int8"})
    shutil.copytree(plain.path, tmp_path / "vae")
    save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / "vae" / path.relative_to(plain.path))
    dit = demo_checkpoint.components[Part.DIT].path
    vae = open_checkpoint(dit, {Part.VIDEO_VAE: tmp_path / "vae"}).components[Part.VIDEO_VAE]
    latents = torch.randn(4, 24, 7, 16, 16, generator=torch.Generator().manual_seed(0))

    def decode(device, dtype, attention=exact_attention):
        config, weights = read(vae, device, dtype)
        blocks = offloaded_decoder_blocks(config, weights)
        decoder = VideoDecoder(config, weights, blocks, choose_decoder_ops(device, dtype, config))
        return decoder(latents.to(device.torch), attention).cpu()

    expected = decode(CPU, torch.float32)
    assert relative_error(decode(card, torch.float16), expected) < 0.02
    int8 = int8_attention_if_working(card, torch.float16, vae.config.head_dim)
    assert relative_error(decode(card, torch.float16, int8), expected) < 0.03


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.05), (torch.float32, 1e-3)])
def test_the_text_encoder_is_close_to_the_cpus_and_the_same_resident_or_streamed(card, demo_checkpoint, dtype, limit):
    component = demo_checkpoint.components[Part.TEXT_ENCODER]
    tokenizer = Tokenizer(demo_checkpoint.tokenizer)

    def encode(device, dtype, resident):
        config, weights = read(component, device, dtype)
        layers = offloaded_layers(config, weights)
        if resident:
            layers.fill()
        encoder = TextEncoder(config, weights, tokenizer, layers, resident_vision_tower(config, weights))
        return encoder("A cat " * 500, [pixels(256, 320, 3), pixels(3, 64, 64, 3)])[0]

    streamed = encode(card, dtype, resident=False)
    assert streamed.equal(encode(card, dtype, resident=True))
    assert relative_error(streamed, encode(CPU, torch.float32, resident=False)) < limit


@pytest.mark.skipif(
    sys.platform != "win32" and "microsoft" not in platform.release().lower(), reason="only Windows' driver spills"
)
def test_an_allocation_beyond_the_free_memory_fails(card):
    free, held = card.memory()
    card.forbid_spilling(free + held)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(free + held + 2**28, dtype=torch.uint8, device=card.torch)
