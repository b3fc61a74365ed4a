import math
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3_core import H3, Continuation, Control, H3Error, Keyframe, Latents, Reference, Shot
from h3_core.architecture import Part
from h3_core.engine.execution import ExecutionConfig
from h3_core.film.script import parse_shots
from h3_core.film.seams import joined_sound
from h3_core.film.shots import Span
from h3_core.pipeline import ModelFiles
from support import ROOT
from support.media import read_mp4, write_media

SMALL = {"width": 32, "height": 32, "steps": 2}
PICTURE = torch.rand(32, 32, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def h3(pools):
    return H3.on_pool(pools(1), ModelFiles("demo", {}), ExecutionConfig(), progress=False)


def sampled(film):
    return [number for number, shot in enumerate(film.report["shots"], 1) if not shot["reused"]]


def test_a_film_is_its_shots_made_one_by_one_without_their_overlaps(h3):
    """The reference holds for every shot, and each keyframe goes to the shot that shows its frame."""
    reference, other = Reference.image(PICTURE), PICTURE.flip(0)
    shots = [Shot("In"), Shot("On", frames=56, overlap=39), Shot("Up", overlap=5, seed=9), Shot("Out", overlap=0)]
    conditions = iter([reference, Keyframe(other, 45), Keyframe(PICTURE, -1)])
    film = h3.film(shots, **SMALL, frames=39, seed=3, conditions=conditions)

    def generate(prompt, seed, *conditions, frames=39):
        return h3.generate(prompt, **SMALL, frames=frames, seed=seed, conditions=[reference, *conditions])

    first = generate("In", 3)
    second = generate("On", 4, Continuation(first, 39), Keyframe(other, 45), frames=56)
    third = generate("Up", 9, Continuation(second, 5))
    fourth = generate("Out", 6, Keyframe(PICTURE, -1))
    assert film.video.equal(torch.cat([first.video, second.video[39:], third.video[5:], fourth.video]))
    assert film.audio.shape == (2, 129 * 32_000 // 24)
    # Away from the seams, each shot's sound begins at the sample on which its first frame falls.
    for clip, start, shown in ((first, 0, 0), (second, 0, 39), (third, 51, 56), (fourth, 90, 90)):
        first_sample, offset = round(shown * 32_000 / 24) + 200, round(start * 32_000 / 24)
        assert film.audio[:, first_sample:][:, :9000].equal(clip.audio[:, first_sample - offset :][:, :9000])
    assert all(
        ours.video.equal(clip.latents.video)
        for ours, clip in zip(film.shots, (first, second, third, fourth), strict=True)
    )


KILLED_IN_SHOT_5 = """if True:
    import os, signal, sys
    from h3_core import H3
    def kill(done, total):
        if done == 4 * 2 + 1:
            os.kill(os.getpid(), signal.SIGKILL)
    shots = [f"Shot {number}" for number in range(12)]
    h3 = H3.load("demo", devices="cpu")
    h3.film(shots, width=32, height=32, steps=2, frames=39, output=sys.argv[1], on_progress=kill)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_twelve_shots_have_the_exact_length_and_killed_in_the_fifth_resume_to_the_same_file(h3, tmp_path):
    shots, options = [f"Shot {number}" for number in range(12)], SMALL | {"frames": 39}
    whole = h3.film(shots, **options, output=tmp_path / "whole.mp4")
    frames, _, facts = read_mp4(whole.path)
    assert len(frames) == 39 + 11 * 17 and facts["seconds"] == pytest.approx((226 / 24,) * 2, abs=1e-3)

    output = tmp_path / "killed" / "film.mp4"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_SHOT_5, output], cwd=ROOT, capture_output=True)
    assert killed.returncode == -signal.SIGKILL and not output.exists()
    resumed = h3.film(shots, **options, output=output)
    assert sampled(resumed) == [*range(5, 13)] and resumed.report["forwards"] == 8 * 2 - 1
    assert output.read_bytes() == whole.path.read_bytes()
    assert sorted(map(str, output.with_suffix(".shots").iterdir())) == [
        shot["file"] for shot in resumed.report["shots"]
    ]


def test_a_change_remakes_its_shot_and_those_that_continue_it_and_no_other(h3, tmp_path):
    def make(fourth="Four", name="film.mp4", **options):
        shots = ["One", "Two", "Three", fourth, "Five", Shot("Six", overlap=0)]
        return h3.film(shots, **SMALL | {"steps": 1}, frames=22, overlap=5, output=tmp_path / name, **options)

    film = make()
    assert sampled(film) == [1, 2, 3, 4, 5, 6] and sampled(make("Four, but louder")) == [4, 5]
    assert sampled(make(name="film.wav")) == []
    with open(film.report["shots"][1]["file"], "r+b") as damaged:
        damaged.truncate(100)
    assert sampled(make()) == [2]
    # Frames that were not kept are those of the file, and saving them from memory gives the file again.
    written = film.path.read_bytes()
    assert film.video.shape == (22 + 4 * 17 + 22, 32, 32, 3)
    assert read_mp4(film.save(tmp_path / "again.mp4"))[0].equal(read_mp4(film.path.with_name("film.mp4"))[0])
    assert make().path.read_bytes() == written


def test_another_vae_decodes_the_kept_shots_and_says_so(h3, tmp_path):
    options = SMALL | {"frames": 22, "overlap": 5, "steps": 1, "keep": tmp_path / "kept"}
    film = h3.film(["One", "Two"], **options)
    vae = shutil.copytree(h3.checkpoint.need(Part.AUDIO_VAE).path, tmp_path / "audio_vae")
    [file] = vae.glob("*.safetensors")
    save_file({name: 0.9 * tensor for name, tensor in load_file(file).items()}, file)
    other = H3.on_pool(h3.pool, ModelFiles("demo", {Part.AUDIO_VAE: vae}), ExecutionConfig(), progress=False)
    again = other.film(["One", "Two"], **options)
    assert sampled(again) == [] and again.video.equal(film.video) and not again.audio.equal(film.audio)
    assert not film.report["warnings"] and "another VAE" in again.report["warnings"][0]


def test_a_hint_video_runs_along_the_whole_film(h3):
    hint = torch.rand(39, 32, 32, 3, generator=torch.Generator().manual_seed(0))
    options = SMALL | {"frames": 22, "steps": 1}
    film = h3.film(["One", "Two"], **options, overlap=5, controls=[Control("demo", hint)])
    conditions = [Continuation(film.shots[0], 5)]
    job = h3.check("Two", **options, seed=1, conditions=conditions, controls=[Control("demo", hint[17:])])
    assert film.shots[1].video.equal(h3.run(job)[0].video)


def test_a_soundtrack_runs_under_the_film_and_is_saved_with_its_own_samples(h3, tmp_path):
    song = torch.randint(-(2**14), 2**14, (2, 100_000)) / 2**15
    path = write_media(tmp_path / "song.wav", sound=song, rate=44_100)
    film = h3.film(["Sing", "Sing on"], **SMALL, frames=22, overlap=5, soundtrack=path, output=tmp_path / "film.mov")
    _, sound, facts = read_mp4(film.path)
    assert facts["rate"] == 44_100 and (sound.view(-1, 2).T / 2**31).equal(song[:, : round(39 * 44_100 / 24)])
    assert "The soundtrack is longer than the film, so only its first 1.62 s are used." in film.report["warnings"]
    under_second = song[:, round(17 * 44_100 / 24) : round(39 * 44_100 / 24)], 44_100
    conditions = [Continuation(film.shots[0], 5)]
    second = h3.generate("Sing on", **SMALL, frames=22, seed=1, conditions=conditions, soundtrack=under_second)
    assert film.shots[1].video.equal(second.latents.video) and film.audio.shape == (2, 52_000)


def test_a_failure_carries_the_finished_shots_and_a_failed_write_the_film(h3, tmp_path):
    def cancel(done, total):
        if done == 3:
            raise KeyboardInterrupt

    options = SMALL | {"frames": 22, "overlap": 5}
    with pytest.raises(KeyboardInterrupt) as cancelled:
        h3.film(["One", "Two"], **options, on_progress=cancel)
    output = tmp_path / "film.mp4"
    with pytest.raises(H3Error, match="Could not write") as failed:
        h3.film(
            ["One", "Two"],
            **options,
            output=output,
            on_progress=lambda done, total: done == 4 and output.mkdir(exist_ok=True),
        )
    [first], film = cancelled.value.shots, failed.value.clip
    assert isinstance(cancelled.value.latents, Latents) and first.latents.video.equal(film.shots[0].video)
    assert len(read_mp4(film.save(tmp_path / "elsewhere.mp4"))[0]) == 39


@pytest.mark.parametrize("overlap", [0, 5, 22])
def test_no_seam_clicks_and_the_sound_never_drifts(overlap):
    """Each shot has a tone of its own phase, and is as long as its audio latents: a plain join would jump."""
    spans = [Span(0, 39, 0)]
    for frames in (56, 73, 39) * 20:
        spans.append(Span(spans[-1].end - overlap, frames, overlap))
    times = [torch.arange(round(span.frames * 40 / 24) * 800) / 32_000 for span in spans]
    sounds = [torch.cos(2 * math.pi * 100 * time + index).expand(2, -1) for index, time in enumerate(times)]
    joined = torch.cat(list(joined_sound(spans, sounds)), dim=1)
    assert joined.shape[1] == round(spans[-1].end * 32_000 / 24)
    steepest_tone = 2 * math.pi * 100 / 32_000
    assert joined[:, :-300].diff().abs().max() < 1.3 * steepest_tone
    last_start = round(spans[-1].start * 32_000 / 24)
    assert joined[:, last_start + 40_000 :][:, :5000].equal(sounds[-1][:, 40_000:45_000])


@pytest.mark.parametrize(
    ("shots", "options", "message"),
    [
        ([], {}, "needs a list of shots"),
        ("One prompt", {}, "needs a list of shots"),
        (["a", Shot("b", frames=22)], {}, "Shot 2: Its overlap of 22 frames is as long as the shot"),
        ([Shot("a", frames=5), "b"], {}, "Shot 2: .* longer than the shot before"),
        ([Shot("a", overlap=5)], {}, "Shot 1: .* no shot before it"),
        (["a", "b"], {"overlap": 10}, "overlap is 10"),
        (["a", "b", Shot("c", steps=-1)], {}, "Shot 3: steps is -1"),
        (["a", Shot("b", step=3)], {}, "Shot 2: There is no setting called 'step'"),
        (["a", Shot("b", width=64)], {}, "Shot 2: width is the same for the whole film"),
        (["a", Shot("b", conditions=[Reference.image("absent.png")])], {}, "Shot 2: .*absent.png"),
        (["a", Shot("b", conditions=[Keyframe(PICTURE)])], {}, "Shot 2: A keyframe is at frame 0"),
        (["a", "b"], {"conditions": [Keyframe(PICTURE, 56)]}, "frame in the film is 56"),
        (["a"], {"source": "a.mp4"}, "Give it to a shot"),
        (["a"], {"quality": "low"}, "there is no output"),
    ],
)
def test_a_bad_film_is_refused_before_any_worker_starts(no_workers, shots, options, message):
    with H3.load("demo", devices="cpu") as h3, pytest.raises(H3Error, match=message):
        h3.film(shots, **SMALL, frames=39, **options)


def test_a_script_has_prompts_and_settings_and_names_files_only_where_that_is_allowed(tmp_path):
    text = '# Scene 1\n[Shot 1] They march in\n\n{"prompt": "They go", "seconds": 8, "overlap": 0, "source": "a.mp4"}'
    first, second = parse_shots(text, tmp_path)
    assert (first.prompt, first.overlap, first.settings) == ("[Shot 1] They march in", None, {})
    assert (second.prompt, second.overlap, second.settings) == (
        "They go",
        0,
        {"seconds": 8, "source": tmp_path / "a.mp4"},
    )
    with pytest.raises(H3Error, match="line 4: source names a file"):
        parse_shots(text)
