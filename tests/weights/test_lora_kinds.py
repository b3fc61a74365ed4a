"""LoKr, LoHa and DoRA, unmerged, against the weights that ComfyUI merges them into."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from h3_core import H3Error, Lora
from h3_core.architecture import Part
from h3_core.attention.backends import sdpa
from h3_core.checkpoint import demo_variants
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.loras import open_loras
from h3_core.checkpoint.random_weights import random_weights
from h3_core.model.dit import offloaded_blocks
from h3_core.parallel.tensor_parallel import TPShard
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.loader import OnDisk, Weights
from h3_core.weights.lora import dora
from h3_core.weights.lora.kinds import loha, lokr
from support import comfy_merge, comfyui_path, difference, gguf_files, layouts, loras, lycoris, quantise, runs
from support.formula import relative_error
from support.forward import Watched, forward, patches
from support.lycoris import KINDS, LAYERS, only

NEW_KINDS = [kind for kind in KINDS if kind != "LoRA"]
MAIN_KINDS = ["LoKr", "LoHa", "DoRA", "DoRA by columns"]
FORMATS = ["int8", "fp8", "nvfp4"]
# These need a transformer that is wide enough for ConvRot's groups and GGML's blocks of 256.
PACKED_FORMATS = ["w6a8", "w4a8", "w4a4", "mxfp8", "block fp8", "Q4_K", "Q8_0"]
WIDE = replace(demo_variants.DIT, blocks=1, heads=4)
STRENGTH = 0.7
STACK = [("LoRA", 0.5), ("DoRA", 1.0), ("LoKr", -0.4), ("DoKr by columns", 0.6), ("DoHa", 0.3), ("LoHa", 0.5)]


@pytest.fixture(scope="module")
def weights(single_files):
    return load_file(single_files["model"])


@pytest.fixture(scope="module")
def adapters(weights):
    return {kind: lycoris.invent(weights, kind, seed) for seed, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def quantised(weights):
    return {format: quantise.file(weights, {quantise.MAIN_LINEARS: format}) for format in FORMATS}


@pytest.fixture(scope="module")
def wide_weights():
    return {name: torch.from_numpy(x) for name, x in random_weights(WIDE, FusedOrder.STACKED).items()}


@pytest.fixture(scope="module")
def wide_adapters(wide_weights):
    return {kind: lycoris.invent(only(wide_weights, quantise.MAIN_LINEARS), kind) for kind in MAIN_KINDS}


@pytest.fixture(scope="module")
def packed(wide_weights, tmp_path_factory):
    """For each format, the wide transformer's file and the plain tensors that it means."""
    folder, files = tmp_path_factory.mktemp("packed"), {}
    for format in PACKED_FORMATS:
        if format.startswith("Q"):
            path = folder / f"{format}.gguf"
            files[format] = path, gguf_files.write(path, wide_weights, {rf"{quantise.MAIN_LINEARS}\.weight": format})
        else:
            stored, plain = quantise.file(wide_weights, {quantise.MAIN_LINEARS: format})
            files[format] = layouts.save(folder / f"{format}.safetensors", stored), plain
    return files


@pytest.fixture(scope="module")
def merged(weights, adapters, quantised, wide_adapters, packed, tmp_path_factory):
    jobs = {kind: (weights, [(adapters[kind], STRENGTH)]) for kind in NEW_KINDS}
    jobs["stack"] = weights, [(adapters[kind], strength) for kind, strength in STACK]
    for format, (_, plain) in quantised.items():
        jobs |= {(kind, format): (plain, [(adapters[kind], STRENGTH)]) for kind in MAIN_KINDS}
    for format, (_, plain) in packed.items():
        layers = only(plain, quantise.MAIN_LINEARS)
        jobs |= {(kind, format): (layers, [(wide_adapters[kind], STRENGTH)]) for kind in MAIN_KINDS}
    return comfy_merge.merged(comfyui_path(), tmp_path_factory.mktemp("merged"), jobs)


@pytest.fixture
def save(tmp_path_factory):
    return lambda tensors: layouts.save(tmp_path_factory.mktemp("file") / "minimax_h3_fl2va_bf16.safetensors", tensors)


@pytest.fixture(scope="module")
def base(single_files):
    return open_checkpoint(single_files["model"], {})


def velocities(checkpoint, *given):
    return forward(checkpoint, sdpa.plain, 131, torch.float32, torch.device("cpu"), given)


@pytest.fixture(scope="module")
def unchanged(base):
    return velocities(base)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", NEW_KINDS)
def test_each_kind_on_each_layer_alone_matches_comfyui(weights, adapters, merged, base, unchanged, save, kind, layer):
    ours = velocities(base, Lora(save(only(adapters[kind], LAYERS[layer])), STRENGTH))
    expected = velocities(open_checkpoint(save(weights | only(merged[kind], LAYERS[layer])), {}))
    assert difference(ours, expected) < 1e-4 and difference(ours, unchanged) > 3e-3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_on_quantised_and_sharded_weights_it_matches_comfyui_on_the_dequantised_ones(
    pools, adapters, quantised, merged, save, kind, format
):
    expected = runs.sample(runs.on(pools(1), open_checkpoint(save(merged[kind, format]), {})))[0]
    h3 = runs.on(pools(3), open_checkpoint(save(quantised[format][0]), {}), tensor=3)
    assert difference(runs.sample(h3, loras=[Lora(save(adapters[kind]), STRENGTH)])[0], expected) < 1e-4


@pytest.mark.parametrize("format", PACKED_FORMATS)
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_on_packed_weights_it_matches_comfyui_whole_and_in_shards(wide_adapters, packed, merged, save, kind, format):
    (path, plain), changed = packed[format], merged[kind, format]
    checkpoint, adapter = open_checkpoint(path, {}), Lora(save(wide_adapters[kind]), STRENGTH)
    expected = velocities(open_checkpoint(save(plain | changed), {}))
    assert difference(velocities(checkpoint, adapter), expected) < 1e-4

    source, inner = OnDisk(checkpoint.components[Part.DIT]), WIDE.heads * WIDE.head_dim
    block = Weights(source, torch.device("cpu"), torch.float32, patches=patches(checkpoint, adapter)).at("blocks.0")
    heads, channels, ffn = range(1, 3), range(WIDE.head_dim, 3 * WIDE.head_dim), range(171, 342)  # cut inside groups
    qkv = block.qkv("attn.qkv_proj", WIDE.hidden, WIDE.heads, WIDE.head_dim, keep=heads)
    shards = {
        "attn.qkv_proj": (qkv.layer, lambda whole: whole.unflatten(0, (3, -1))[:, channels].flatten(0, 1)),
        "attn.out_proj": (
            block.linear("attn.out_proj", inner, WIDE.hidden, columns=channels),
            lambda whole: whole[:, channels],
        ),
        "mlp.fc1": (
            block.gate_and_value("mlp.fc1", WIDE.hidden, WIDE.ffn, keep=ffn),
            lambda whole: whole.unflatten(0, (2, -1))[:, ffn].flatten(0, 1),
        ),
        "mlp.fc2": (block.linear("mlp.fc2", WIDE.ffn, WIDE.hidden, columns=ffn), lambda whole: whole[:, ffn]),
    }
    for name, (shard, cut) in shards.items():
        matrix = cut(changed[f"blocks.0.{name}.weight"])
        x = torch.randn(5, matrix.shape[1], generator=torch.Generator().manual_seed(0))
        assert relative_error(shard(x), F.linear(x, matrix)) < 1e-5, name


@pytest.mark.parametrize("layout", [{"tensor": 3}, {"ulysses": 3, "exchange": "input"}], ids=str)
@pytest.mark.parametrize("source", ["diffusers_folder", "official_folder"])
def test_a_stack_of_all_kinds_applies_in_comfyuis_order_on_any_layout(
    pools, adapters, merged, save, request, source, layout
):
    expected = runs.sample(runs.on(pools(1), open_checkpoint(save(merged["stack"]), {})))[0]
    h3 = runs.on(pools(3), open_checkpoint(request.getfixturevalue(source), {}), **layout)
    stack = [Lora(save(adapters[kind]), strength) for kind, strength in STACK]
    assert difference(runs.sample(h3, loras=stack)[0], expected) < 1e-4


def test_working_on_a_few_rows_and_tokens_at_a_time_gives_the_same(monkeypatch, adapters, merged, base, save):
    for module in (dora, loha, lokr):
        monkeypatch.setattr(module, "UPDATE_TOKENS", 50)
    monkeypatch.setattr(loha, "MAX_FORMED_VALUES", 5000)
    monkeypatch.setattr(dora, "SLAB_VALUES", 7000)
    ours = velocities(base, *(Lora(save(adapters[kind]), strength) for kind, strength in STACK))
    assert difference(ours, velocities(open_checkpoint(save(merged["stack"]), {}))) < 1e-4


def test_a_streamed_block_takes_its_norms_only_once(adapters, base, save):
    def reads(*given):
        source = Watched(base.components[Part.DIT])
        streamed = offloaded_blocks(
            base.dit,
            Weights(source, torch.device("cpu"), torch.float32, patches=patches(base, *given)),
            TPShard.whole(base.dit),
        )
        counts = []
        for _ in range(2):
            source.reads.clear()
            list(streamed.prefetched())
            counts.append(len(source.reads))
        return counts

    (plain, _), (first, second) = reads(), reads(Lora(save(adapters["DoRA"])))
    assert first > second == plain


@pytest.mark.parametrize("kind", ["LoKr", "DoHa"])
def test_rows_of_q_k_and_v_may_be_interleaved(pools, weights, adapters, merged, save, kind):
    """The same tensors, on a transformer whose stacked rows are taken for interleaved ones."""

    def on(tensors, ranks):
        return runs.on(pools(ranks), open_checkpoint(save(tensors), {}, qkv_layout="interleaved"), tensor=ranks)

    ours = runs.sample(on(weights, 3), loras=[Lora(save(adapters[kind]), STRENGTH, qkv_layout="interleaved")])[0]
    assert difference(ours, runs.sample(on(merged[kind], 1))[0]) < 1e-4


@pytest.mark.parametrize(("ending", "axis"), [("lora_magnitude_vector.weight", 1), ("dora_scale", 0)])
def test_a_dora_under_diffusers_names_follows_the_paper(pipeline, base, save, tmp_path, ending, axis):
    """W' = m · (W + Δ) / ‖W + Δ‖, for q, k and v separately. ComfyUI loads neither file."""
    transformer, generator = pipeline.transformer, torch.Generator().manual_seed(0)
    factors = loras.invent(transformer, loras.EVERY)
    tensors, changes = loras.spelled(factors, "{}.lora_A.weight", "{}.lora_B.weight", "{}.alpha"), {}
    for name, change in loras.differences(factors).items():
        weight = transformer.state_dict()[name]
        norms = (weight + change).norm(dim=axis, keepdim=True)
        magnitude = weight.norm(dim=axis, keepdim=True) * (1 + 0.2 * torch.randn(norms.shape, generator=generator))
        tensors[name.replace("weight", ending)] = magnitude.squeeze(1)
        changes[name] = (weight + change) * magnitude / norms - weight
    expected = velocities(open_checkpoint(loras.merged(transformer, tmp_path / "dit.safetensors", changes), {}))
    assert difference(velocities(base, Lora(save(tensors))), expected) < 1e-4


FC2 = "blocks.0.mlp.fc2"
HALVES = {"lora_up.weight": (64, 2), "lora_down.weight": (2, 192)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lokr_w1": (8, 8)}, "lokr_w1 without its other half"),
        ({"lokr_w1": (8, 8), "lokr_w2": (8, 25)}, r"has \[64, 200\] where the transformer has \[64, 192\]"),
        ({"lokr_w1": (8, 8), "lokr_w2": (8, 24, 3, 3)}, "made for a convolution"),
        ({"hada_w1_a": (64, 2), "hada_w1_b": (2, 192), "hada_w2_a": (64, 2), "hada_w2_b": (2, 96)}, "two matrices"),
        (HALVES | {"dora_scale": (7, 1)}, r"DoRA magnitudes are \[7, 1\]"),
        (HALVES | {"lora_mid.weight": (2, 2, 3, 3)}, "is a Tucker decomposition"),
        ({"oft_blocks": (4, 16, 16)}, "is an OFT"),
        ({"a1.weight": (192, 2), "b1.weight": (64, 2)}, "is a GLoRA"),
        ({"ia3_l": (64, 1)}, "is an IA3"),
        ({"set_weight": (64, 192)}, "replaces whole layers"),
    ],
)
def test_what_cannot_apply_is_named_from_the_header(base, save, shapes, message):
    with pytest.raises(H3Error, match=message):
        open_loras([Lora(save({f"{FC2}.{role}": torch.ones(shape) for role, shape in shapes.items()}))], base)
