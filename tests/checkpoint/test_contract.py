"""FastH3's contracts: the published schedules, and each rule about the file and about a run's settings."""

import json
import re

import pytest
import torch

from h3_core import H3, H3Error, Lora, cli
from h3_core.checkpoint.checkpoint import open_checkpoint
from support import fasth3, layouts, runs
from support.fasth3 import PDD, PREVIEW, V2
from support.holes import published, write_hollow

MISSING = object()
pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture(scope="module")
def parts(pipeline):
    gates, heads = fasth3.invent(pipeline.transformer)
    return {"dense": {}, "gates": gates, "heads": fasth3.stored(heads), "both": gates | fasth3.stored(heads)}


@pytest.fixture
def export(pipeline, parts, tmp_path):
    def write(contract, has=None, shifts=None, config=(), **changes):
        has = has or ("both" if contract is PDD else "gates")
        values = contract and {key: value for key, value in (contract | changes).items() if value is not MISSING}
        shifts = shifts or (10.0 if contract is V2 else 12.0, 3.0)
        return fasth3.export(tmp_path / "FastH3", pipeline.transformer, parts[has], values, shifts, **dict(config))

    return write


def settled(path, load=(), **request):
    with H3.load(path, **{"devices": "cpu,cpu"} | dict(load)) as h3:
        return runs.settled(h3, **request)


def sigmas(schedule):
    return schedule.sigmas, [schedule.audio_sigma(sigma) for sigma in schedule.sigmas]


def near(*values):
    return pytest.approx(values, abs=1e-6)


def test_omnirefs_sigmas_and_head_weights_are_the_published_ones(export):
    sampling = settled(export(PDD))
    assert sigmas(sampling.schedule) == (
        near(0.999, 0.987247, 0.972000, 0.951429, 0.922154, 0.877171, 0.799200, 0.630947, 0),
        near(0.999, 0.953591, 0.899100, 0.832500, 0.749250, 0.642214, 0.499500, 0.299700, 0),
    )
    video, audio = (sampling.recipe.heads.mix(shift) for shift in (12, 3))
    assert video[0].tolist() == near(0.227882, 0.241731, 0.256882, 0.273504, *[0] * 28)
    assert video[7].tolist() == near(*[0] * 28, 0.123077, 0.173219, 0.261843, 0.441860)
    assert audio[0].tolist() == near(0.234043, 0.244218, 0.255072, 0.266667, *[0] * 28)
    assert audio[7].tolist() == near(*[0] * 28, 0.210526, 0.233918, 0.261438, 0.294118)
    assert tuple(vars(sampling.attention.pattern).values()) == (128, 0.9, 0.1) and not sampling.notices


V2_SIGMAS = (
    near(0.999900, 0.985788, 0.967575, 0.943168, 0.909091, 0.857143, 0.769231, 0.588235, 0),
    near(0.999666, 0.954148, 0.899520, 0.832740, 0.75, 0.642857, 0.5, 0.3, 0),
)
PREVIEW_SIGMAS = near(0.999917, 0.972833, 0.923077, 0.8, 0), near(0.999666, 0.899520, 0.75, 0.5, 0)


@pytest.mark.parametrize(
    ("contract", "has", "name", "expected", "sparsity"),
    [
        (V2, "gates", "fastvideo_fasth3_8step_v2_pruned_int8_convrot", V2_SIGMAS, (64, 0.8, None)),
        (PREVIEW, "gates", "FastH3-4-step-Preview-v1-VSA", PREVIEW_SIGMAS, (64, 0.9, None)),
        (PREVIEW, "dense", "FastH3-4-step-Preview-v1-Dense", PREVIEW_SIGMAS, None),
    ],
)
def test_so_are_the_dmd_ladders_from_a_contract_metadata_or_a_name(
    pipeline, parts, export, tmp_path, contract, has, name, expected, sparsity
):
    stated = {"source_inference_contract": json.dumps(contract)}
    files = [
        fasth3.single_file(tmp_path / f"{stem}.safetensors", pipeline.transformer, parts[has], metadata)
        for stem, metadata in (("renamed", stated), (name, None))
    ]
    for path in (export(contract, has), *files):
        sampling = settled(path)
        assert sigmas(sampling.schedule) == expected
        assert (tuple(vars(sampling.attention.pattern).values()) or None) == sparsity


@pytest.mark.parametrize("field", PDD)
def test_every_pdd_field_is_required_and_typed(export, field):
    for value, problem in (
        (MISSING, "is missing"),
        (None, "is None"),
        (True, "is True"),
        ("x", "is 'x'"),
        ([{}], "is"),
    ):
        with pytest.raises(H3Error, match=rf"fastvideo_inference.json, {field} {problem}"):
            open_checkpoint(export(PDD, **{field: value}), {})


@pytest.mark.parametrize(
    ("contract", "field", "value"),
    [
        (PDD, "schema", "pan2-pdd-inference-contract-v1"),
        (PDD, "model_type", "fl2va"),
        (PDD, "guidance_scale", 4.5),
        (PDD, "attention_backend", "FLASH_ATTN"),
        (PDD, "grid_max_t", 1.0),
        *((PDD, "base_model_revision", value) for value in ("hf://a", "hf://a@b@c", "hf:// @b", "hf://a@", "a@b")),
        *((PDD, "pdd_steps", value) for value in (1, 16, 32.0)),
        *(
            (PDD, "pdd_step_indices", value)
            for value in ([], [32], [1, 32], [0, 31], [0, 4, 4, 32], [0, 4.0, 32], [False, 32])
        ),
        (PDD, "num_inference_steps", 9),
        (PDD, "transformer_forwards", 8.0),
        (PDD, "video_scheduler_shift", 10.0),
        (PDD, "audio_scheduler_shift", 12.0),
        *((PDD, "vsa_tile_size", value) for value in (32, 128.0)),
        *((PDD, "vsa_sparsity", value) for value in (1, -0.1, float("nan"))),
        *((PDD, "vsa_ref_keep_rate", value) for value in (0, 1)),
        (PDD, "dmd_denoising_steps", [999]),
        (V2, "schema_version", MISSING),
        *((V2, "dmd_denoising_steps", value) for value in (MISSING, [], [1001], [999, 0], [500, 500], [0.5], [True])),
        (V2, "transformer_forwards", 7),
        (V2, "num_inference_steps", 8),
        *((V2, "video_scheduler_shift", value) for value in (12.0, 0, float("inf"))),
        (V2, "guidance_scale", 3),
        (V2, "attention_backend", "FLASH_ATTN"),
        (V2, "vsa_tile_size", 100),
    ],
    ids=lambda value: "" if isinstance(value, dict) else "missing" if value is MISSING else str(value),
)
def test_a_malformed_contract_names_the_field(export, contract, field, value):
    with pytest.raises(H3Error, match=rf"fastvideo_inference.json(, {field} is| has the unknown field '{field}')"):
        open_checkpoint(export(contract, **{field: value}), {})


def test_a_dmd_contract_may_have_further_fields_and_windows_may_have_saved_it(export):
    root = export(V2, training_hours=7)
    text = json.dumps(json.loads((root / "fastvideo_inference.json").read_text()), indent=1).replace("\n", "\r\n")
    (root / "fastvideo_inference.json").write_bytes(text.encode("utf-8-sig"))
    assert sigmas(settled(root).schedule) == sigmas(settled(root / "transformer").schedule) == V2_SIGMAS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"contract": None, "has": "both", "config": {"pdd_steps": 32}},
            "pdd_steps=32, but no fastvideo_inference.json",
        ),
        ({"contract": PDD, "config": {"pdd_steps": 16}}, "pdd_steps=16, and its weights have 32"),
        ({"contract": PDD, "has": "gates"}, "pdd_steps is 32, but must be 1"),
        ({"contract": PREVIEW, "has": "both"}, "has PDD heads, but its contract has no pdd_steps"),
    ],
)
def test_a_contract_must_agree_with_its_weights(export, arguments, message):
    with pytest.raises(H3Error, match=message):
        open_checkpoint(export(**arguments), {})


def test_a_contract_describes_only_its_own_transformer(export):
    export(None, "dense")
    checkpoint = open_checkpoint(export(PDD), {})
    assert not checkpoint.recipe.fixed and checkpoint.for_references().recipe.heads


@pytest.mark.parametrize(
    ("contract", "load", "request_", "message"),
    [
        (PDD, {}, {"steps": 20}, "steps is 20, but .* distilled for 8 only. Use 8"),
        (PDD, {}, {"video_shift": 6}, "video_shift is 6.*Use 12"),
        (PDD, {}, {"sampler": "res_multistep"}, "exact only under Euler"),
        (PDD, {}, {"sigmas": [0.999, 0.749, 0.5, 0.25, 0]}, "its own 8 steps only"),
        (PDD, {}, {"sigmas": [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0]}, "its own 8 steps only"),
        (PDD, {}, {"vsa_tile_size": 64}, "trained with 128"),
        (PDD, {}, {"vsa_sparsity": 1}, "from 0 to below 1"),
        (PDD, {}, {"vsa_ref_keep_rate": 0}, "between 0 and 1"),
        (PDD, {"ring": 2}, {}, "does not run under Ring"),
        (PDD, {"variant": "fl2va"}, {}, "fl2va"),
        (V2, {}, {"steps": 4}, "Use 8"),
        (V2, {}, {"audio_shift": 4}, "audio_shift is 4"),
        (V2, {}, {"vsa_ref_keep_rate": 0.1}, "is for FastH3's PDD checkpoint"),
        (V2, {"head_layout": "offset"}, {}, "is for PDD checkpoints"),
        (V2, {"ulysses": 1, "tensor": 1}, {}, "does not run under Ring"),
        (None, {}, {}, "does not record how.*set vsa_sparsity"),
    ],
)
def test_a_setting_against_the_contract_is_an_error(export, contract, load, request_, message):
    with pytest.raises(H3Error, match=message):
        settled(export(contract), load, **request_)


def test_under_comfyuis_sampler_an_unidentified_sparse_model_runs_dense(export):
    """That graph has no input for the sparsity, so no error may ask for one. The MODEL itself warns."""
    sampling = settled(export(None), {}, external_sampler=True)
    assert sampling.attention.pattern.density([100, (8, 8, 8)]) == 1


@pytest.mark.parametrize(
    ("load", "request_", "message"),
    [
        ({}, {"vsa_ref_keep_rate": 0.1}, "is for FastH3's PDD checkpoint"),
        ({}, {"vsa_tile_size": 100}, "Choose 64, 128 or 256"),
        ({"ring": 2}, {"vsa_sparsity": 0.5}, "does not run under Ring"),
    ],
)
def test_so_are_these_on_the_base_model(diffusers_folder, load, request_, message):
    with pytest.raises(H3Error, match=message):
        settled(diffusers_folder, load, **request_)


def test_the_contracts_own_values_may_be_given_and_other_sparsities_get_a_warning(export):
    root = export(PDD)
    own = {"steps": 8, "video_shift": 12, "sampler": "euler", "vsa_sparsity": 0.9, "vsa_tile_size": 128}
    assert not settled(root, {"attention": "vsa"}, **own, sigmas=settled(root).schedule.sigmas).notices
    sampling = settled(root, vsa_sparsity=0, vsa_ref_keep_rate=0.5)
    assert tuple(vars(sampling.attention.pattern).values()) == (128, 0, 0.5)
    assert [notice.partition(",")[0] for notice in sampling.notices] == [
        "vsa_sparsity is 0",
        "vsa_ref_keep_rate is 0.5",
    ]


def test_a_pdd_acc_lora_binds_like_a_contract(pipeline, export, diffusers_folder, tmp_path):
    heads = fasth3.invent(pipeline.transformer)[1]
    lora = Lora(layouts.save(tmp_path / "acc.safetensors", heads))
    assert settled(diffusers_folder, loras=[lora]).schedule.sigmas[:2] == near(1, 10.5 / 10.625)
    broken = Lora(layouts.save(tmp_path / "broken.safetensors", heads | {"proj_out.bias": torch.ones(16, 96)}))
    for model, given, message in (
        (diffusers_folder, {"loras": [lora], "steps": 4}, "Use 8"),
        (diffusers_folder, {"loras": [lora], "sampler": "res_multistep"}, "only under Euler"),
        (diffusers_folder, {"loras": [lora], "vsa_ref_keep_rate": 0.1}, "is for FastH3's PDD checkpoint"),
        (diffusers_folder, {"loras": [lora, lora]}, "each distilled"),
        (diffusers_folder, {"loras": [broken]}, "heads .* are incomplete"),
        (export(PDD), {"loras": [lora]}, "each distilled"),
    ):
        with pytest.raises(H3Error, match=message):
            settled(model, **given)


def test_ring_is_never_planned_for_omniref_at_true_size(tmp_path, capsys):
    """The published header of Ref2VA, with the gates and heads that OmniRef is documented to add."""
    base = published("minimax_h3_ref2va_pruned_int8_convrot")["tensors"]
    tensors = base | {f"blocks.{index}.attn.to_gate_compress.weight": ("BF16", [7168, 5376]) for index in range(50)}
    tensors |= {name: ("F32", [32 * own[1][0], *own[1][1:]]) for name, own in base.items() if "o_out." in name}
    for own, ring in ((base, True), (tensors, False)):
        path = write_hollow(tmp_path / f"{ring}.safetensors", own)
        assert cli.main(["plan", "--cards", "2x96@400", "--model", str(path)]) == 0
        assert ("Ring" in capsys.readouterr().out) == ring


def test_plan_takes_a_recorded_sparsity_of_zero_for_dense_work(export, capsys):
    def seconds_a_step(sparsity):
        folder = export(V2, vsa_sparsity=sparsity)
        assert cli.main(["plan", "--cards", "1x24@1", "--model", str(folder)]) == 0
        return float(re.search(r"about (\S+) s a step", capsys.readouterr().out)[1])

    assert seconds_a_step(0) > 3 * seconds_a_step(0.9)


@pytest.mark.parametrize("second_has", ["both", "dense"])
def test_head_layout_also_reaches_a_folders_reference_transformer(pipeline, parts, tmp_path, second_has):
    (folder := tmp_path / "diffusion_models").mkdir()
    contract = {"source_inference_contract": json.dumps(PDD)}
    fasth3.single_file(folder / "fl2va.safetensors", pipeline.transformer, parts["heads"])
    metadata = contract if second_has == "both" else None
    fasth3.single_file(folder / "ref2va.safetensors", pipeline.transformer, parts[second_has], metadata)
    first = open_checkpoint(tmp_path, {}, head_layout="absolute")
    heads = first.for_references().recipe.heads
    assert not first.recipe.heads.offsets
    assert heads is None if second_has == "dense" else not heads.offsets


def test_a_named_kernel_serves_the_dense_part_of_a_sparse_model(export):
    attention = settled(export(PDD), {"attention": "sdpa"}).attention
    assert (attention.kernel, attention.pattern.tile) == ("sdpa", 128)
