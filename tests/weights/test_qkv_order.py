"""Which order of q, k and v a transformer is read in, and when the user is warned that it is a guess."""

import json

import pytest
from safetensors.torch import load_file

from h3_core import H3Error
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from support import layouts, quantise

MERGE = {"repo_id": "MiniMaxAI/MiniMax-H3", "partition": "FL2VA"}
WANGP_INT8 = MERGE | {"quantization_format": "int8_convrot", "convrot_format": "comfy_quant_v1"}
OFFICIAL = {"_class_name": "MiniMaxH3DiTModel"}
SURE, GUESS = False, True


@pytest.fixture(scope="module")
def tensors(single_files):
    return {"plain": load_file(single_files["model"]), "int8": quantise.transformer(single_files["model"], "int8")}


def check(checkpoint, order, is_guess):
    assert checkpoint.components[Part.DIT].qkv.value == order
    other = "interleaved" if order == "stacked" else "stacked"
    assert [f"noise, set qkv_layout to {other}" in notice for notice in checkpoint.notices] == [True] * is_guess


@pytest.mark.parametrize(
    ("kind", "name", "metadata", "order", "is_guess"),
    [
        ("plain", "minimax_h3_ref2va_bf16", None, "stacked", SURE),
        ("int8", "fastvideo_fasth3_8step_v2_pruned_int8_convrot", None, "stacked", SURE),
        ("plain", "my merge", {"config": '{"transformer": {}}'}, "stacked", SURE),
        ("plain", "mine", None, "stacked", GUESS),
        ("int8", "H3-FL2VA-repack-int8", None, "stacked", GUESS),
        ("plain", "minimax_h3_fl2va_bf16", MERGE, "interleaved", SURE),
        ("plain", "mine", MERGE | {"workflow": "{}"}, "interleaved", GUESS),
        ("int8", "MiniMax-H3-FL2VA_int8_convrot", WANGP_INT8, "stacked", SURE),
        ("int8", "mine", WANGP_INT8 | {"qkv_layout": "interleaved"}, "stacked", GUESS),
        ("int8", "mine", MERGE, "stacked", GUESS),
        ("int8", "mine", {"qkv_layout": "grouped"}, "interleaved", GUESS),
        ("plain", "mine", MERGE | {"qkv_layout": "contiguous [Q;K;V]"}, "stacked", SURE),
        ("plain", "mine", MERGE | {"h3_qkv_layout": "contiguous"}, "stacked", SURE),
        ("plain", "minimax_h3_fl2va_bf16", {"h3_qkv_layout": "interleaved"}, "interleaved", SURE),
    ],
)
def test_a_single_file_goes_by_its_strongest_clue(tensors, tmp_path, caplog, kind, name, metadata, order, is_guess):
    checkpoint = open_checkpoint(layouts.save(tmp_path / f"{name}.safetensors", tensors[kind], metadata), {})
    check(checkpoint, order, is_guess)
    assert f"{order} QKV (" in caplog.text
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == list(checkpoint.notices)


@pytest.mark.parametrize(
    ("kind", "name", "config", "as_folder", "order", "is_guess"),
    [
        ("plain", "model", OFFICIAL, True, "interleaved", SURE),
        ("int8", "model", OFFICIAL, True, "interleaved", GUESS),
        ("int8", "minimax_h3_fl2va_int8_convrot", OFFICIAL, True, "stacked", SURE),
        ("int8", "model", OFFICIAL | {"checkpoint_qkv_layout": "native"}, True, "stacked", SURE),
        ("plain", "merged", OFFICIAL, False, "interleaved", GUESS),
        ("int8", "converted", OFFICIAL, False, "stacked", GUESS),
        ("plain", "minimax_h3_fl2va_bf16", OFFICIAL, False, "stacked", SURE),
    ],
)
def test_an_official_config_does_not_outweigh_a_conversion(
    tensors, tmp_path, kind, name, config, as_folder, order, is_guess
):
    path = layouts.save(tmp_path / f"{name}.safetensors", tensors[kind])
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(open_checkpoint(tmp_path if as_folder else path, {}), order, is_guess)


def test_the_setting_beats_every_clue_and_ends_the_warning(tensors, tmp_path):
    path = layouts.save(tmp_path / "mine.safetensors", tensors["int8"], {"qkv_layout": "sideways"})
    with pytest.raises(H3Error, match="unknown qkv_layout, 'sideways'"):
        open_checkpoint(path, {})
    check(open_checkpoint(path, {}, qkv_layout="interleaved"), "interleaved", SURE)


def test_metadata_that_contradicts_the_variant_in_the_name_is_pointed_out(tensors, tmp_path):
    path = layouts.save(tmp_path / "my_ref2va_merge.safetensors", tensors["plain"], MERGE)
    checkpoint = open_checkpoint(path, {})
    assert checkpoint.variant == "fl2va" and "set variant to ref2va" in checkpoint.notices[0]
    assert not open_checkpoint(path, {}, variant="ref2va").notices
