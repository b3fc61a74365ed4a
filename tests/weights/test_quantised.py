"""Quantised layers against comfy-kitchen's dequantised weights. tests/comfyui compares transformers with ComfyUI's."""

import itertools
import json

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from h3_core import H3Error, Keyframe
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.runtime.devices import QuantKernels
from h3_core.weights.key_maps import NAMINGS
from h3_core.weights.loader import Weights
from h3_core.weights.quant.markers import take_schemes
from h3_core.weights.safetensors_file import Mapper, read_header
from support import ascend, difference, layouts, quantise, runs
from support.formula import relative_error

INPUTS, OUTPUTS = 768, 416  # three rotation groups, and scale tiles that end part-way
RANDOM = torch.Generator().manual_seed(0)
WEIGHT, BIAS, X = (torch.randn(size, generator=RANDOM) for size in ((OUTPUTS, INPUTS), (OUTPUTS,), (32, INPUTS)))
KINDS = ["int8", "plain int8", "fp8", "nvfp4", *quantise.GROUPED, "w4a4", "mxfp8", "block fp8"]


class OneLayer:
    def __init__(self, folder, tensors, metadata=None):
        path = layouts.save(
            folder / "layer.safetensors", {f"a.{name}": x for name, x in (tensors | {"bias": BIAS}).items()}, metadata
        )
        header = read_header(path)
        self.tensors, self.schemes = header.tensors, take_schemes(path, header.tensors, header.metadata, NAMINGS[0])

    def read(self, name, shape):
        assert self.tensors[name].shape == shape
        return Mapper().view(self.tensors[name])

    def linear(self, quant_kernels=QuantKernels.NONE, bias=True, dtype=torch.float32, **cut):
        return Weights(self, torch.device("cpu"), dtype, quant_kernels).linear("a", INPUTS, OUTPUTS, bias=bias, **cut)


@pytest.mark.parametrize("kind", KINDS)
def test_the_dequantising_path_is_the_dequantised_layer(tmp_path, kind):
    tensors, plain = quantise.layer(WEIGHT, kind)
    layer = OneLayer(tmp_path, tensors).linear()
    assert difference(layer.dense(), plain) < 1e-5 and relative_error(layer(X), F.linear(X, plain, BIAS)) < 1e-5
    assert layer.codes.nbytes == tensors["weight"].nbytes


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.012), ("plain int8", 0.012), ("fp8", 0.04)])
def test_the_kernels_add_only_the_rounding_of_activations(tmp_path, kind, limit):
    """Gaussian values lose about 0.8% to 8 bits scaled by their maximum, and about 2.7% to 3 bits of mantissa."""
    tensors, plain = quantise.layer(WEIGHT, kind)
    layer = OneLayer(tmp_path, tensors).linear(QuantKernels.INT8 | QuantKernels.FLOAT8)
    assert limit / 4 < relative_error(layer(X), F.linear(X, plain, BIAS)) < limit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["int8", "plain int8"])
def test_ascend_multiplies_in_int8_unless_float32_is_asked_for(monkeypatch, tmp_path, kind, dtype):
    tensors, plain = quantise.layer(WEIGHT, kind)
    cut = {"rows": range(37, OUTPUTS), "columns": range(100, 700)}
    layer = OneLayer(tmp_path, tensors).linear(QuantKernels.ASCEND_INT8, dtype=dtype, **cut)
    x = X[:, 100:700].to(dtype)
    with ascend.installed(monkeypatch):
        error = relative_error(layer(x), F.linear(x.float(), plain[37:, 100:700], BIAS[37:]))
        assert layer(x[:0]).shape == (0, OUTPUTS - 37)
    assert error < 1e-5 if dtype is torch.float32 else 0.005 < error < 0.012


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_decoding_by_arithmetic_needs_no_look_up(monkeypatch, tmp_path, kind):
    tensors, plain = quantise.layer(WEIGHT, kind)
    monkeypatch.delattr(F, "embedding")
    assert difference(OneLayer(tmp_path, tensors).linear(QuantKernels.ARITHMETIC).dense(), plain) < 1e-5


@pytest.mark.parametrize("quant_kernels", [QuantKernels.NONE, QuantKernels.INT8 | QuantKernels.FLOAT8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_result_goes_to_the_rows_that_it_is_given(tmp_path, kind, quant_kernels):
    layer, room = OneLayer(tmp_path, quantise.layer(WEIGHT, kind)[0]).linear(quant_kernels), torch.ones(40, OUTPUTS)
    layer(X, room[5:37])
    assert room.equal(F.pad(layer(X), (0, 0, 5, 3), value=1))


@pytest.mark.parametrize("kind", KINDS)
def test_dequantising_in_slabs_or_through_comfy_kitchen_gives_the_same(monkeypatch, tmp_path, kind):
    monkeypatch.setattr("h3_core.weights.quant.linear.SLAB_VALUES", 37 * INPUTS)
    tensors, plain = quantise.layer(WEIGHT, kind)
    source = OneLayer(tmp_path, tensors)
    for quant_kernels, first in itertools.product((QuantKernels.NONE, QuantKernels.UNPACK), (0, 16, 128)):
        layer = source.linear(quant_kernels, bias=False, rows=range(first, OUTPUTS), columns=range(256, INPUTS))
        assert relative_error(layer(X[:, 256:]), F.linear(X[:, 256:], plain[first:, 256:])) < 1e-5


def test_nvfp4_multiplies_in_four_bits_where_the_card_can(monkeypatch, tmp_path):
    """No CPU has that product, so it is stood in for by its definition, with the checks of the CUDA backend.

    Gaussian values lose about 9.5% to NVFP4.
    """

    def product(a, b, scale_a, scale_b, tiles_a, tiles_b, bias, dtype):
        for codes, tiles in ((a, tiles_a), (b, tiles_b)):
            assert tiles.shape == (-(-len(codes) // 128) * 128, codes.shape[1] // 8) and len(codes) % 8 == 0
        pairs = (a, scale_a, tiles_a), (b, scale_b, tiles_b)
        return F.linear(*(comfy_kitchen.dequantize_nvfp4(*pair, torch.float32) for pair in pairs)).to(dtype)

    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", product)
    tensors, plain = quantise.layer(WEIGHT, "nvfp4")
    exact, x = F.linear(X[:21, 192:], plain[128:, 192:], BIAS[128:]), X[:21, 192:].bfloat16()
    cut = {"rows": range(128, OUTPUTS), "columns": range(192, INPUTS), "dtype": torch.bfloat16}
    assert relative_error(OneLayer(tmp_path, tensors).linear(QuantKernels.FLOAT4, **cut)(x), exact) < 0.01  # as it asks
    tensors["comfy_quant"] = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    for scale in ({}, {"input_scale": torch.tensor(0.004)}):
        layer = OneLayer(tmp_path / str(len(scale)), tensors | scale).linear(QuantKernels.FLOAT4, **cut)
        assert 0.05 < relative_error(layer(x), exact) < 0.12


@pytest.mark.parametrize("kind", KINDS)
def test_slices_add_up_at_cuts_that_split_groups_and_scale_tiles(tmp_path, kind):
    tensors, plain = quantise.layer(WEIGHT, kind)
    source, expected = OneLayer(tmp_path, tensors), F.linear(X, plain)
    by_rows = [source.linear(bias=False, rows=range(*cut))(X) for cut in ((0, 37), (37, 300), (300, OUTPUTS))]
    by_columns = [
        source.linear(bias=False, columns=range(*cut))(X[:, slice(*cut)])
        for cut in ((0, 128), (128, 397), (397, INPUTS))
    ]
    assert (
        relative_error(torch.cat(by_rows, dim=1), expected) < 1e-5 and relative_error(sum(by_columns), expected) < 1e-5
    )


def test_older_ways_of_marking_a_layer_mean_the_same(tmp_path):
    tensors, plain = quantise.layer(WEIGHT, "int8")
    options = json.loads(bytes(tensors.pop("comfy_quant")))
    layers = {"layers": {"a": {"format": options.pop("format"), "params": options}}}
    assert (
        difference(OneLayer(tmp_path, tensors, {"_quantization_metadata": json.dumps(layers)}).linear().dense(), plain)
        < 1e-5
    )
    tensors, plain = quantise.layer(WEIGHT, "fp8")
    legacy = {"weight": tensors["weight"], "scale_weight": tensors["weight_scale"], "scaled_fp8": torch.zeros(0)}
    assert difference(OneLayer(tmp_path, legacy).linear().dense(), plain) == 0
    assert OneLayer(tmp_path, {"weight": tensors["weight"]}).linear().dense().equal(tensors["weight"].float())


def test_the_table_beats_a_marker_as_in_comfyui_unless_it_is_stale(tmp_path):
    def table(**options):
        return {"_quantization_metadata": json.dumps({"layers": {"a": options}})}

    tensors, plain = quantise.layer(WEIGHT, "int8")
    unrotated = OneLayer(tmp_path, tensors, table(format="int8_tensorwise")).linear().dense()
    assert unrotated.equal(tensors["weight"] * tensors["weight_scale"])
    assert difference(OneLayer(tmp_path, tensors, table(format="float8_e4m3fn")).linear().dense(), plain) < 1e-5
    assert OneLayer(tmp_path, {"weight": WEIGHT}, table(format="int8_tensorwise")).linear().dense().equal(WEIGHT)


def test_a_grouped_layers_shapes_beat_a_stale_group_size(tmp_path):
    tensors, plain = quantise.layer(WEIGHT, "w6a8")
    tensors["comfy_quant"] = torch.tensor(list(b'{"format": "w6a8_int8", "group_size": 16}'), dtype=torch.uint8)
    assert difference(OneLayer(tmp_path, tensors).linear().dense(), plain) < 1e-5


def test_an_old_marker_of_two_elements_asks_for_full_precision(tmp_path):
    tensors, plain = quantise.layer(WEIGHT, "fp8")
    legacy = {"weight": tensors["weight"], "scale_weight": tensors["weight_scale"], "scale_input": torch.tensor(0.05)}
    for count in (0, 2):
        layer = OneLayer(tmp_path, legacy | {"scaled_fp8": torch.zeros(count)}).linear(QuantKernels.FLOAT8)
        assert (relative_error(layer(X), F.linear(X, plain, BIAS)) < 1e-5) == (count == 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantos_int8_and_float8_with_a_scale_for_each_row_are_read(tmp_path, dtype):
    scale = (WEIGHT.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes, one = (WEIGHT / scale).round().to(dtype), torch.ones(())
    quanto = {"weight._data": codes, "weight._scale": scale, "input_scale": one, "output_scale": one.clone()}
    by_row = {"weight": codes, "weight_scale": scale, "input_scale": one}
    source = OneLayer(tmp_path, quanto if dtype is torch.int8 else by_row)
    layer = source.linear(QuantKernels.INT8 | QuantKernels.FLOAT8)
    assert relative_error(layer(X), F.linear(X, codes.float() * scale, BIAS)) < 1e-5
    assert "a.output_scale" not in source.tensors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "awq_w4a16"}, "quantised as awq_w4a16.*Use an int8_convrot"),
        ({"format": "w6a8_int8"}, "do not fit"),
        ({"format": "convrot_w4a4", "linear_dtype": "int2"}, "do not fit"),
        ({"format": "mxfp8"}, "do not fit"),
        (None, "an unnamed format"),
        ({"format": "nvfp4"}, "do not fit"),
        ({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 128}, "do not fit"),
        ({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": [4]}, "do not fit"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, options, message):
    tensors = quantise.layer(WEIGHT, "int8")[0]
    tensors["comfy_quant"] = torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)
    with pytest.raises(H3Error, match=message):
        OneLayer(tmp_path, {name: x for name, x in tensors.items() if options or name != "comfy_quant"})


@pytest.mark.parametrize(
    "layout", [{"ulysses": 3}, {"ring": 2}, {"tensor": 2}, {"tensor": 3}, {"tensor": 2, "ulysses": 2}], ids=str
)
@pytest.mark.parametrize("kind", ["pruned int8", "pruned fp8", "nvfp4"])
def test_a_quantised_transformer_runs_in_every_layout(pools, single_files, tmp_path, kind, layout):
    checkpoint = open_checkpoint(
        layouts.save(tmp_path / "dit.safetensors", quantise.transformer(single_files["model"], kind)), {}
    )
    ranks = layout.get("tensor", 1) * layout.get("ulysses", 1) * layout.get("ring", 1)
    ours, alone = (
        runs.sample(runs.on(pools(ranks), checkpoint, **layout))[0],
        runs.sample(runs.on(pools(1), checkpoint))[0],
    )
    assert max(map(relative_error, ours, alone)) < 1e-5


LANGUAGE = r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.\w+)_proj"


@pytest.mark.parametrize(
    ("part", "kinds"),
    [
        (Part.TEXT_ENCODER, {LANGUAGE: "nvfp4", r"model\.embed_tokens": "plain int8"}),
        (Part.TEXT_ENCODER, {LANGUAGE: "int8"}),
        (Part.TEXT_ENCODER, {r"model\.layers\.\d+\.self_attn\..*_proj": "block fp8", r".*\.up_proj": "w4a8"}),
        (Part.VIDEO_VAE, {r"decoder\.transformer_blocks\.\d+\.(attn|ff)\.\w+": "fp8"}),
        (Part.VIDEO_VAE, {r"decoder\.transformer_blocks\.\d+\.(attn|ff)\.\w+": "int8"}),
    ],
)
def test_a_quantised_encoder_or_vae_gives_the_clip_of_its_dequantised_twin(
    pools, checkpoint, diffusers_folder, single_files, tmp_path, part, kinds
):
    """test_pipeline.py ties plain files to transformers and diffusers."""
    clips = []
    for name, tensors in zip(
        ("quantised", "plain"), quantise.file(load_file(single_files[part.value]), kinds), strict=True
    ):
        h3 = runs.on(
            pools(2), open_checkpoint(diffusers_folder, {part: layouts.save(tmp_path / f"{name}.safetensors", tensors)})
        )
        clips.append(
            h3.generate(
                "A <d>cat</d>", width=64, height=64, frames=22, steps=1, conditions=[Keyframe(torch.ones(8, 8))]
            )
        )
    assert relative_error(clips[0].video, clips[1].video) < 1e-5
