import json
import subprocess
import sys

import pytest
from PIL import Image

from h3_core import H3, CacheConfig, H3Error, Keyframe, Lora, cli
from support import ROOT, runs
from support.media import read_mp4


def test_the_demo_command_makes_a_clip_and_says_that_it_is_a_toy(tmp_path):
    command = [sys.executable, "-m", "h3_core", "generate", "--model", "demo", "--prompt", "Cats", "--steps", "2"]
    done = subprocess.run([*command, "--output", tmp_path / "a clip.mp4"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "is a toy" in done.stderr and "2/2" in done.stderr
    frames, _, facts = read_mp4(tmp_path / "a clip.mp4")
    assert frames.shape == (39, 192, 352, 3) and (facts["fps"], facts["rate"], facts["layout"]) == (
        24,
        32_000,
        "stereo",
    )


def test_flags_mean_what_the_python_names_do(pools, checkpoint, diffusers_folder, lora, tmp_path, capsys):
    Image.effect_noise((80, 40), 50).save(picture := tmp_path / "me@home.png")
    flags = "--devices cpu,cpu --ring 2 --shares 2,1 --transport host --dtype float32 --short-edge 64 --seconds 0.9 "
    flags += "--sigmas 1,0.8,0.3,0 --seed 4 --sampler res_multistep --audio-shift 2 --prompt Cats --memory 2MiB,1GiB "
    flags += "--cache aggressive --cache-fn 1 --cache-warmup 2 --cache-threshold 1 --no-cache-audio-check"
    files = [
        "--model",
        diffusers_folder,
        "--output",
        tmp_path / "cli.mp4",
        "--keyframe",
        picture,
        "--keyframe",
        f"{picture}@-1",
        "--lora",
        lora.path,
        "--lora",
        f"{lora.path}@-0.5,2",
    ]
    assert cli.main(["generate", *flags.split(), *map(str, files)]) == 0
    report = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (
        report["layout"] == {"tensor": 1, "ulysses": 1, "ring": 2, "shares": [2, 1], "exchange": "qkv", "waves": 1}
        and report["transport"] == "host"
    )
    options = {"sigmas": [1, 0.8, 0.3, 0], "seed": 4, "sampler": "res_multistep", "audio_shift": 2}
    assert report["streamed_blocks"] == [3, 0] and report["cached_steps"] == [2]
    options["cache"] = CacheConfig(1, 1, 2, 1, 4, 2, audio_check=False)
    options["loras"] = [lora, Lora(lora.path, -0.5, 2)]
    keyframes = [Keyframe(picture), Keyframe(picture, -1)]
    expected = runs.on(pools(1), checkpoint).generate(
        "Cats", width=128, height=64, frames=22, conditions=keyframes, **options
    )
    ours, theirs = read_mp4(tmp_path / "cli.mp4"), read_mp4(expected.save(tmp_path / "python.mp4"))
    assert (ours[0] - theirs[0]).abs().mean() < 0.1 * theirs[0].std() and (ours[1] - theirs[1]).std() < 0.2 * theirs[
        1
    ].std()


def test_reference_flags_keep_their_order(monkeypatch, no_workers, capsys):
    def generate(self, prompt, conditions, **options):
        raise H3Error(
            repr([(own.kind, own.source, own.short_edge) for own in conditions]) + str(options["vsa_sparsity"])
        )

    monkeypatch.setattr(H3, "generate", generate)
    flags = "--reference-video a@b.mp4 --reference-image c.png@2048 --reference-audio d@1 --vsa-sparsity 0.5"
    assert cli.main(f"generate --model demo --prompt a {flags}".split()) == 1
    expected = "[('video', 'a@b.mp4', None), ('image', 'c.png', 2048), ('audio', 'd@1', None)]0.5"
    assert capsys.readouterr().err.splitlines()[-1] == f"h3-pool: {expected}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --model nowhere --prompt a", "does not exist"),
        ("generate --model demo --prompt a --output clip.avi", "ends in .mp4"),
        ("generate --model demo --prompt a --width 7 --height 7", "width is 7"),
        ("generate --model demo --prompt a --memory lots", "Give a size like"),
        ("generate --model demo --prompt a --devices cpu --memory 8,8", "2 sizes for 1 device"),
        ("generate --model demo --prompt a --lora nowhere@0.5", "nowhere: No such file"),
        ("generate --model demo --prompt a --reference-image a.png@7", "short_edge is 7"),
        ("plan --cards 4090", "COUNTxGIB@TFLOPS"),
        ("plan --link 5", "Describe hardware with --cards"),
        ("plan --cards 2x80@700 --attention laser --ring 2", "no log-sum-exp"),
        ("worker --join 127.0.0.1:29600", "shared secret"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_one(no_workers, capsys, monkeypatch, line, message):
    monkeypatch.delenv("H3_POOL_SECRET", raising=False)
    assert cli.main(line.split()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
