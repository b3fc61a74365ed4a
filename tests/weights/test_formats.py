"""Whole transformers in each newer format, against the weights that comfy-kitchen or `gguf` dequantises them to."""

import functools
import json
import re
import sys

import pytest
import torch

from h3_core import Lora
from h3_core.architecture import Part
from h3_core.checkpoint import demo_variants
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.random_weights import random_weights
from h3_core.weights import quant
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import OnDisk, Weights
from h3_core.weights.offload import size_of
from h3_core.weights.quant.formats import layer_classes
from support import gguf_files, layouts, quantise, runs
from support.formula import relative_error
from support.forward import blocks_of, resident

DIT = demo_variants.DIT  # it is wide enough for ConvRot's groups and GGML's blocks of 256
MIXED = {
    r".*qkv_proj\.weight": "Q4_K",
    r".*out_proj\.weight": "Q6_K",
    r".*fc1\.weight": "Q5_0",
    r".*fc2\.weight": "Q8_0",
}
BITS = {"w6a8": 6.25, "w4a8": 4.5, "w4a4": 4, "mxfp8": 8.25, "block fp8": 8.25, "gguf": 8.5}  # at most, for a weight


@pytest.fixture(scope="module")
def tensors():
    return {name: torch.from_numpy(x) for name, x in random_weights(DIT, FusedOrder.STACKED).items()}


@pytest.fixture(scope="module")
def lora(tensors, tmp_path_factory):
    generator, halves = torch.Generator().manual_seed(0), {}
    for name, x in tensors.items():
        if match := re.fullmatch(rf"({quantise.MAIN_LINEARS})\.weight", name):
            halves[f"{match[1]}.lora_A.weight"] = torch.randn(4, x.shape[1], generator=generator) / 16
            halves[f"{match[1]}.lora_B.weight"] = torch.randn(len(x), 4, generator=generator) / 8
    return Lora(layouts.save(tmp_path_factory.mktemp("lora") / "lora.safetensors", halves))


@pytest.fixture(scope="module", params=BITS)
def twins(request, tensors, tmp_path_factory):
    """The kind, the quantised checkpoint and its plain twin."""
    kind, folder = request.param, tmp_path_factory.mktemp("twins")
    if kind == "gguf":
        plain = gguf_files.write(path := folder / "dit.gguf", tensors, MIXED)
    else:
        stored, plain = quantise.file(tensors, {quantise.MAIN_LINEARS: kind})
        path = layouts.save(folder / "dit.safetensors", stored)
    return kind, open_checkpoint(path, {}), open_checkpoint(layouts.save(folder / "plain.safetensors", plain), {})


def test_every_layout_gives_the_dequantised_twins_latents_with_a_lora(pools, twins, lora):
    _, checkpoint, plain = twins
    sample = functools.partial(runs.sample, steps=1, loras=[lora])
    expected = sample(runs.on(pools(1), plain))[0]
    for ranks, layout in ((1, {}), (2, {"ulysses": 2}), (2, {"ring": 2}), (2, {"tensor": 2}), (3, {"tensor": 3})):
        ours = sample(runs.on(pools(ranks), checkpoint, **layout))[0]
        assert max(map(relative_error, ours, expected)) < 2e-5, layout


def test_the_blocks_stay_compressed(twins):
    kind, checkpoint, _ = twins
    weights = Weights(OnDisk(checkpoint.components[Part.DIT]), torch.device("meta"), torch.bfloat16)
    block = blocks_of(resident(DIT, weights))[0]
    scales_and_norms = 0.3
    assert 8 * size_of(block) / DIT.block_weights(DIT.heads, DIT.ffn) < BITS[kind] + scales_and_norms


NEW_FORMAT = """
import dataclasses
import torch
from .linear import QuantisedLinear
from .schemes import Scheme

@dataclasses.dataclass(frozen=True, kw_only=True)
class Halves(QuantisedLinear):
    names = ("halves",)

    @classmethod
    def scheme_of(cls, layer):
        return Scheme(group=1, **layer.common_fields())

    def _dequantise(self, rows, out):
        torch.mul(self.codes[rows], 0.5, out=out)
"""


def test_a_new_format_is_one_new_file(monkeypatch, tensors, tmp_path, request):
    (tmp_path / "halves.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(quant, "__path__", [*quant.__path__, str(tmp_path)])
    layer_classes.cache_clear()
    request.addfinalizer(layer_classes.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop(f"{quant.__name__}.halves"))
    codes = torch.randint(-9, 9, (DIT.hidden, DIT.ffn), dtype=torch.int8)
    table = {"_quantization_metadata": json.dumps({"layers": {"blocks.0.mlp.fc2": {"format": "halves"}}})}
    path = layouts.save(tmp_path / "dit.safetensors", tensors | {"blocks.0.mlp.fc2.weight": codes}, table)
    weights = Weights(OnDisk(open_checkpoint(path, {}).components[Part.DIT]), torch.device("cpu"), torch.float32)
    assert blocks_of(resident(DIT, weights))[0].mlp.fc2.dense().equal(codes / 2)
