"""Wrong files and odd folders, all judged before a worker starts."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from h3_core import H3, H3Error
from h3_core.architecture import Part
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.random_weights import random_weights
from h3_core.weights.key_maps import FusedOrder
from h3_core.weights.safetensors_file import Mapper, read_header
from support import layouts

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def folder(official_folder, tmp_path):
    return shutil.copytree(official_folder / "FL2VA", tmp_path / "H3" / "FL2VA")


def load(model, **options):
    return H3.load(model, devices="cpu", **options).checkpoint


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "a web page"),
        (b"GGUF\x03\0\0\0" + bytes(99), "is not MiniMax-H3's transformer"),
        (b"PK\x03\x04" + bytes(99), "pickled"),
        (b"\x40" + bytes(7) + b'{"a"', "cut short inside its header"),
        (b"\x07" + bytes(7) + b'{"a":1}', "damaged at a"),
        (b"\x02" + bytes(7) + b"{}", "is not MiniMax-H3's transformer"),
    ],
)
def test_an_impostor_is_named(tmp_path, contents, message):
    (tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(H3Error, match=message):
        load(tmp_path / "model.safetensors")


def test_a_missing_path_and_an_empty_folder_are_named(tmp_path):
    with pytest.raises(H3Error, match="does not exist"):
        load(tmp_path / "nothing")
    with pytest.raises(H3Error, match=r"holds no \.safetensors"):
        load(tmp_path)


def test_a_truncated_download_is_named(single_files, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(single_files["model"].read_bytes()[:-1])
    with pytest.raises(H3Error, match="is cut short: it has"):
        load(tmp_path / "cut.safetensors")


@pytest.mark.parametrize("slot", layouts.SINGLE_FILES)
@pytest.mark.parametrize("file", layouts.SINGLE_FILES)
def test_each_file_loads_only_in_its_own_slot(single_files, slot, file):
    files = single_files | {slot: single_files[file]}
    if slot == file:
        assert load(**files).components[Part(slot)].path == single_files[file]
    else:
        with pytest.raises(H3Error, match=f"Give it as {file} instead"):
            load(**files)


def test_parts_of_different_models_are_refused(single_files, demo_checkpoint):
    with pytest.raises(H3Error, match=r"has 64 channels, but the transformer .* takes 48"):
        load(single_files["model"], text_encoder=demo_checkpoint.components[Part.TEXT_ENCODER].path)


def test_a_missing_shard_is_named(folder):
    (folder / "transformer" / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(H3Error, match="lacks 1 of its 2 shards, starting with model-00002"):
        load(folder)


def test_a_part_whose_shards_are_all_missing_is_named(folder):
    (folder / "text_encoder" / "model.safetensors").unlink()
    (folder / "text_encoder" / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one.safetensors"}}')
    with pytest.raises(H3Error, match=r"text_encoder lacks 1 of its 1 shards"):
        load(folder)


@pytest.mark.parametrize("shard", ["../audio_vae/model.safetensors", "/etc/hostname", "..\\x.safetensors"])
def test_an_index_cannot_leave_its_folder(folder, shard):
    (folder / "transformer" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(H3Error, match="outside its folder"):
        load(folder)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("transformer/config.json", {"num_layers": 4}, "missing, starting with blocks.3"),
        ("transformer/config.json", {"norm_eps": "small"}, "unusable norm_eps"),
        ("transformer/config.json", {"patch_size": [2, 2, 2]}, "sets patch_size"),
        ("video_vae/config.json", {}, "without 24 latents_mean"),
        ("fastvideo_inference.json", {}, "schema_version is missing"),
    ],
)
def test_a_config_that_does_not_fit_is_named(folder, file, settings, message):
    (folder / file).write_text(json.dumps(settings))
    with pytest.raises(H3Error, match=message):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(folder, encoding):
    before = [own.digest for own in load(folder).components.values()]
    for path in [*folder.glob("*_vae/*.json"), *folder.glob("transformer/*.json")]:
        path.write_bytes(json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode(encoding))
    assert [own.digest for own in load(folder).components.values()] == before


def test_the_layout_that_was_downloaded_wins_over_one_with_only_configs(folder):
    (folder.parent / "transformer").mkdir()
    (folder.parent / "transformer" / "diffusion_pytorch_model.safetensors.index.json").write_text("{}")
    assert load(folder.parent).components[Part.DIT].path == folder / "transformer"


def test_the_variant_picks_a_folders_transformer(folder):
    with pytest.raises(H3Error, match="no ref2va transformer"):
        load(folder.parent, variant="ref2va")
    shutil.copytree(folder / "transformer", folder.parent / "Ref2VA" / "transformer")
    other = load(folder.parent, variant="ref2va")
    assert (load(folder.parent).variant, other.variant, load(folder.parent / "Ref2VA").variant) == (
        "fl2va",
        "ref2va",
        "ref2va",
    )
    assert other.components[Part.DIT].path.parent.name == "Ref2VA" and len(other.components) == 4


def test_a_models_folder_gives_the_files_whose_headers_fit(single_files, tmp_path):
    models = shutil.copytree(single_files["model"].parents[1], tmp_path / "models")
    (models / "vae" / "another_model.safetensors").write_text("broken")
    shutil.copy(single_files["model"], models / "diffusion_models" / "my_ref2va.safetensors")
    assert {part.value: own.path for part, own in load(models).components.items()} == {
        role: models / name for role, name in layouts.SINGLE_FILES.items()
    }
    assert load(models, variant="ref2va").components[Part.DIT].path.name == "my_ref2va.safetensors"
    shutil.copy(single_files["video_vae"], models / "vae" / "mine.safetensors")
    with pytest.raises(H3Error, match=r"several of H3's video VAE .*Set video_vae"):
        load(models)
    assert (
        load(models, video_vae=single_files["video_vae"]).components[Part.VIDEO_VAE].path == single_files["video_vae"]
    )
    (models / layouts.SINGLE_FILES["model"]).unlink()
    with pytest.raises(H3Error, match="h3-pool download"):
        load(models)


def test_a_prefixed_transformer_is_the_same_transformer(single_files, tmp_path):
    tensors = {f"model.diffusion_model.{name}": x for name, x in load_file(single_files["model"]).items()}
    paths = layouts.save(tmp_path / "prefixed.safetensors", tensors), single_files["model"]
    assert len({open_checkpoint(path, {}).components[Part.DIT].digest for path in paths}) == 1


def test_tensors_read_as_safetensors_wrote_them(tmp_path):
    tensors = {
        "a": torch.randn(3, 5).bfloat16(),
        "b": torch.arange(3, dtype=torch.uint8),
        "c": torch.tensor(2.5),
        "d": torch.zeros(0, 4),
    }
    header = read_header(layouts.save(tmp_path / "x.safetensors", tensors, {"k": "v"}))
    assert header.metadata == {"k": "v"} and header.tensors.keys() == tensors.keys()
    assert all(Mapper().view(header.tensors[name]).equal(x) for name, x in tensors.items())


@pytest.mark.parametrize("role", layouts.SINGLE_FILES)
def test_a_damaged_header_loads_or_raises_our_error_and_nothing_else(single_files, tmp_path, role):
    data, chance, refused = single_files[role].read_bytes(), random.Random(role), 0
    length = int.from_bytes(data[:8], "little")
    (tmp_path / "x.safetensors").write_bytes(data)
    for _ in range(25):
        header = json.loads(data[8 : 8 + length])
        name = chance.choice(sorted(header))
        shape = header[name]["shape"]
        header[name]["shape"] = chance.choice([shape[::-1], [*shape, 1], [1, *shape], [], None, [-1], [2**70]])
        text = json.dumps(header, separators=(",", ":")).encode()
        (tmp_path / "x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])
        try:
            load(**{"model": single_files["model"], role: tmp_path / "x.safetensors"})
        except H3Error:
            refused += 1
    assert refused > 15


@pytest.mark.parametrize("layer", ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"])
def test_a_fine_tune_of_one_kind_of_layer_has_another_digest(tmp_path, layer):
    """Kept shots and resume files are reused by digest. The model has H3's 50 blocks, which the sample relies on."""
    config = replace(demo.DIT, blocks=50, hidden=16, heads=1, ffn=16)
    base = {name: torch.from_numpy(x) for name, x in random_weights(config, FusedOrder.STACKED).items()}
    tuned = {name: 2 * x if name.startswith("blocks.") and layer in name else x for name, x in base.items()}
    paths = [layouts.save(tmp_path / name / "h3.safetensors", state) for name, state in (("a", base), ("b", tuned))]
    assert len({open_checkpoint(path, {}).components[Part.DIT].digest for path in paths}) == 2
