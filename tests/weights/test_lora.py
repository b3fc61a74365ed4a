"""LoRAs on real workers, against weights merged by hand. tests/comfyui compares with ComfyUI's own LoRA loader."""

import functools
import itertools
import json
import os
import shutil

import pytest
import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin
from safetensors.torch import load_file

from h3_core import H3, H3Error, Lora
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.loras import notices, open_loras
from support import difference, layouts, loras, quantise, runs
from support.formula import relative_error
from support.loras import ALPHA, DIALECTS, EVERY, LAYERS, MAIN, RANK
from support.workers import pids

TURBO = "minimax_h3_fl2v_turbo_{}.safetensors"


@pytest.fixture(scope="module")
def transformer(pipeline):
    return pipeline.transformer


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    def write(tensors, metadata=None, name="my LoRA 一.safetensors"):
        return layouts.save(tmp_path_factory.mktemp("lora") / name, tensors, metadata)

    return write


@pytest.fixture(scope="module")
def by_hand(pools, transformer, tmp_path_factory):
    def latents(*changes):
        path = loras.merged(transformer, tmp_path_factory.mktemp("merged") / "dit.safetensors", *changes)
        return runs.sample(runs.on(pools(1), open_checkpoint(path, {})))[0]

    return latents


@pytest.fixture(scope="module")
def expected(by_hand, transformer):
    return functools.cache(lambda pattern: by_hand(loras.differences(loras.invent(transformer, pattern))))


@pytest.fixture
def run(pools, checkpoint):
    return lambda *given, on=checkpoint: runs.sample(runs.on(pools(1), on), loras=given)[0]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_on_each_layer_alone_matches_merged_weights(
    run, save, expected, one_rank, transformer, dialect, layer
):
    ours = run(Lora(save(*dialect(loras.invent(transformer, LAYERS[layer])))))
    assert difference(ours, expected(LAYERS[layer])) < 1e-4 and difference(ours, one_rank()) > 0.01


@pytest.mark.parametrize("dialect", [loras.comfyui, loras.kohya, loras.diffsynth])
def test_the_tests_native_dialects_mean_what_diffusers_reads_them_as(transformer, dialect):
    """Otherwise the loader and the tests could share one wrong idea. diffusers takes heads to be 128 wide."""
    factors = loras.invent(transformer, EVERY)
    tensors, _ = dialect(factors, 2) if dialect is loras.diffsynth else dialect(factors)
    read = MiniMaxH3LoraLoaderMixin.lora_state_dict(tensors)
    for name, change in loras.differences(factors).items():
        down, up = (read[f"transformer.{name.removesuffix('weight')}lora_{half}.weight"] for half in "AB")
        assert difference(up @ down, change) < 1e-6


@pytest.mark.parametrize("layout", [{"ulysses": 3}, {"ring": 2}, {"tensor": 3}, {"tensor": 2, "ulysses": 2}], ids=str)
@pytest.mark.parametrize("source", ["diffusers_folder", "official_folder", "single_files"])
def test_any_row_order_on_any_other_in_every_layout(pools, save, expected, transformer, request, source, layout):
    files = request.getfixturevalue(source)
    checkpoint = open_checkpoint(files["model"] if source == "single_files" else files, {})
    h3 = runs.on(
        pools(layout.get("tensor", 1) * layout.get("ulysses", 1) * layout.get("ring", 1)), checkpoint, **layout
    )
    for dialect in (loras.comfyui, loras.peft, loras.diffsynth):
        lora = Lora(save(*dialect(loras.invent(transformer, EVERY))))
        assert difference(runs.sample(h3, loras=[lora])[0], expected(EVERY)) < 1e-4


def test_loras_stack_change_and_leave_on_one_warm_pool(pools, checkpoint, save, by_hand, transformer):
    first, second = loras.invent(transformer, EVERY), loras.invent(transformer, MAIN, seed=1)
    paths, h3 = (save(*loras.kohya(first)), save(*loras.peft(second))), runs.on(pools(2), checkpoint, tensor=2)
    base, workers = runs.sample(h3)[0], pids(pools(2))
    for strengths in ((1.0, 0.0), (0.4, 0.0), (0.4, -0.7), (0.0, 1.0)):
        changes = [loras.differences(*pair) for pair in zip((first, second), strengths, strict=True)]
        assert difference(runs.sample(h3, loras=list(map(Lora, paths, strengths)))[0], by_hand(*changes)) < 1e-4
    assert difference(runs.sample(h3)[0], base) == 0 and pids(pools(2)) == workers


def test_a_lora_that_is_trained_further_under_one_name_is_read_again(run, save, by_hand, transformer):
    path, later = save(*loras.comfyui(loras.invent(transformer, MAIN))), loras.invent(transformer, MAIN, seed=1)
    run(Lora(path))
    os.replace(save(*loras.comfyui(later)), path)
    assert difference(run(Lora(path)), by_hand(loras.differences(later))) < 1e-4


@pytest.mark.parametrize("layer", ["qkv", "out", "fc1", "fc2"])
@pytest.mark.parametrize("kind", ["int8", "fp8", "nvfp4"])
def test_on_quantised_weights_it_equals_merging_into_the_dequantised_ones(
    pools, run, save, single_files, transformer, kind, layer
):
    quantised, plain = quantise.file(load_file(single_files["model"]), {quantise.MAIN_LINEARS: kind})
    factors = loras.invent(transformer, LAYERS[layer])
    for name, change in loras.differences(loras.native(factors)).items():
        plain[name] = plain[name] + change
    h3 = runs.on(pools(2), open_checkpoint(save(quantised), {}), tensor=2)
    base, ours = runs.sample(h3)[0], runs.sample(h3, loras=[Lora(save(*loras.comfyui(factors)))])[0]
    assert difference(ours, run(on=open_checkpoint(save(plain), {}))) < 1e-4 and difference(ours, base) > 0.01
    assert difference(runs.sample(h3)[0], base) == 0


def test_separate_loras_fused_along_a_diagonal_keep_their_own_rank(run, save, by_hand, transformer):
    """As in the Turbo files that ComfyUI's templates use, whose alpha is tripled to match."""
    factors = {}
    for seed, part in enumerate("qkv"):
        factors |= loras.invent(transformer, rf"transformer_blocks\.1\.attn\.to_{part}", seed)
    downs, ups = zip(*factors.values(), strict=True)
    tensors = {"lora_A.weight": torch.cat(downs), "lora_B.weight": torch.block_diag(*ups)}
    tensors["alpha"] = torch.tensor(3 * ALPHA)
    path = save(
        {f"diffusion_model.blocks.1.attn.qkv_proj.{suffix}": x for suffix, x in tensors.items()},
        {"qkv_fusion": "block diagonal B; concat A; alpha multiplied by 3"},
    )
    assert difference(run(Lora(path)), by_hand(loras.differences(factors))) < 1e-4
    assert difference(run(Lora(path, alpha=2)), by_hand(loras.differences(factors, alpha=2))) < 1e-4


@pytest.mark.parametrize("source", ["diffusers_folder", "official_folder"])
def test_whole_differences_apply_to_matrices_norms_and_biases(pools, save, by_hand, transformer, request, source):
    generator = torch.Generator().manual_seed(0)
    changes = {name: 0.03 * torch.randn(x.shape, generator=generator) for name, x in transformer.named_parameters()}
    h3 = runs.on(pools(2), open_checkpoint(request.getfixturevalue(source), {}), tensor=2)
    halved = by_hand({name: x / 2 for name, x in changes.items()})
    for named in (changes, layouts.to_native(changes, layouts.DIT_NAMES, 1)):
        path = save({name.replace(".weight", ".diff").replace(".bias", ".diff_b"): x for name, x in named.items()})
        latents, report = runs.sample(h3, loras=[Lora(path, 0.5)])
        assert difference(latents, halved) < 1e-4 and report["loras"][0]["left_out"] == []


@pytest.mark.parametrize(
    "keys",
    [
        "{}.lora_A.weight",
        "diffusion_model.diffusion_model.{}.lora_down.weight",
        "model.diffusion_model.{}.lora.down.weight",
        "base_model.model.{}.lora_A.turbo.weight",
        "{}.lora_down",
    ],
)
@pytest.mark.parametrize("names", [loras.native, dict])
def test_equivalent_spellings_give_the_same_result(run, save, expected, transformer, keys, names):
    tensors = loras.spelled(
        names(loras.invent(transformer, EVERY)), keys, keys.replace("_A", "_B").replace("down", "up")
    )
    assert difference(run(Lora(save(tensors), alpha=ALPHA)), expected(EVERY)) < 1e-4


def test_diffusers_names_may_be_flattened_too(run, save, expected, transformer):
    keys = (f"lora_transformer_{{}}.{suffix}" for suffix in ("lora_down.weight", "lora_up.weight", "alpha"))
    tensors = loras.spelled(loras.invent(transformer, EVERY), *keys, rename=lambda name: name.replace(".", "_"))
    assert difference(run(Lora(save(tensors))), expected(EVERY)) < 1e-4


FLASHGEN = {"key_format": "minimax-h3-native", "qkv_layout": "grouped"}
PEFT_KEYS, COMFY_KEYS = "{}.lora_A.default.weight", "diffusion_model.{}.lora_A.weight"


@pytest.mark.parametrize(
    ("keys", "metadata", "given", "heads", "remedy"),
    [
        (COMFY_KEYS, None, "auto", 1, None),
        (PEFT_KEYS, None, "auto", 8, "stacked"),
        (PEFT_KEYS, None, "stacked", 1, None),
        (PEFT_KEYS, FLASHGEN, "auto", 8, None),
        (PEFT_KEYS, {"qkv_layout": "stacked"}, "auto", 1, None),
        (PEFT_KEYS, {"h3_qkv_layout": "contiguous"}, "auto", 1, None),
        (PEFT_KEYS, {"qkv_layout": "sideways"}, "interleaved", 8, None),
        (COMFY_KEYS, FLASHGEN, "auto", 1, "interleaved"),  # converted, with its source's metadata
        (COMFY_KEYS, {"qkv_layout": "interleaved"}, "auto", 8, "stacked"),
        (COMFY_KEYS, {"qkv_layout": "interleaved", "qkv_fusion": "block diagonal B"}, "auto", 1, None),
    ],
)
def test_the_row_order_follows_the_best_clue_and_a_guess_says_what_to_set(
    pools, checkpoint, save, expected, transformer, keys, metadata, given, heads, remedy
):
    factors = loras.native(loras.invent(transformer, MAIN), heads)
    tensors = loras.spelled(factors, keys, keys.replace("_A", "_B"), keys.partition("lora")[0] + "alpha")
    latents, report = runs.sample(
        runs.on(pools(1), checkpoint), loras=[Lora(save(tensors, metadata), qkv_layout=given)]
    )
    assert difference(latents, expected(MAIN)) < 1e-4
    assert [f"set its qkv_layout to {remedy}" in warning for warning in report["warnings"]] == [True] * bool(remedy)


def test_simpletuners_record_of_the_gates_place_holds_only_under_diffusers_names(run, save, expected, transformer):
    factors = loras.invent(transformer, LAYERS["fc1"])
    gate_first = dict(zip(factors, loras.native(factors).values(), strict=True))
    for tensors, recorded in (
        (loras.peft(gate_first)[0], True),
        (loras.peft(factors)[0], False),
        (loras.comfyui(factors)[0], False),  # its converter has put the gate first
    ):
        path = save(tensors, peft_settings(lora_alpha=ALPHA, swiglu_gate_first=recorded))
        assert difference(run(Lora(path)), expected(LAYERS["fc1"])) < 1e-4


@pytest.mark.parametrize(
    ("name", "keys", "metadata", "alpha", "warning"),
    [
        ("a", COMFY_KEYS, {"ss_network_alpha": "1.0"}, RANK, None),  # as musubi's converter leaves it
        ("a", COMFY_KEYS, {"alpha": "2"}, RANK, "too strong, set alpha to 2"),
        ("a", "{}.lora_A.weight", {"lora_alpha": str(RANK)}, RANK, None),
        ("a", COMFY_KEYS, {"lora_adapter_metadata": '{"transformer.lora_alpha": 9}'}, RANK, "too weak, set alpha to 9"),
        ("minimax_h3_fl2v_turbo_4step_v0.1_resized", COMFY_KEYS, None, RANK, None),
        ("a", "base_model.model.{}.lora_A.weight", {"alpha": "2"}, 2, None),  # ComfyUI does not load this one
        ("a", "{}.lora_A.weight", {"lora_alpha": "2", "qkv_layout": "stacked"}, 2, None),
        ("a", PEFT_KEYS.replace("{}", "pipe.dit.{}"), {"qkv_layout": "stacked"}, RANK, "does not record its alpha"),
    ],
)
def test_a_file_that_comfyui_loads_takes_no_alpha_from_its_metadata(
    pools, checkpoint, save, by_hand, transformer, name, keys, metadata, alpha, warning
):
    factors = loras.invent(transformer, MAIN)
    path = save(loras.spelled(loras.native(factors), keys, keys.replace("_A", "_B")), metadata, f"{name}.safetensors")
    latents, report = runs.sample(runs.on(pools(1), checkpoint), loras=[Lora(path)])
    assert difference(latents, by_hand(loras.differences(factors, alpha=alpha))) < 1e-4
    assert [warning in found for found in report["warnings"]] == [True] * bool(warning)


def peft_settings(**settings):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in settings.items()})}


@pytest.mark.parametrize(
    ("name", "metadata", "tensor", "given", "alpha"),
    [
        ("a.safetensors", None, None, None, RANK),
        ("a.safetensors", {"alpha": "2"}, None, None, 2),
        ("a.safetensors", {"lora_alpha": "3.0"}, None, None, 3),
        ("a.safetensors", {"alpha": "2"}, 5, None, 5),
        ("a.safetensors", {"alpha": "2"}, 5, 7, 7),
        ("a.safetensors", peft_settings(lora_alpha=3, use_rslora=True), None, None, 3 * RANK**0.5),
        ("a.safetensors", peft_settings(lora_alpha=3, alpha_pattern={"to_q": 9, "net.2": 1}), None, None, 1),
        ("adapter_model.safetensors", None, None, None, 10),
        (TURBO.format("4step_v0.1"), None, None, None, 8),  # it declares none, and its rank would be 16 times too much
        (TURBO.format("4step_v1.0_768p_bf16"), {"alpha": "2"}, None, None, 2),
    ],
)
def test_alpha_comes_from_the_first_place_that_has_it(
    pools, checkpoint, save, by_hand, transformer, name, metadata, tensor, given, alpha
):
    factors = loras.invent(transformer, LAYERS["fc2"])
    tensors = loras.spelled(factors, "{}.lora_A.weight", "{}.lora_B.weight")
    path = save(tensors | {f"{layer}.alpha": torch.tensor(tensor) for layer in factors if tensor}, metadata, name)
    path.with_name("adapter_config.json").write_text('\ufeff{\r\n"lora_alpha": 10}', encoding="utf-8")
    ours = runs.sample(runs.on(pools(1), checkpoint), loras=[Lora(path, alpha=given)], video_shift=12)[0]
    assert difference(ours, by_hand(loras.differences(factors, alpha=alpha))) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64], ids=str)
def test_a_lora_may_have_any_precision(run, save, by_hand, transformer, dtype):
    factors = {name: [x.to(dtype).float() for x in pair] for name, pair in loras.invent(transformer, MAIN).items()}
    path = save({name: x.to(dtype) for name, x in loras.comfyui(factors)[0].items()})
    assert difference(run(Lora(path)), by_hand(loras.differences(factors))) < 1e-4


@pytest.fixture(scope="module")
def curve(transformer):
    with torch.no_grad():
        times = transformer.time_proj(torch.linspace(0, 1, 1025))
        return torch.nn.functional.silu(transformer.time_embedder(times)).double()


@pytest.fixture(scope="module")
def pruned(single_files, curve, save):
    """Its table holds every direction of the real time embedding but the weakest, so a basis loses next to nothing."""
    mean, basis = curve.mean(0), torch.linalg.svd(curve - curve.mean(0), full_matrices=False).Vh[:8]
    tensors = {name: x for name, x in load_file(single_files["model"]).items() if "time_embedder" not in name}
    for name in [name for name in tensors if name.endswith("adaln_proj.linear.weight")]:
        weight, bias = tensors[name].double(), name.replace("weight", "bias")
        tensors[name], tensors[bias] = (weight @ basis.T).float(), (tensors[bias] + weight @ mean).float()
    tensors["adaln_t_table"] = ((curve - mean) @ basis.T).float()
    with_basis = tensors | {"adaln_basis": basis.float(), "adaln_mean": mean.float()}
    return open_checkpoint(save(tensors), {}), open_checkpoint(save(with_basis), {})


def test_a_full_width_adaln_lora_fits_a_pruned_model_that_has_its_basis(run, save, expected, pruned, transformer):
    pattern = f"{LAYERS['adaln']}|{LAYERS['final adaln']}"
    lora = Lora(save(*loras.comfyui(loras.invent(transformer, pattern))))
    assert difference(run(lora, on=pruned[1]), expected(pattern)) < 1e-4
    with pytest.raises(H3Error, match=r"at blocks\.0\.adaln_proj\.linear, .*final_layer.*no adaln_basis.*unpruned"):
        run(lora, on=pruned[0])


WIDE = f"{MAIN}|{LAYERS['adaln']}|{LAYERS['final adaln']}"
GRID = "h3_silu_temb_grid.safetensors"


@pytest.fixture
def installed(pruned, transformer, tmp_path):
    """A ComfyUI with a pruned transformer, another model beside it, and a LoRA that also trains the unpruned AdaLN."""
    model = tmp_path / "models" / "diffusion_models" / "minimax_h3_fl2va_pruned_bf16.safetensors"
    layouts.save(model.with_name("flux.safetensors"), {"img_in.weight": torch.ones(2, 2)})
    shutil.copy(next(iter(pruned[0].components.values())).path, model)
    tensors, _ = loras.comfyui(loras.invent(transformer, WIDE))
    return model, Lora(layouts.save(tmp_path / "models" / "loras" / "H3" / "wide.safetensors", tensors))


def test_without_a_time_basis_the_rest_of_the_lora_applies_with_a_warning(pools, run, save, installed, curve):
    model, lora = installed
    layouts.save(model.with_name(GRID), {"silu_t_emb_grid": torch.randn(curve.shape)})  # some other model's
    checkpoint = open_checkpoint(model, {})
    latents, report = runs.sample(runs.on(pools(1), checkpoint), loras=[lora])
    rest = save({name: x for name, x in load_file(lora.path).items() if "adaln" not in name})
    assert difference(latents, run(Lora(rest), on=checkpoint)) == 0
    [warning] = report["warnings"]
    assert "without its AdaLN layers (blocks.0.adaln_proj.linear" in warning and GRID in warning
    assert report["loras"][0]["left_out"] == sorted(name for name in load_file(lora.path) if "proj.linear.lora" in name)


@pytest.mark.parametrize(
    "source",
    [
        f"custom_nodes/ComfyUI-MiniMax-H3-Turbo/{GRID}",
        f"models/loras/H3/{GRID}",
        "models/diffusion_models/minimax_h3_fl2va_bf16.safetensors",
    ],
)
def test_with_a_file_that_has_the_time_embedding_all_of_it_applies(
    pools, expected, installed, single_files, curve, tmp_path, source
):
    model, lora = installed
    unpruned = load_file(single_files["model"])
    layouts.save(tmp_path / source, {"silu_t_emb_grid": curve.float()} if GRID in source else unpruned)
    twin = {name: 1.5 * x if name.startswith("time_embedder") else x for name, x in unpruned.items()}
    layouts.save(model.with_name("a_ref2va.safetensors"), twin)  # which fits the table less well
    latents, report = runs.sample(runs.on(pools(2), open_checkpoint(model, {})), loras=[lora])
    assert difference(latents, expected(WIDE)) < 1e-4 and not report["warnings"]


def test_one_made_for_a_pruned_model_fits_only_that(run, save, pruned, checkpoint):
    name, generator = "blocks.1.adaln_proj.linear", torch.Generator().manual_seed(0)
    down, up, bias = (0.3 * torch.randn(size, generator=generator) for size in ((2, 8), (1152, 2), (1152,)))
    lora = Lora(save({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up, f"{name}.diff_b": bias}))
    tensors = load_file(next(iter(pruned[0].components.values())).path)
    tensors |= {f"{name}.weight": tensors[f"{name}.weight"] + up @ down, f"{name}.bias": tensors[f"{name}.bias"] + bias}
    for model in pruned:
        assert max(map(relative_error, run(lora, on=model), run(on=open_checkpoint(save(tensors), {})))) < 1e-5
    with pytest.raises(H3Error, match="trained on a pruned transformer"):
        run(lora, on=checkpoint)


def pair(layer, down=(2, 192), up=(64, 2)):
    return {f"{layer}.lora_A.weight": torch.ones(down), f"{layer}.lora_B.weight": torch.ones(up)}


FC2 = pair("blocks.0.mlp.fc2")


def test_a_partial_match_names_what_was_left_out(pools, checkpoint, run, save, caplog):
    strays = pair("blocks.7.mlp.fc2") | pair("lora_te_layers_0_mlp") | {"blocks.0.norm1.diff_b": torch.ones(64)}
    latents, report = runs.sample(runs.on(pools(1), checkpoint), loras=[Lora(save(FC2 | strays), 0.01)])
    assert report["loras"][0]["left_out"] == sorted(strays) and all(name in caplog.text for name in strays)
    assert difference(latents, run(Lora(save(FC2), 0.01))) == 0


def test_a_lora_for_the_other_transformer_is_flagged_and_a_file_for_both_gives_its_half(run, save, caplog):
    other = pair("transformer_ref.transformer_blocks.1.ff.net.2")
    own = run(Lora(save(pair("transformer.transformer_blocks.0.ff.net.2") | other), 0.01))
    assert difference(own, run(Lora(save(FC2), 0.01))) == 0 and "was made for" not in caplog.text
    for path in (save(other), save(FC2, name="minimax_h3_ref2v_style.safetensors")):
        run(Lora(path, 0.01))
        assert f"{path.name} was made for the ref2va transformer, and this one is fl2va" in caplog.text


def test_a_trainers_record_of_the_variant_is_heeded(checkpoint, save):
    [adapter] = open_loras([Lora(save(FC2, {"ss_h3_training_mode": "ref2va_omni"}))], checkpoint)
    assert "was made for the ref2va transformer" in notices(adapter, "fl2va")[0]


def test_attention_hints_are_dropped_without_a_warning(checkpoint, save):
    hint = {"diffusion_model.blocks.0.attn.comfy_attention.config": torch.tensor(list(b"{}"), dtype=torch.uint8)}
    [adapter] = open_loras([Lora(save(FC2 | hint))], checkpoint)
    assert list(adapter.changes) == ["blocks.0.mlp.fc2.weight"] and not notices(adapter, "fl2va")


def test_a_setting_that_has_nothing_to_act_on_is_reported(checkpoint, save):
    [adapter] = open_loras([Lora(save({"blocks.0.norm1.diff": torch.ones(64)}), 1, 8, "stacked")], checkpoint)
    layout, alpha = notices(adapter, "fl2va")
    assert "qkv_layout has no effect" in layout and "for alpha to scale" in alpha


@pytest.fixture
def idle(diffusers_folder, no_workers):
    with H3.load(diffusers_folder, devices="cpu") as h3:
        yield h3


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (pair("double_blocks.0.img_attn.qkv"), None, "changes no layer.*double_blocks.0.img_attn.qkv"),
        ({}, None, "changes no layer"),
        (pair("blocks.0.mlp.fc2", up=(65, 2)), None, r"blocks.0.mlp.fc2.*\[65, 192\] where.*\[64, 192\]"),
        (pair("blocks.0.mlp.fc2", up=(64, 3)), None, "Its halves"),
        (pair("blocks.0.norm1", (2, 64)), None, "blocks.0.norm1"),
        (pair("blocks.0.mlp.fc2", (0, 192), (64, 0)), None, "blocks.0.mlp.fc2"),
        ({name: x.char() for name, x in FC2.items()}, None, "unquantised"),
        ({"blocks.0.mlp.fc2.lora_A.weight": torch.ones(2, 192)}, None, "without its other half"),
        (FC2 | pair("transformer_blocks.0.ff.net.2"), None, "has both"),
        (FC2 | {"blocks.0.mlp.fc2.alpha": torch.tensor(torch.nan)}, None, "unusable alpha"),
        (FC2, {"alpha": "high"}, "unusable alpha: 'high'"),
        (FC2, {"lora_adapter_metadata": "{"}, "not valid JSON"),
        (FC2, peft_settings(alpha_pattern=[1]), "unusable alpha_pattern"),
        (pair("blocks.0.attn.qkv_proj", (2, 64), (768, 2)), {"qkv_layout": "sideways"}, "unknown qkv_layout"),
        (FC2, {"base_schedule": "1,0.5,0.7,0"}, "unusable base_schedule"),
    ],
)
def test_a_file_that_cannot_apply_is_refused_before_any_worker_starts(idle, save, tensors, metadata, message):
    with pytest.raises(H3Error, match=message) as refusal:
        idle.generate("Cats", loras=[Lora(save(tensors, metadata))])
    assert "download it" not in str(refusal.value).lower()  # each of these files is whole


def test_so_are_wrong_arguments(idle, save, single_files):
    for given, message in (
        ([str(save(FC2))], "list of Lora"),
        ([Lora("nowhere.safetensors")], "Cannot read"),
        ([Lora(single_files["model"])], "changes no layer"),
        ([Lora(save(FC2), float("nan"))], "strength is nan"),
        ([Lora(save(FC2), alpha=0)], "alpha is 0"),
        ([Lora(save(FC2), qkv_layout="grouped")], "qkv_layout is 'grouped'"),
    ):
        with pytest.raises(H3Error, match=message):
            idle.generate("Cats", loras=given)


@pytest.mark.parametrize(
    ("name", "given", "steps", "shift"),
    [
        (TURBO.format("8step_v1.0_comfyui_bf16"), {}, 8, 12),
        (TURBO.format("4step_v1.0_768p_comfyui_bf16"), {}, 4, 6),
        (TURBO.format("4step_v1.0_768p_comfyui_bf16 (1)"), {"steps": 6}, 6, 6),
        (TURBO.format("4step_v1.0_768p_bf16"), {"video_shift": 9}, 4, 9),
        ("minimax_h3_fl2v_lightx2v_turbo_4step_v0.1_comfy.safetensors", {}, 4, 12),
        ("minimax_h3_ref2v_lightx2v_turbo_4step_v0.1_resized_avg_rank_20_bf16.safetensors", {}, 4, 12),
        ("LightX2V 8-Steps 768p.safetensors", {}, 8, 6),
        ("minimax_h3_turbo_4step_ema_ckpt850_pruned_comfyui.safetensors", {}, 4, 12),
        ("minimax_h3_turbo_v4_step600_ema_pruned_comfyui.safetensors", {}, 8, 12),
        ("fasth3_6step.safetensors", {}, 6, 12),
        ("h3_turbo4step.safetensors", {}, 4, 12),
        ("minimax_h3_fl2v_turbo_4step768p.safetensors", {}, 4, 6),
        ("turbo_minimax_h3_step_600_4step.safetensors", {}, 4, 12),
        ("pikachu_flexing.safetensors", {}, 20, 12),
        ("style_v2_step1500.safetensors", {}, 20, 12),
        ("style_2000steps.safetensors", {}, 20, 12),
    ],
)
def test_a_turbo_file_brings_its_steps_and_shifts(idle, save, name, given, steps, shift):
    schedule = runs.settled(idle, loras=[Lora(save(FC2)), Lora(save(FC2, name=name))], **given).schedule
    assert (schedule.steps, schedule.video_shift, schedule.audio_shift) == (steps, shift, 3)
    assert schedule.sigmas[steps // 2] == pytest.approx(shift / (shift + 1))
    assert runs.settled(idle, loras=[Lora(save(FC2, name=name), 0)]).schedule.steps == 20


@pytest.mark.parametrize(
    ("name", "metadata", "warning"),
    [
        ("h3_turbo.safetensors", None, "its steps are unknown"),
        ("MiniMax-H3-Step-Distill.safetensors", None, "its steps are unknown"),
        ("turbo_rank16_step_500.safetensors", None, "its steps are unknown"),
        ("turbo_epoch_2_steps600.safetensors", None, "its steps are unknown"),
        ("H3 6 steps.safetensors", None, "its steps are unknown"),
        ("renamed.safetensors", {"qkv_fusion": "block diagonal B", "training_scale": "0.0625"}, "steps are unknown"),
        ("pika_h3_flex_fl2va_comfy_bf16.safetensors", None, "adds fresh noise"),
    ],
)
def test_a_few_step_file_whose_defaults_are_in_doubt_warns_until_steps_are_set(idle, save, name, metadata, warning):
    given = [Lora(save(FC2, metadata, name))]
    [found] = runs.settled(idle, loras=given).warnings()
    assert warning in found and name in found and not runs.settled(idle, loras=given, steps=6).warnings()


def test_a_schedule_in_the_metadata_is_shifted_like_any_other(idle, save):
    lora = Lora(save(FC2, {"base_schedule": "1.0, 0.7, 0.4, 0.15, 0.0"}))
    for steps in (None, 4):
        sigmas = runs.settled(idle, steps=steps, loras=[lora]).schedule.sigmas
        assert sigmas == pytest.approx((1, 8.4 / 8.7, 4.8 / 5.4, 1.8 / 2.65, 0))


def test_turbo_files_that_disagree_need_a_decision(idle, save):
    both = [Lora(save(FC2, name=TURBO.format(name))) for name in ("8step_v1.0", "4step_v1.0_768p")]
    settings = {"steps": 5, "video_shift": 8}
    for given, missing in itertools.permutations(settings):
        with pytest.raises(H3Error, match=f"8step.*4step.*different {missing}. Set {missing}"):
            runs.settled(idle, loras=both, **{given: settings[given]})
    assert runs.settled(idle, loras=both, **settings).schedule.steps == 5


def test_under_an_external_sampler_turbo_files_need_agree_only_on_their_shifts(idle, save):
    eight, four, large = (
        Lora(save(FC2, name=TURBO.format(name))) for name in ("8step_v1.0", "4step_v1.0", "4step_v1.0_768p")
    )
    assert runs.settled(idle, loras=[eight, four], external_sampler=True).schedule.video_shift == 12
    with pytest.raises(H3Error, match=r"different shifts\. Use only one"):
        runs.settled(idle, loras=[eight, large], external_sampler=True)


def test_files_that_differ_only_in_a_down_matrix_have_different_digests(idle, save):
    other = {name: -x if x.shape[-1] > x.shape[0] else x for name, x in FC2.items()}
    digests = {runs.settled(idle, loras=[Lora(save(tensors))]).loras[0].address.digest for tensors in (FC2, other)}
    assert len(digests) == 2
