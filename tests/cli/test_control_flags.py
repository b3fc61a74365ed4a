"""ControlNets on the command line."""

import json
import re

import numpy as np
import pytest

from h3_core import H3, Control, cli
from support import controlnets, holes, media


def test_each_control_takes_the_flags_after_it(monkeypatch, tmp_path, capsys):
    frames = np.random.default_rng(0).integers(256, size=(22, 32, 64, 3), dtype=np.uint8)
    video = media.write_media(tmp_path / "pose.mp4", frames)
    given, check = [], H3.check

    def note_controls(*arguments, **settings):
        given.extend(settings["controls"])
        return check(*arguments, **settings)

    monkeypatch.setattr(H3, "check", note_controls)
    flags = "generate --model demo --devices cpu --prompt Cats --output OUT "
    flags += "--width 64 --height 32 --frames 5 --steps 2 "
    flags += "--control demo --control-video VIDEO --control-strength 0.5 --control-end 0.3 "
    flags += "--control demo --control-mask VIDEO --control-source VIDEO --control-start 0.3 --control-first-frame 4"
    paths = {"VIDEO": str(video), "OUT": str(tmp_path / "clip.mp4")}
    assert cli.main([paths.get(word, word) for word in flags.split()]) == 0

    first = Control("demo", str(video), strength=0.5, end=0.3)
    second = Control("demo", mask=str(video), source=str(video), start=0.3, first_frame=4)
    assert list(map(vars, given)) == [vars(first), vars(second)]
    report = json.loads(capsys.readouterr().out.splitlines()[0])
    assert [(control["strength"], control["steps"]) for control in report["controls"]] == [(0.5, [0]), (1.0, [1])]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--control-video a.mp4", "--control-video comes before any --control"),
        ("--control demo --control-video a.mp4 --control-video b.mp4", "has --control-video twice"),
        ("--control demo", "nothing to follow"),
    ],
)
def test_flags_that_belong_to_no_control_are_refused(no_workers, capsys, tmp_path, flags, message):
    assert cli.main(
        ["generate", "--model", "demo", "--prompt", "Cats", "--output", str(tmp_path / "a.mp4"), *flags.split()]
    )
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("blocks", [5, 10])
def test_a_plan_counts_a_controlnets_blocks(no_workers, capsys, tmp_path, blocks):
    file = holes.write_hollow(tmp_path / "union.safetensors", controlnets.true_size(blocks, int8=True))
    video = media.write_media(tmp_path / "pose.mp4", np.zeros((2, 36, 64, 3), np.uint8))

    def step_seconds(*flags):
        assert cli.main(["plan", "--model", "default", "--cards", "2x32@200", "--seconds", "5", *map(str, flags)]) == 0
        output = capsys.readouterr().out
        assert ("Hints" in output) == bool(flags)
        return float(re.search(r"about ([\d.]+) s a step", output)[1])

    ratio = step_seconds("--control", file, "--control-video", video) / step_seconds()
    assert 1 + blocks / 50 < ratio < 1 + 1.15 * blocks / 50  # the skips' layers add 7% to a block's weights
