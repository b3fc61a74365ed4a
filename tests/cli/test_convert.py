"""`h3-pool convert`, from file to file. tests/workflows has the rules for which loaders it switches."""

import json

import pytest

from h3_core.cli.app import main
from support import official

LOADER = {"1": {"class_type": "VAELoader", "inputs": {"vae_name": "minimax_h3_audio_vae_fp32.safetensors"}}}


@pytest.fixture
def convert(tmp_path, capsys):
    def run(content, *flags, output="flow.json"):
        """Convert a file with this content, by default in place. Return the exit code and all that was printed."""
        (tmp_path / "flow.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        code = main(["convert", str(tmp_path / "flow.json"), "--output", str(tmp_path / output), *flags])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", official.NAMES)
def test_an_official_template_converts_and_converting_back_restores_it(convert, tmp_path, name):
    code, printed = convert((official.folder() / f"{name}.json").read_bytes(), output="new folder/pool.json")
    pooled = (tmp_path / "new folder" / "pool.json").read_bytes()
    count = 3 if name.startswith("image") else 4
    assert code == 0 and pooled.count(b'"type": "H3Pool') == count and f"Switched {count} of {count}" in printed
    assert convert(pooled, "--back")[0] == 0
    assert json.loads((tmp_path / "flow.json").read_bytes()) == official.ui(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_notepad_or_powershell_keeps_its_text_and_its_large_seeds(convert, tmp_path, encoding):
    other = {"2": {"class_type": "Other", "inputs": {"text": "猫 🎺 \ud83d", "seed": 2**64 - 1}}}
    assert convert(json.dumps(LOADER | other).encode(encoding))[0] == 0
    text = (tmp_path / "flow.json").read_text(encoding="utf-8")
    assert json.loads(text)["2"] == other["2"] and "猫 🎺" in text and "H3PoolVAELoader" in text


def test_it_says_what_it_left_and_why_nothing_changed(convert):
    def one(class_type, file):
        return convert({"7": {"class_type": class_type, "inputs": {"vae_name": file}}})[1]

    assert "Left     node 7, VAELoader: Sol-H3-VAE.safetensors. The pool" in one("VAELoader", "Sol-H3-VAE.safetensors")
    assert "No loader of H3's files" in one("VAELoader", "wan_vae.safetensors")
    assert "switched already" in one("H3PoolVAELoader", "demo_video")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89PNG\r\n", "is not JSON"),
        (b'{"nodes": [', "is not JSON"),
        ([LOADER], "not a ComfyUI workflow"),
        ({"name": "settings"}, "not a ComfyUI workflow"),
        ({"nodes": [{"id": 1}]}, "damaged"),
    ],
)
def test_a_file_that_is_no_workflow_is_refused_and_nothing_is_written(convert, tmp_path, content, cause):
    code, printed = convert(content, output="pool.json")
    assert code == 1 and cause in printed and [path.name for path in tmp_path.iterdir()] == ["flow.json"]


def test_a_missing_input_and_an_output_that_is_a_folder_are_named(convert, tmp_path, capsys):
    assert main(["convert", str(tmp_path / "absent.json"), "--output", str(tmp_path / "pool.json")]) == 1
    assert "absent.json cannot be read" in capsys.readouterr().err
    (tmp_path / "folder").mkdir()
    code, printed = convert(LOADER, output="folder")
    assert code == 1 and "folder cannot be written" in printed and not list(tmp_path.glob("*.partial"))
