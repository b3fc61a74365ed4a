import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3_core import H3, CacheConfig, Continuation, Keyframe, Lora, Reference, SparseConfig
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.recipe import VERSION
from h3_core.pipeline import ModelFiles
from support import ROOT
from support.media import tone, write_media

TINY = {"width": 32, "height": 32, "steps": 1}


@pytest.fixture
def h3(pools):
    return H3.on_pool(pools(1), ModelFiles("demo", {}), ExecutionConfig(), progress=False)


@pytest.fixture
def picture(tmp_path):
    Image.effect_noise((32, 32), 50).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"


def test_the_version_in_recipes_is_the_packages():
    assert f'\nversion = "{VERSION}"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


def test_a_clip_with_every_kind_of_setting_is_made_again_to_the_same_file(h3, command, picture, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    frames = torch.randint(256, (22, 32, 32, 3), dtype=torch.uint8)
    write_media(tmp_path / "old.mov", frames, sound=tone(48_000)[None])
    write_media(tmp_path / "voice.wav", sound=tone(48_000, hertz=300)[None])
    save_file({"blocks.0.norm1.diff": torch.ones(128)}, tmp_path / "lora.safetensors")
    references = [
        Reference.image(picture, 64),
        Reference.video("old.mov", 12, "voice.wav"),
        Reference.audio("voice.wav"),
    ]
    clip = h3.generate(
        "A 猫 says <d>hi</d>",
        short_edge=32,
        seconds=0.9,
        seed=2**64 - 1,
        sigmas=iter([0.9, 0.5, 0]),
        conditions=[Keyframe("cat.png", -1), Continuation("old.mov", 5), *references],
        loras={Lora("lora.safetensors", 0.5)},
        cache=CacheConfig(max_consecutive=None, mask="10"),
        sparse=SparseConfig(dense_blocks="0"),
        source=Reference.video("old.mov", audio=False),
        mask="cat.png",
        soundtrack="voice.wav",
        negative_prompt="Dogs",
        cfg=2,
        output="out/clip.mkv",
        quality="low",
        bit_depth=10,
    )
    original = (tmp_path / "out/clip.mkv").read_bytes()
    assert str(tmp_path).encode() not in original, "a shared file must not tell the user's home folder"
    monkeypatch.chdir(ROOT)
    shown = json.loads(command("remake", tmp_path / "out/clip.mkv", "--show")[1])
    assert shown == clip.report["recipe"] | {"saved_as": {"quality": "low", "bit_depth": 10}}
    assert shown["model"]["model"] == "demo" and shown["settings"]["loras"][0]["path"] == "~/lora.safetensors"
    assert command("remake", tmp_path / "out/clip.mkv")[0] == 0
    assert (tmp_path / "out/clip.remade.mkv").read_bytes() == original
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_a_film_from_the_command_line_and_a_still_are_made_again(h3, command, picture, tmp_path):
    second = {"prompt": "On", "frames": 39, "conditions": [{"keyframe": "cat.png", "frame": -1}]}
    (tmp_path / "script.txt").write_text(f"In\n{json.dumps(second)}")
    flags = [
        "--model",
        "demo",
        "--width",
        "32",
        "--height",
        "32",
        "--steps",
        "1",
        "--frames",
        "22",
        "--overlap",
        "5",
        "--seed",
        "4",
    ]
    code, out, _ = command(
        "film", tmp_path / "script.txt", *flags, "--reference-image", picture, "--output", tmp_path / "film.mp4"
    )
    assert code == 0 and json.loads(out.splitlines()[0])["frames"] == 56
    (tmp_path / "report.json").write_text(out)
    command("remake", tmp_path / "report.json")
    assert (tmp_path / "report.remade.mp4").read_bytes() == (tmp_path / "film.mp4").read_bytes()

    h3.image("A cat", width=48, height=32, steps=1, output=tmp_path / "a.png", save_latents=tmp_path / "b.safetensors")
    for source, remade in (("a.png", "a.remade.png"), ("b.safetensors", "b.remade.png")):
        command("remake", tmp_path / source)
        assert (tmp_path / remade).read_bytes() == (tmp_path / "a.png").read_bytes()


def test_an_input_that_has_changed_is_named_and_one_that_was_in_memory_is_refused(
    h3, command, picture, tmp_path, caplog
):
    h3.generate("A cat", **TINY, frames=5, conditions=[Keyframe(picture)], output=tmp_path / "file.wav")
    h3.generate("A cat", **TINY, frames=5, conditions=[Keyframe(torch.rand(8, 8, 3))], output=tmp_path / "data.wav")
    Image.effect_noise((32, 32), 50).save(picture)
    assert command("remake", tmp_path / "file.wav")[0] == 0
    assert len(re.findall("may differ", caplog.text)) == 1 and "cat.png has changed" in caplog.text
    code, _, errors = command("remake", tmp_path / "data.wav")
    assert code == 1 and "The keyframe was data in memory" in errors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h3_pool_recipe": 2}, "format 2, and this release reads format 1"),
        ({"files": None}, "incomplete"),
        ({"model": {"model": "demo", "listen": "127.0.0.1:1"}}, "no setting called 'listen'"),
        ({"settings": {"prompt": "a", "save_latents": "x.safetensors"}}, "no setting called 'save_latents'"),
    ],
)
def test_a_recipe_cannot_do_more_than_describe_a_clip(h3, command, tmp_path, change, message):
    (tmp_path / "recipe.json").write_text(json.dumps(h3.check("A cat", **TINY).recipe | change))
    code, _, errors = command("remake", tmp_path / "recipe.json")
    assert code == 1 and message in errors


def test_a_file_without_a_recipe_is_refused(command, picture, tmp_path):
    for file in (picture, write_media(tmp_path / "a.wav", sound=tone(8000)[None]), Path(__file__)):
        assert "holds no H3 Pool recipe" in command("remake", file)[2]
