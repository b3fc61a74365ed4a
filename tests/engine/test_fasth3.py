"""FastH3 on real workers, against diffusers with the heads, ladders and sparse attention put in by the tests."""

import json
from dataclasses import replace

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference, MiniMaxH3VideoReference
from PIL import Image

from h3_core import H3Error, Keyframe, Lora, Reference
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.engine.params import SamplingParams
from h3_core.engine.session import Session
from h3_core.inputs.conditions import prepare_inputs
from h3_core.sampling.noise import initial_noise
from support import difference, fasth3, layouts, loras, quantise, runs, sparse
from support.fasth3 import PDD, PREVIEW, V2

PROMPT, SIZE, GRID, AUDIO_ROWS = "A cat", {"width": 288, "height": 160, "frames": 22}, (7, 5, 9), 74
UNEVEN = PDD | {"pdd_step_indices": [0, 5, 6, 32], "num_inference_steps": 3, "transformer_forwards": 3}
UNEVEN |= {"vsa_tile_size": 64, "vsa_sparsity": 0.6, "vsa_ref_keep_rate": 0.3}


@pytest.fixture(scope="module")
def transformer(pipeline):
    return pipeline.transformer


@pytest.fixture(scope="module")
def invented(transformer):
    return fasth3.invent(transformer)


@pytest.fixture(scope="module")
def encoded(pools, checkpoint):
    """Conditioning, shape and noise."""
    h3 = runs.on(pools(1), checkpoint)

    def encode(conditions=()):
        scene = prepare_inputs(conditions, **SIZE)
        return (
            h3.encode(PROMPT, scene.keyframes, scene.references),
            scene.shape,
            initial_noise(checkpoint.dit, scene.shape, 3),
        )

    return encode


def ours(pool, path, given, layout=None, **request):
    h3, (conditioning, shape, noise) = runs.on(pool, open_checkpoint(path, {}), **layout or {}), given
    return h3.sample(conditioning, shape, h3.sampling(SamplingParams(**request)), noise)


def base_sigmas(rungs, *shifts):
    return [[shift * u / (1 + (shift - 1) * u) for u in (*(rung / 1000 for rung in rungs), 0)] for shift in shifts]


@pytest.fixture(scope="module")
def omni(pipeline, transformer, invented, encoded, tmp_path_factory):
    """A PDD export with uneven blocks, a picture and a video with sound as references, and diffusers' latents."""
    gates, heads = invented
    generator = torch.Generator().manual_seed(0)
    frames, sound = torch.rand(22, 64, 192, 3, generator=generator), torch.randn(2, 4000, generator=generator) / 5
    picture = Image.fromarray((frames[0, :, :96] * 255).byte().numpy())
    given = encoded([Reference.image(picture, 64), Reference.video(frames, audio=sound, short_edge=64)])
    root = fasth3.export(
        tmp_path_factory.mktemp("omni"), transformer, gates | fasth3.stored(heads), UNEVEN, pdd_steps=32
    )
    segments = [6, 10, (7, 2, 6), AUDIO_ROWS, GRID]

    def tiles(rows):
        return sparse.tiles_of([rows - 6 - 10 - 84 - AUDIO_ROWS - 315, *segments], 64, 0.6, 0.3)

    pipeline.update_components(canvas_short_edge=64, reference_image_short_edge=64)
    references = [MiniMaxH3ImageReference(picture), MiniMaxH3VideoReference(frames.numpy(), 24, sound, 32_000)]
    sigmas, fused = fasth3.pdd_plan(heads, UNEVEN["pdd_step_indices"], 0.999)
    start = [0.999 * x for x in given[2]]
    return (
        root,
        given,
        fasth3.generate(pipeline, transformer, PROMPT, start, SIZE, sigmas, fused, gates, tiles, references=references),
    )


def test_a_pdd_export_with_references_matches_diffusers_in_one_forward_a_block(pools, omni):
    root, given, expected = omni
    latents, report = ours(pools(1), root, given)
    print(f"PDD: {difference(latents, expected):.1e}")
    assert difference(latents, expected) < 2e-4 and (report["forwards"], report["variant"]) == (3, "ref2va")
    assert report["vsa"] == {"tile": 64, "sparsity": 0.6, "ref_keep_rate": 0.3} and "VSA" in report["attention"]
    for change in ({"vsa_sparsity": 0.3}, {"vsa_ref_keep_rate": 0.9}):
        assert difference(ours(pools(1), root, given, **change)[0], expected) > 0.02


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, {}), (3, {"ulysses": 3, "shares": (1.0, 4.0, 2.0)}), (2, {"tensor": 2}), (4, {"tensor": 2, "memory": "1MiB"})],
    ids=str,
)
def test_sparse_attention_gives_the_same_under_ulysses_and_tensor_parallelism(pools, omni, ranks, layout):
    root, given, _ = omni
    latents, report = ours(pools(ranks), root, given, layout)
    print(f"{layout}: {difference(latents, ours(pools(1), root, given)[0]):.1e}")
    assert difference(latents, ours(pools(1), root, given)[0]) < 1e-5 and report["layout"]["ring"] == 1


def test_every_way_of_storing_the_heads_gives_one_result(pools, omni, transformer, invented, tmp_path):
    (root, given, _), (gates, heads) = omni, invented
    expected, contract = ours(pools(1), root, given)[0], {"source_inference_contract": json.dumps(UNEVEN)}
    forms = [(True, {"pdd_head_storage": fasth3.OFFSET}), (True, {}), (False, {"pdd_head_storage": "absolute"})]
    for index, (offsets, metadata) in enumerate(forms):
        extra = gates | fasth3.stored(heads, offsets)
        path = fasth3.single_file(tmp_path / f"{index}.safetensors", transformer, extra, contract | metadata)
        assert difference(ours(pools(1), path, given)[0], expected) < 1e-5
    h3 = runs.on(pools(1), open_checkpoint(path, {}, head_layout="offset"))
    assert difference(h3.sample(*given[:2], h3.sampling(SamplingParams()), given[2])[0], expected) > 0.1


def test_a_lora_on_a_pdd_model_changes_every_head_and_may_change_the_gates(
    pools, omni, transformer, invented, tmp_path
):
    (root, given, _), (gates, heads) = omni, invented
    factors = loras.invent(transformer, loras.LAYERS["outputs"])
    factors["transformer_blocks.1.attn.to_gate_compress"] = torch.ones(4, 64) / 64, torch.randn(256, 4) / 4
    changes = loras.differences(factors) | {"proj_out.bias": torch.ones(96) / 4}
    merged = {name: x + changes.get(name, 0) for name, x in (gates | heads).items()}
    extra = merged | fasth3.stored({name: merged[name] for name in heads})
    tensors, metadata = loras.peft(factors)
    lora = Lora(
        layouts.save(tmp_path / "a.safetensors", tensors | {"proj_out.diff_b": changes["proj_out.bias"]}, metadata)
    )
    expected = ours(pools(1), fasth3.export(tmp_path / "merged", transformer, extra, UNEVEN), given)[0]
    assert difference(ours(pools(2), root, given, {"tensor": 2}, loras=[lora])[0], expected) < 1e-4


def test_a_pdd_acc_lora_brings_its_heads_in_either_form(
    pools, pipeline, transformer, invented, encoded, single_files, tmp_path
):
    heads, given, factors = invented[1], encoded(), loras.invent(transformer, loras.MAIN)
    tuned = type(transformer).from_config(transformer.config)
    changes = loras.differences(factors)
    tuned.load_state_dict({name: x + changes.get(name, 0) for name, x in transformer.state_dict().items()})
    expected = fasth3.generate(pipeline, tuned, PROMPT, given[2], SIZE, *fasth3.pdd_plan(heads, range(0, 33, 4), 1.0))

    original = loras.spelled(factors, "{}.lora_down", "{}.lora_up") | heads, {"lora_alpha": "6", "pdd_block_size": "4"}
    converted, base = loras.comfyui(factors)[0], transformer.state_dict()
    for name, rows in fasth3.stored(heads, offsets=True).items():
        rows[: len(base[name])] -= base[name]
        [stem] = layouts.to_native({name: rows}, layouts.DIT_NAMES, 1)
        stem, change = f"diffusion_model.{stem.removesuffix('.weight')}", rows.view(len(rows), -1)
        converted |= {f"{stem}.lora_up.weight": change * 2, f"{stem}.lora_down.weight": torch.eye(change.shape[1]) / 2}
        converted[f"{stem}.reshape_weight"] = torch.tensor(rows.shape)
    halved = []
    for index, (tensors, metadata) in enumerate((original, (converted, None))):
        path = layouts.save(tmp_path / f"{index}.safetensors", tensors, metadata)
        latents, report = ours(pools(2), single_files["model"], given, loras=[Lora(path)])
        assert difference(latents, expected) < 2e-4 and (report["forwards"], report["vsa"]) == (8, None)
        assert report["loras"][0]["left_out"] == []
        halved.append(ours(pools(1), single_files["model"], given, loras=[Lora(path, 0.5)])[0])
    assert difference(*halved) < 1e-4 < difference(halved[0], expected)


@pytest.mark.parametrize(("contract", "shift", "keyframes"), [(V2, 10.0, 0), (PREVIEW, 12.0, 2)], ids=["V2", "Preview"])
def test_a_dmd_export_runs_its_own_ladder_from_whole_noise(
    pools, pipeline, transformer, invented, encoded, tmp_path, contract, shift, keyframes
):
    pictures = dict(
        zip(("image", "last_image"), [Image.effect_noise((288, 160), 60).convert("RGB")] * keyframes, strict=False)
    )
    given = encoded([Keyframe(picture, -index) for index, picture in enumerate(pictures.values())])

    def tiles(rows):
        segments = [rows - 45 * keyframes - AUDIO_ROWS - 315, 45 * keyframes, AUDIO_ROWS, GRID]
        return sparse.tiles_of(segments, 64, contract.get("vsa_sparsity", 0.9))

    sigmas = base_sigmas(contract["dmd_denoising_steps"], shift, 3)
    expected = fasth3.generate(
        pipeline, transformer, PROMPT, given[2], SIZE, sigmas, None, invented[0], tiles, **pictures
    )
    latents, report = ours(pools(2), fasth3.export(tmp_path, transformer, invented[0], contract, (shift, 3.0)), given)
    print(f"DMD: {difference(latents, expected):.1e}")
    assert difference(latents, expected) < (2e-4 if keyframes else 1e-5) and report["forwards"] == len(sigmas[0]) - 1


@pytest.mark.parametrize("gated", [True, False])
def test_the_preview_adapter_turns_the_base_model_into_the_preview(
    pools, transformer, invented, encoded, single_files, tmp_path, gated
):
    gates, given, change = invented[0] if gated else {}, encoded(), torch.ones(64) / 4
    tensors = {name.replace("weight", "set_weight"): x for name, x in gates.items()} | {"norm_out.norm.diff": change}
    metadata = {"format": "fastvideo-lora-v2", "finetuned_model": "FastVideo/FastVideo-FastH3-4-step-Preview-v1"}
    lora = Lora(layouts.save(tmp_path / "adapter.safetensors", tensors, metadata))
    extra = gates | {"norm_out.norm.weight": transformer.norm_out.norm.weight + change}
    expected, report = ours(pools(1), fasth3.export(tmp_path / "whole", transformer, extra, PREVIEW), given)
    assert difference(ours(pools(2), single_files["model"], given, {"tensor": 2}, loras=[lora])[0], expected) < 1e-5
    assert bool(report["vsa"]) == gated


def test_a_quantised_file_that_records_nothing_runs_as_omniref(pools, transformer, invented, tmp_path):
    gates, heads = invented
    tensors = layouts.native_dit(transformer, "stacked")
    tensors |= layouts.to_native(gates | fasth3.stored(heads, offsets=True), layouts.DIT_NAMES, 1)
    quantised, plain = quantise.file(tensors, {rf"{quantise.MAIN_LINEARS}|blocks\.\d\.attn\.to_gate_compress": "int8"})
    stated = {"source_inference_contract": json.dumps(PDD), "pdd_head_storage": fasth3.OFFSET}
    files = layouts.save(tmp_path / "a.safetensors", quantised), layouts.save(tmp_path / "b.safetensors", plain, stated)
    (found, report), (expected, _) = (
        runs.sample(runs.on(pools(2), open_checkpoint(path, {})), steps=None) for path in files
    )
    assert difference(found, expected) < 1e-4 and report["forwards"] == 8


def test_sparse_attention_on_a_dense_model_is_allowed_with_a_warning(pools, checkpoint, encoded, caplog):
    path, given = checkpoint.components[Part.DIT].path, encoded()
    dense, nothing_skipped, half = (ours(pools(2), path, given, steps=2, vsa_sparsity=own)[0] for own in (None, 0, 0.5))
    assert difference(nothing_skipped, dense) < 1e-5 < difference(half, dense) and "trained with dense" in caplog.text


def test_a_pdd_model_refuses_a_second_call_in_a_step(monkeypatch, pools, omni):
    once, (root, (conditioning, *rest), _) = Session.predict_tokens, omni
    monkeypatch.setattr(Session, "predict_tokens", lambda *arguments: (once(*arguments), once(*arguments))[1])
    with pytest.raises(H3Error, match="A PDD model needs the model to be called once a step"):
        ours(pools(1), root, (replace(conditioning, references=()), *rest))
