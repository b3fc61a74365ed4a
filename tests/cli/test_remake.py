import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3_core import H3, CacheConfig, Continuation, H3Error, Keyframe, Latents, Lora, Reference, SparseConfig, join_clips
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.recipe import VERSION
from h3_core.pipeline import ModelFiles
from support import ROOT
from support.media import read_mp4, tone, write_media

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


def test_saved_latents_hold_their_recipe_through_loading_and_saving_again(h3, command, tmp_path):
    clip = h3.generate("A cat", **TINY, frames=5, seed=3, output=tmp_path / "clip.mp4")
    copy = Latents.load(clip.latents.save(tmp_path / "a.safetensors")).save(tmp_path / "b.safetensors")
    assert command("remake", copy)[0] == 0
    assert (tmp_path / "b.remade.mp4").read_bytes() == (tmp_path / "clip.mp4").read_bytes()
    assert "holds no H3 Pool recipe" in command("remake", clip.latents.with_recipe(None).save(copy))[2]


def test_a_joined_video_is_made_again_from_its_parts_or_else_from_their_recipes(h3, command, tmp_path, caplog):
    first, second, joined = (tmp_path / f"{name}.mp4" for name in ("first", "second", "joined"))
    h3.generate("In", **TINY, frames=22, output=first, quality="low")
    h3.generate("Out", **TINY, frames=22, conditions=[Continuation(first, 5)], output=second)
    assert command("join", first, second, "--overlap", "5", "--output", joined)[0] == 0
    shown = json.loads(command("remake", joined, "--show")[1])
    assert [part["settings"]["prompt"] for part in shown["made_from"].values()] == ["In", "Out"]
    assert command("remake", joined)[0] == 0
    assert (tmp_path / "joined.remade.mp4").read_bytes() == joined.read_bytes()
    assert not list(tmp_path.glob("*.sources"))

    moved = tmp_path / "moved"
    moved.mkdir()
    for file in (first, second, joined):
        file.rename(moved / file.name)
    assert command("remake", moved / joined.name)[0] == 0 and not list(moved.glob("*.sources"))

    (moved / second.name).unlink()
    first.write_bytes((moved / joined.name).read_bytes())  # another video has taken its name
    (moved / first.name).unlink()
    assert command("remake", moved / joined.name, "--output", tmp_path / "again.mp4")[0] == 0
    assert (tmp_path / "again.mp4").read_bytes() == (moved / joined.name).read_bytes()
    assert "may differ" not in caplog.text and not second.exists()


def test_clips_that_were_in_memory_are_made_first_and_only_once(h3, command, tmp_path, monkeypatch, caplog):
    voice = write_media(tmp_path / "voice.wav", sound=tone(48_000)[None])
    draft = h3.generate("In", **TINY, frames=22, soundtrack=voice)
    refined = h3.generate("In", source=draft, width=64, height=64, denoise=0.5, steps=1, soundtrack="source")
    more = h3.generate("On", frames=22, steps=1, conditions=[Continuation(refined.latents, 5)])
    joined = join_clips([refined, more], tmp_path / "joined.mkv", 5)
    sampled, run = [], H3.run

    def fail_the_second(self, job, **options):
        sampled.append((job.prompt, job.shape.width))
        if len(sampled) == 2:
            raise H3Error("The workers are lost.")
        return run(self, job, **options)

    monkeypatch.setattr(H3, "run", fail_the_second)
    assert "Cannot make an input that was in memory again" in command("remake", joined)[2]
    assert command("remake", joined)[0] == 0
    assert sampled == [("In", 32), ("In", 64), ("In", 64), ("On", 64)] and "may differ" not in caplog.text
    assert (tmp_path / "joined.remade.mkv").read_bytes() == joined.read_bytes()


def test_a_source_that_was_made_from_a_changed_file_is_not_kept_for_the_original(h3, command, picture, tmp_path):
    draft = h3.generate("In", **TINY, frames=5, conditions=[Keyframe(picture)], save_latents=tmp_path / "a.safetensors")
    h3.generate("In", source=tmp_path / "a.safetensors", denoise=0.5, steps=1, output=tmp_path / "b.mkv")
    Latents(-draft.latents.video, draft.latents.audio).save(tmp_path / "a.safetensors")
    original = picture.read_bytes()
    Image.new("RGB", (32, 32), "red").save(picture)
    for contents, is_same in ((picture.read_bytes(), False), (original, True)):
        picture.write_bytes(contents)
        assert command("remake", tmp_path / "b.mkv")[0] == 0
        assert ((tmp_path / "b.remade.mkv").read_bytes() == (tmp_path / "b.mkv").read_bytes()) == is_same


def test_an_edit_that_no_recipe_holds_gets_a_warning(h3, command, tmp_path, caplog):
    clip = h3.generate("In", **TINY, frames=5, save_latents=tmp_path / "a.safetensors")
    command("remake", join_clips([replace(clip, video=1 - clip.video), clip], tmp_path / "graded.mkv", 0))
    assert "It had been edited" in caplog.text
    voice = write_media(tmp_path / "voice.wav", sound=tone(48_000)[None])
    dubbed = tmp_path / "dubbed.mkv"
    command("decode", tmp_path / "a.safetensors", "--model", "demo", "--soundtrack", voice, "--output", dubbed)
    command("remake", dubbed)
    assert "decode gave it another soundtrack, voice.wav" in caplog.text


def test_resized_latents_and_a_clip_that_starts_from_them_are_made_again(h3, command, tmp_path, caplog):
    resized = h3.resize(h3.generate("In", **TINY, frames=5).latents, 64, 64)
    saved, decoded = resized.save(tmp_path / "a.safetensors"), tmp_path / "a.mkv"
    command("decode", saved, "--model", "demo", "--output", decoded)
    for name, source in {"b": resized, "c": saved, "d": decoded}.items():
        h3.generate("In", source=source, denoise=0.5, steps=1, output=tmp_path / f"{name}.mkv")
    saved.unlink()
    for name in "abcd":
        assert command("remake", tmp_path / f"{name}.mkv")[0] == 0
        assert (tmp_path / f"{name}.remade.mkv").read_bytes() == (tmp_path / f"{name}.mkv").read_bytes()
        (tmp_path / f"{name}.mkv").unlink()
        (tmp_path / f"{name}.remade.mkv").unlink()
    assert "may differ" not in caplog.text


def test_a_kept_shot_is_made_again_under_its_own_stretch_of_the_films_soundtrack(h3, command, tmp_path, caplog):
    song = write_media(tmp_path / "song.wav", sound=torch.cat([tone(32_000, 0.5, 300), tone(32_000, 2, 1200)])[None])
    film = h3.film(["In", "On"], **TINY, frames=22, overlap=5, soundtrack=song, keep=tmp_path / "shots")
    shot, decoded, remade = film.report["shots"][1]["file"], tmp_path / "a.mp4", tmp_path / "b.mp4"
    command("decode", shot, "--model", "demo", "--output", decoded)
    assert command("remake", shot, "--output", remade)[0] == 0 and "may differ" not in caplog.text
    assert read_mp4(remade)[0].equal(read_mp4(decoded)[0])


def test_a_slip_in_an_edited_recipe_is_found_before_its_sources_are_made(h3, command, tmp_path):
    recipe = h3.check("In", source=h3.generate("In", **TINY, frames=5), denoise=0.5).recipe
    (tmp_path / "a.json").write_text(json.dumps(recipe | {"settings": recipe["settings"] | {"sed": 1}}))
    assert "Did you mean seed?" in command("remake", tmp_path / "a.json")[2] and os.listdir(tmp_path) == ["a.json"]


def test_a_remake_does_not_replace_its_own_input(h3, command, tmp_path):
    first = h3.generate("In", **TINY, frames=5).save(tmp_path / "a.mp4")
    h3.generate("In", source=first, denoise=0.5, steps=1, output=tmp_path / "b.mp4")
    assert "would replace" in command("remake", tmp_path / "b.mp4", "--output", first)[2]


def test_saved_latents_and_a_films_shots_decode_with_their_own_stretch_of_the_soundtrack(h3, command, tmp_path):
    song = torch.cat([tone(32_000, 0.5, 300), tone(32_000, 2, 1200)]).expand(2, -1)
    film = h3.film(["In", "On"], **TINY, frames=22, overlap=5, soundtrack=song, keep=tmp_path / "shots")
    clip = h3.generate("In", **TINY, frames=22, soundtrack=(song, 48_000))
    saved = clip.latents.save(tmp_path / "clip.safetensors")
    for file, first_sample, rate in ((film.report["shots"][1]["file"], 22_667, 32_000), (saved, 0, 48_000)):
        assert command("decode", file, "--model", "demo", "--output", tmp_path / "a.wav", "--bit-depth", 32)[0] == 0
        with av.open(str(tmp_path / "a.wav")) as wav:
            heard = torch.cat([torch.from_numpy(frame.to_ndarray()[0, ::2]) for frame in wav.decode(audio=0)])
            assert wav.streams.audio[0].rate == rate
        assert (heard[:20_000] - song[0, first_sample:][:20_000]).abs().max() < 1e-6


def test_nothing_is_sampled_if_an_earlier_clip_lacks_an_input_of_its_own(h3, command, picture, tmp_path):
    draft = h3.generate("In", **TINY, frames=5)
    h3.generate("In", source=draft, denoise=0.5, steps=1, conditions=[Keyframe(picture)], output=tmp_path / "a.mp4")
    picture.unlink()
    assert "cat.png, which is gone and has no recipe" in command("remake", tmp_path / "a.mp4")[2]
    assert os.listdir(tmp_path) == ["a.mp4"]


def test_a_frame_of_a_clip_does_not_pass_for_that_clip_but_a_still_does(h3, tmp_path):
    frame = h3.generate("A clip", **TINY, frames=5).save(tmp_path / "frames.png")
    still = h3.image("A still", **TINY).save(tmp_path / "still.png")
    recipe = h3.check("On", **TINY, frames=5, conditions=[Keyframe(frame), Keyframe(still, -1)]).recipe
    assert [origin["settings"]["prompt"] for origin in recipe["made_from"].values()] == ["A still"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no /dev/fd")
def test_jobs_that_read_other_pictures_from_one_pipe_are_other_jobs(h3, picture):
    def identity():
        reading, writing = os.pipe()
        with open(writing, "wb") as pipe, picture.open("rb") as file:
            shutil.copyfileobj(file, pipe)
        with open(reading, "rb"):
            return h3.check("A cat", **TINY, conditions=[Keyframe(f"/dev/fd/{reading}")]).identity

    first = identity()
    assert identity() == first
    Image.new("RGB", (32, 32), "red").save(picture)
    assert identity() != first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h3_pool_recipe": 2}, "format 2, and this release reads format 1"),
        ({"files": None}, "incomplete"),
        ({"made_from": []}, "incomplete"),
        ({"kind": "join"}, "no setting called 'prompt'"),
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
