"""Editing, stills and saved latents on the command line, and how it keeps its work."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3_core import H3, Continuation, H3Error, Latents, Lora, cli, pipeline
from h3_core.cli.rescue import quoted_for_windows
from h3_core.engine.stages import Stages
from h3_core.latents import LatentsFile
from h3_core.media.output import SaveError
from h3_core.media.writer import ClipWriter
from h3_core.pool.pool import Pool
from h3_core.sampling import samplers
from support import ROOT, difference, runs
from support.media import tone, write_media

SMALL = {"width": 64, "height": 32, "frames": 5, "steps": 4, "sampler": "res_multistep"}
PROMPT = 'A cat\'s "$HOME"; 猫'


@pytest.fixture
def h3_pool(pools, monkeypatch, tmp_path, capsys):
    """Run a command in a folder of its own, on a warm pool. It gives the exit code, and what was printed."""
    pool = pools(1)
    monkeypatch.setattr(pipeline, "Pool", lambda *settings: pool)
    monkeypatch.setattr(Pool, "close", lambda pool: None)
    for name in ("cwd", "home", "out"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")

    def run(*words):
        return cli.main(list(map(str, words))), capsys.readouterr()

    return run


@pytest.fixture
def command(diffusers_folder, tmp_path):
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    output = tmp_path / "out" / "猫 1.mkv"
    return ["generate", "--model", diffusers_folder, "--devices", "cpu", "--prompt", PROMPT, *flags, "--output", output]


@pytest.fixture(scope="module")
def h3(pools, checkpoint):
    return runs.on(pools(1), checkpoint)


@pytest.fixture(scope="module")
def undisturbed(h3, tmp_path_factory):
    return contents(h3.generate(PROMPT, **SMALL).save(tmp_path_factory.mktemp("undisturbed") / "clip.mkv"))


def contents(path):
    import av

    with av.open(str(path)) as file:
        return [frame.to_ndarray().tobytes() for frame in file.decode()]


def printed_commands(text):
    """The words of each command in a message, without the program's own."""
    lines = [shlex.split(line) for line in text.splitlines() if line.startswith("  ") and "--model" in line]
    return [words[1:] if words[0] == "h3-pool" else words[3:] for words in lines]


def fail_in_step(monkeypatch, index, error):
    def extrapolation(sigmas, step):
        if step == index:
            raise error
        return samplers.res_multistep(sigmas, step)

    monkeypatch.setitem(samplers.SAMPLERS, "res_multistep", extrapolation)


def test_the_edit_flags_mean_what_the_python_names_do(h3_pool, h3, diffusers_folder, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (22, 32, 64, 3), np.uint8)
    video = write_media(tmp_path / "a@b.mov", frames, sound=tone(48_000)[None])
    Image.linear_gradient("L").resize((64, 32)).save(mask := tmp_path / "mask.png")
    flags = ["--source", video, "--mask", mask, "--continuation", f"{video}@5", "--save-latents", "x.safetensors"]
    settings = {"denoise": 0.6, "soundtrack": "source", "negative_prompt": "Blur", "cfg": 2.5, "steps": 2}
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert h3_pool("generate", "--model", diffusers_folder, "--prompt", "Cats", *flags)[0] == 0
    job = h3.check("Cats", source=video, mask=mask, conditions=[Continuation(video, 5)], **settings)
    assert difference(Latents.load("x.safetensors"), h3.run(job)[0]) == 0
    assert sorted(os.listdir()) == ["clip.mp4", "x.safetensors"]


def test_the_flags_of_a_controlnet_and_of_a_loras_row_order_reach_generate(no_workers, monkeypatch):
    given = {}

    def generate(self, prompt, **options):
        given.update(options)
        raise H3Error("Seen.")

    monkeypatch.setattr(H3, "generate", generate)
    flags = "--control demo --control-video pose.mp4 --lora a@0.5,interleaved --lora b@1,8,stacked --mask 0"
    assert cli.main(f"generate --model demo --prompt a {flags}".split()) == 1
    assert given["loras"] == [Lora("a", 0.5, None, "interleaved"), Lora("b", 1, 8, "stacked")] and given["mask"] == 0
    assert [(control.file, control.video) for control in given["controls"]] == [("demo", "pose.mp4")]


@pytest.mark.parametrize(
    "words",
    [
        "generate --prompt a --continuation clip.mp4@5",
        "generate --prompt a --source ./clip.mp4",
        "image --prompt a --source image.png",
        "film --shot a --continuation film.mp4",
        "image --prompt a --reference-image image.png",
        "generate --prompt a --soundtrack clip.mp4",
        "generate --prompt a --source a.safetensors --save-latents a.safetensors --output b.mp4",
        "decode a.safetensors --soundtrack clip.mp4",
        "join clip.mp4 film.mp4 --output clip.mp4",
    ],
)
def test_the_default_output_does_not_replace_the_clip_that_it_starts_from(
    no_workers, tmp_path, monkeypatch, capsys, words
):
    monkeypatch.chdir(tmp_path)
    for name in ("clip.mp4", "image.png", "film.mp4"):
        Path(name).write_text("an earlier render")
    Latents(torch.zeros(1, 24, 2, 2, 2), torch.zeros(1, 32, 2, 8)).save("a.safetensors")
    assert cli.main([*words.split(), *(() if words.startswith("join") else ("--model", "demo"))]) == 1
    assert "would replace" in capsys.readouterr().err


def test_saved_latents_cannot_be_the_resume_file_which_is_removed(h3_pool, command):
    code, printed = h3_pool(*command, "--save-latents", "cat.safetensors", "--resume", "cat.safetensors")
    assert code == 1 and "are both" in printed.err


def test_another_job_that_is_stopped_before_its_first_step_leaves_the_kept_steps(h3_pool, command, monkeypatch):
    for seed, step in ((0, 2), (1, 0)):
        with monkeypatch.context() as patch:
            fail_in_step(patch, step, KeyboardInterrupt())
            assert h3_pool(*command, "--seed", seed)[0] == 130
    assert json.loads(h3_pool(*command)[1].out.splitlines()[0])["resumed_steps"] == 2


def test_saved_latents_decode_to_the_same_file(h3_pool, command, diffusers_folder):
    assert h3_pool(*command, "--save-latents", "cat.safetensors")[0] == 0
    assert h3_pool("decode", "cat.safetensors", "--model", diffusers_folder, "--output", "later.mkv")[0] == 0
    assert Path("later.mkv").read_bytes() == command[-1].read_bytes()


def test_join_shows_the_overlap_once(tmp_path):
    frames = np.broadcast_to(np.arange(39, dtype=np.uint8)[:, None, None, None], (39, 32, 32, 3))
    videos = write_media(tmp_path / "a.mov", frames[:22].copy()), write_media(tmp_path / "b.mov", frames[17:].copy())
    assert cli.main(["join", *map(str, videos), "--overlap", "5", "--output", str(tmp_path / "both.png")]) == 0
    assert [Image.open(path).getpixel((0, 0))[0] for path in sorted(tmp_path.glob("both*.png"))] == list(range(39))


def test_a_still_takes_an_embedding_and_is_one_picture(h3_pool, diffusers_folder, tmp_path):
    save_file({"qwen3vl_32b": torch.randn(3, 48)}, tmp_path / "out" / "style.safetensors")
    flags = "--prompt embedding:style --width 80 --height 48 --steps 1 --embeddings ../out"
    code, printed = h3_pool("image", "--model", diffusers_folder, *flags.split())
    assert code == 0 and os.listdir() == ["image.png"] and Image.open("image.png").size == (80, 48)
    assert json.loads(printed.out.splitlines()[0])["tokens"] == 3 + 2 * 2 + 2 * 3


def test_a_process_that_is_killed_goes_on_when_its_command_is_run_again(h3_pool, command, undisturbed):
    """The process kills itself as it renames its third step's file."""
    script = """if True:
        import os, sys
        from h3_core import cli
        renamed = []
        def die(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith(".resume.safetensors"):
                renamed.append(arguments)
                if len(renamed) == 3:
                    os._exit(9)
        sys.addaudithook(die)
        cli.main(sys.argv[1:])
    """
    killed = subprocess.run([sys.executable, "-c", script, *command], cwd=ROOT, capture_output=True)
    assert killed.returncode == 9, killed.stderr
    code, printed = h3_pool(*command)
    report = json.loads(printed.out.splitlines()[0])
    assert (code, report["resumed_steps"], report["forwards"]) == (0, 2, 2)
    assert contents(command[-1]) == undisturbed and list(command[-1].parent.iterdir()) == [command[-1]]


@pytest.mark.parametrize(("error", "code"), [(H3Error("The last restart failed."), 1), (KeyboardInterrupt(), 130)])
def test_a_failed_run_prints_the_command_that_goes_on(h3_pool, command, undisturbed, monkeypatch, error, code):
    with monkeypatch.context() as patch:
        fail_in_step(patch, 2, error)
        failed, printed = h3_pool(*command)
    assert failed == code and str(error) in printed.err and "2 of 4 steps are kept" in printed.err
    [again] = printed_commands(printed.err)
    assert again == list(map(str, command))
    unfinished = h3_pool("decode", f"{command[-1]}.resume.safetensors", "--model", command[2])
    assert unfinished[0] == 1 and "after 2 of 4 steps" in unfinished[1].err
    assert h3_pool(*again)[0] == 0 and contents(command[-1]) == undisturbed


def test_steps_that_the_outputs_folder_cannot_take_go_elsewhere(h3_pool, command, undisturbed, monkeypatch):
    folder, write = command[-1].parent, LatentsFile.write

    def lose_the_folder(self, path, partial):
        if folder.is_dir():  # as when a drive is unplugged
            folder.rmdir()
            folder.touch()
        return write(self, path, partial)

    with monkeypatch.context() as patch:
        patch.setattr(LatentsFile, "write", lose_the_folder)
        fail_in_step(patch, 3, H3Error("The last restart failed."))
        [again] = printed_commands(h3_pool(*command)[1].err)
    changed = h3_pool(*again, "--seed", "1")
    assert changed[0] == 1 and "other settings" in changed[1].err
    code, printed = h3_pool(*again)
    assert code == 0 and json.loads(printed.out.splitlines()[0])["forwards"] == 1
    [saved] = Path.cwd().iterdir()
    assert contents(saved) == undisturbed


def test_a_failed_decode_offers_two_commands_and_neither_samples(h3_pool, command, undisturbed, monkeypatch):
    def fail(*arguments):
        raise H3Error("The video VAE produced NaN.")

    with monkeypatch.context() as patch:
        patch.setattr(Stages, "stream_video", fail)
        again, decode = printed_commands(h3_pool(*command)[1].err)
    monkeypatch.delattr(H3.__base__, "sample")
    for words in (decode, again):
        assert h3_pool(*words)[0] == 0 and contents(command[-1]) == undisturbed
        command[-1].unlink()
    assert not list(command[-1].parent.iterdir())


def test_a_clip_that_its_disk_cannot_take_is_saved_elsewhere(h3_pool, command, undisturbed, monkeypatch, tmp_path):
    start = ClipWriter.__init__

    def only_at_home(self, output, *others):
        if output.path.parent != tmp_path / "home":
            raise SaveError("No space left on device.")
        start(self, output, *others)

    monkeypatch.setattr(ClipWriter, "__init__", only_at_home)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: tmp_path / "cwd")
    code, printed = h3_pool(*command)
    saved = Path(re.search("saved as (.*) instead", printed.err)[1])
    assert code == 1 and saved.parent == tmp_path / "home" and contents(saved) == undisturbed
    assert not list(command[-1].parent.iterdir())


def test_the_longest_name_that_a_clip_can_have_leaves_room_for_its_resume_file(h3_pool, command, monkeypatch):
    fail_in_step(monkeypatch, 1, H3Error("Stopped."))
    code, printed = h3_pool(*command, "--output", "猫" * 83 + ".mp4")
    assert code == 1 and "1 of 4 steps are kept" in printed.err and "--resume" not in printed.err


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"--model=C:\models", r"--model=C:\models"),
        ("<d>Hi</d>", '"<d>Hi</d>"'),
        ('a "b" & c', '"a ""b"" & c"'),
        ("C:\\my clips\\", r'"C:\my clips\\"'),
        ("", '""'),
    ],
)
def test_a_command_for_windows_quotes_whatever_its_shell_would_act_on(word, quoted):
    assert quoted_for_windows(word) == quoted
