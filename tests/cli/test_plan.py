"""`h3-pool plan`, through its flags and its printed text."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import Keyframe, Reference, cli
from h3_core.architecture import Part
from h3_core.engine.encoded_sizes import CAPTION_TOKENS, encoded_sizes
from h3_core.inputs.conditions import prepare_inputs
from support import media, runs
from support.holes import write_published
from support.simulated_gpu.jobs import TURBO_LORA

PAIR = "--model default --cards 2x24@165 --link 10"


@pytest.fixture
def plan(no_workers, capsys):
    def run(flags, *paths):
        assert cli.main(["plan", *flags.split(), *map(str, paths)]) == 0
        return capsys.readouterr().out

    return run


def row(output, name):
    """The other cells of the first table row that starts with this name."""
    line = next(line for line in output.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def seconds(output, stage):
    return float(row(output, stage)[0])


def step_seconds(output):
    return float(re.search(r"about ([\d.]+) s a step", output)[1])


def test_the_totals_are_the_sums_of_the_stages(plan):
    output = plan(f"{PAIR} --steps 4")
    totals = re.search(r"Estimated time: ([\d.]+) s for the first clip, and ([\d.]+) s", output).groups()
    for column, total in enumerate(totals):
        stages = [row(output, stage)[column] for stage in ("Starting", "Loading", "Text", "Sampling", "Decoding")]
        assert sum(map(float, stages)) == pytest.approx(float(total), abs=0.7)
    assert seconds(output, "Sampling") == pytest.approx(4 * step_seconds(output), rel=0.01)
    assert "Nothing was measured" in output and "Assumed rates" in output


def test_a_turbo_lora_brings_its_steps_and_its_cost_to_a_published_set(plan, tmp_path):
    lora = write_published(Path(TURBO_LORA).stem, tmp_path / TURBO_LORA)
    with_lora = plan(f"{PAIR} --lora", lora)
    assert row(with_lora, "Sampling")[2].startswith("4 steps") and "exchanges the int8 input" in with_lora
    assert 1.02 < step_seconds(with_lora) / step_seconds(plan(PAIR)) < 1.1


def test_each_faster_setting_shortens_a_step(plan):
    settings = ["--model bf16", "", "--attention int8", "--fast --sparse-dense-blocks 0-24", "--fast"]
    steps = [step_seconds(plan(f"{PAIR} --memory 80 {flags}")) for flags in settings]
    assert steps == sorted(set(steps), reverse=True)


def test_sparse_attention_keeps_its_dense_steps_and_leaves_a_short_clip_dense(plan):
    assert re.fullmatch(
        r"20 steps: 4 dense at .* and 16 sparse at .*", row(plan(f"{PAIR} --sparse --steps 20"), "Sampling")[2]
    )
    short = plan(f"{PAIR} --sparse --steps 20 --short-edge 256")
    assert row(short, "Sampling")[2].startswith("20 steps: 20 dense") and "fewer than min_tokens" in short


def test_a_cache_with_fixed_steps_gives_one_figure_and_one_that_judges_a_range(plan):
    whole = seconds(plan(f"{PAIR} --steps 10"), "Sampling")
    spectrum = plan(f"{PAIR} --steps 10 --cache spectrum --cache-mask 1111010101")
    assert seconds(spectrum, "Sampling") == pytest.approx(0.7 * whole, rel=0.01)
    # After four steps of warm-up, at most three in a row are reused, and each still runs one block of the fifty.
    judged = row(plan(f"{PAIR} --steps 10 --cache balanced"), "Sampling")
    assert judged[2].endswith("skips 0 to 5")
    assert [float(end) for end in judged[0].split(" to ")] == pytest.approx([whole * 0.51, whole], rel=0.01)


def test_a_reference_adds_tokens_and_a_stage(plan, tmp_path):
    Image.new("RGB", (1024, 1024)).save(picture := tmp_path / "cat.png")
    output = plan(f"{PAIR} --reference-image", f"{picture}@1024")
    added = 2 * 32 * 32 + CAPTION_TOKENS  # once as latents, and once through the text encoder
    assert f"{37_966 + added:,} tokens" in output and "Keyframes and references" in output
    assert step_seconds(output) > step_seconds(plan(PAIR))


def test_the_sizes_of_conditions_are_those_that_encoding_gives(pools, checkpoint):
    frames = np.zeros((30, 64, 96, 3), np.uint8)
    conditions = [
        Keyframe(torch.rand(64, 96, 3)),
        Reference.image(torch.rand(96, 64, 3)),
        Reference.video(frames, audio=torch.zeros(2, 20_100)),
        Reference.video(frames[:18]),
    ]
    inputs = prepare_inputs(conditions, width=96, height=64, frames=39)
    encoded = runs.on(pools(1), checkpoint).encode("", inputs.keyframes, inputs.references)
    sizes = encoded_sizes(inputs, 1, checkpoint.dit, checkpoint.components[Part.TEXT_ENCODER].config)
    assert sizes.conditioning.segments(inputs.shape)[1:] == encoded.segments(inputs.shape)[1:]


def test_given_ratios_replace_the_assumed_rates(plan):
    assert row(plan(PAIR), "24 GiB card")[:3] == ["165 TFLOPS", "495 TOPS", "165 TFLOPS"]
    given = plan(f"{PAIR} --int8-ratio 2 --attention-ratio 0.6")
    assert row(given, "24 GiB card")[:3] == ["165 TFLOPS", "330 TOPS", "99 TFLOPS"]
    assert step_seconds(given) > 1.4 * step_seconds(plan(PAIR))


@pytest.mark.parametrize(
    ("flags", "published"),
    [  # docs/layouts.md gives the sources
        ("--cards 1x16@88", 28.3),
        ("--cards 1x16@88 --attention int8", 14.4),
        ("--cards 1x24@71 --width 864 --height 480", 9.0),
    ],
)
def test_a_step_on_one_card_is_within_a_fifth_of_the_published_time(plan, flags, published):
    assert step_seconds(plan(f"--model default {flags}")) == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(("model", "published"), [("bf16", 23.9), ("default", 10.3)])
def test_decoding_on_an_rtx_5070_ti_is_within_a_fifth_of_the_published_time(plan, model, published):
    assert seconds(plan(f"--model {model} --cards 1x16@88"), "Decoding") == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{PAIR} --sparse --ring 2", "does not run under Ring"),
        (f"{PAIR} --steps 4 --cache-mask 101", "3 entries for 4 steps"),
        (f"{PAIR} --int8-ratio 0", "--int8-ratio is 0"),
        (f"{PAIR} --prompt-tokens 0", "--prompt-tokens is 0"),
        (f"{PAIR} --video-vae some.safetensors", "--video-vae goes with a --model that is a path"),
        (f"{PAIR} --head-chunks 2 --ring 2", "can deadlock"),
    ],
)
def test_a_mistake_is_refused_as_a_run_would_refuse_it(no_workers, capsys, flags, message):
    assert cli.main(["plan", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_plan_describes_hardware_that_is_not_here(no_workers, capsys):
    assert cli.main(["plan", "--cards", "8x64@300", "--link", "50", "--attention", "laser", "--tensor", "2"]) == 0
    output = capsys.readouterr().out
    assert "Chosen: TP 2 x Ulysses 4, about" in output and output.count("| 17.9 GiB") == 8 and "Ring" not in output


@pytest.mark.parametrize(
    "flags",
    [
        "--model default --cards 2x16@90 --ram 64",
        "--cards 4x80@750 --link 350 --ram 256",
        "--cards 8x64@300 --link 50 --attention laser --ram 256",
    ],
)
def test_plan_fits_the_standard_clip_on_the_usual_machines(no_workers, capsys, flags):
    assert cli.main(["plan", *flags.split()]) == 0
    output = capsys.readouterr().out
    assert output.startswith("1344x768, 124 frames") and "enough for both" in output and "| no " not in output
    assert ("blocks" in output) == ("by turns" in output) == ("2x16" in flags)


def test_plan_measures_the_devices_that_are(capsys):
    assert cli.main(["plan", "--devices", "cpu,cpu", "--model", "demo"]) == 0
    output = capsys.readouterr().out
    assert "Chosen: Ulysses 2" in output and "Measured rates" in output
    assert float(row(output, "Rank 1")[2].removesuffix(" TFLOPS")) > 0


def test_the_fast_path_credits_an_int8_decoder_with_int8_attention(plan):
    for model, is_faster in (("default", True), ("bf16", False)):
        exact, fast = (seconds(plan(f"--model {model} --cards 1x24@165 {flag}"), "Decoding") for flag in ("", "--fast"))
        assert (fast < exact) == is_faster


def test_a_continuation_adds_the_tokens_of_its_overlap(plan, tmp_path):
    video = media.write_media(tmp_path / "before.mp4", np.zeros((24, 64, 96, 3), np.uint8))
    size = f"{PAIR} --width 96 --height 64 --frames 56"
    plain, continued = (
        re.search(r"(\d+) tokens, of", text)[1] for text in (plan(size), plan(size, "--continuation", video))
    )
    assert int(continued) - int(plain) == 7 * 2 * 3 + 2 * 37
