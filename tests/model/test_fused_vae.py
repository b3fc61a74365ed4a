"""The video VAE's paths for accelerators, run on the CPU through comfy-kitchen's eager backend."""

import copy

import comfy_kitchen
import pytest
import torch
from safetensors.torch import load_file

from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.model.video_vae.attention import exact_attention, int8_attention_if_working
from h3_core.model.video_vae.decoder import VideoDecoder, choose_decoder_ops, offloaded_decoder_blocks
from h3_core.model.video_vae.encoder import VideoEncoder
from h3_core.ops import kitchen_ops
from h3_core.ops.norm_pad import choose_norm_pad, kitchen_norm_silu_pad, norm_silu_pad
from h3_core.runtime.devices import QuantKernels, Vendor
from h3_core.weights.loader import OnDisk, Weights
from support import layouts, quantise
from support.formula import relative_error

CPU = torch.device("cpu")


@pytest.fixture
def card(posing):
    device = posing(Vendor.NVIDIA)
    device.quant_kernels = QuantKernels.INT8
    return device


@pytest.mark.parametrize("frames", [1, 17])
def test_the_fused_float16_encoder_matches_diffusers(pipeline, checkpoint, card, frames):
    vae = checkpoint.components[Part.VIDEO_VAE]
    pixels = torch.randint(256, (3, frames, 32, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(values).view(3, 1, 1, 1) for values in (pipeline.pixel_mean, pipeline.pixel_std))
    x = ((pixels / 255 - mean) / std)[None]
    network = torch.nn.Sequential(pipeline.vae.encoder, pipeline.vae.quant_conv)
    with torch.no_grad():
        expected = network(x)[0]
        rounding = relative_error(copy.deepcopy(network).half()(x.half())[0], expected)
    norm_pad = choose_norm_pad(card, torch.float16)
    full, half = (
        VideoEncoder(vae.config, Weights(OnDisk(vae), CPU, dtype), norm_pad)(pixels)
        for dtype in (torch.float32, torch.float16)
    )
    assert norm_pad is kitchen_norm_silu_pad and half.dtype == torch.float32
    assert relative_error(full, expected) < 1e-4
    assert 1e-4 < relative_error(half, expected) < 2 * rounding  # about what diffusers itself loses in float16


def test_the_encoder_stays_with_torch_in_float32_and_where_the_kernel_is_absent_or_wrong(card, monkeypatch, caplog):
    choose = choose_norm_pad.__wrapped__
    kernel = comfy_kitchen.group_norm_silu_pad3d
    assert choose(card, torch.float32) is norm_silu_pad
    monkeypatch.setattr(comfy_kitchen, "group_norm_silu_pad3d", lambda *given, silu: kernel(*given, silu, True))
    assert choose(card, torch.float16) is norm_silu_pad and "does not work" in caplog.text  # it padded with zeros
    monkeypatch.delattr(comfy_kitchen, "group_norm_silu_pad3d")
    assert choose(card, torch.float16) is norm_silu_pad


def test_the_decoder_takes_int8_attention_only_where_it_is_present_and_right(posing, monkeypatch, caplog):
    card = posing(Vendor.NVIDIA, generation=8)

    def formula(q, k, v, scale=64**-0.5):
        return (q.float() @ k.float().mT * scale).softmax(-1) @ v.float()

    def choose():
        return int8_attention_if_working.__wrapped__(card, torch.float16, 64)

    monkeypatch.setattr(comfy_kitchen, "int8_attention_is_available", lambda: True)
    monkeypatch.setattr(comfy_kitchen, "int8_attention", formula)
    assert choose() is formula
    monkeypatch.setattr(comfy_kitchen, "int8_attention", lambda *qkv: formula(*qkv, scale=128**-0.5))
    assert choose() is exact_attention and "keeps exact attention" in caplog.text and "off by" in caplog.text
    monkeypatch.delattr(comfy_kitchen, "int8_attention")
    assert choose() is exact_attention


@pytest.mark.parametrize(
    ("kernels", "fused"),
    [
        (QuantKernels.INT8, [(None, False), (None, False), (None, False), ("swiglu", False)]),
        (
            QuantKernels.INT8 | QuantKernels.FOLDING,
            [("rms_norm", False), (None, True), ("rms_norm", False), ("swiglu", True)],
        ),
    ],
    ids=["older kitchen", "newer kitchen"],
)
def test_an_int8_decoder_block_is_four_matmuls_and_matches_its_dequantised_twin(
    single_files, diffusers_folder, tmp_path, card, monkeypatch, kernels, fused
):
    """test_pipeline.py ties the plain decoder to diffusers."""
    layers = {r"decoder\.transformer_blocks\.\d+\.(attn|ff)\.\w+": "int8"}
    quantised, plain = (
        open_checkpoint(diffusers_folder, {Part.VIDEO_VAE: layouts.save(tmp_path / f"{index}.safetensors", tensors)})
        for index, tensors in enumerate(quantise.file(load_file(single_files["video_vae"]), layers))
    )
    latents = torch.randn(2, 24, 7, 2, 3, generator=torch.Generator().manual_seed(0))

    def decode(checkpoint, dtype, *ops):
        vae = checkpoint.components[Part.VIDEO_VAE]
        weights = Weights(OnDisk(vae), CPU, dtype, kernels)
        return VideoDecoder(vae.config, weights, offloaded_decoder_blocks(vae.config, weights), *ops)(latents)

    calls = []
    kernel = comfy_kitchen.int8_linear

    def int8_linear(*arguments, **options):
        calls.append((options.get("input_act"), "residual" in options))
        return kernel(*arguments, **options)

    monkeypatch.setattr(comfy_kitchen, "int8_linear", int8_linear)
    config = plain.components[Part.VIDEO_VAE].config
    ops = choose_decoder_ops(card, torch.float16, config)
    expected = decode(plain, torch.float32)
    error = (decode(quantised, torch.float16, ops) - expected).norm() / (expected - expected.mean()).norm()
    assert ops.rms_rope_ is kitchen_ops.rms_rope_ and calls == fused * config.decoder_blocks
    assert error < 0.012, error  # what one layer loses by rounding its input to int8
