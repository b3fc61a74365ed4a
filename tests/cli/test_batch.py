import base64
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from h3_core import H3, H3Error, cli
from h3_core.cli.app import build_parser
from h3_core.cli.batch.runner import Runner
from h3_core.cli.batch.seeds import read_seeds
from h3_core.engine.batch_plan import BatchPlan
from h3_core.errors import OutOfMemoryError
from h3_core.media.tags import read_tag
from support import ROOT
from support.media import read_mp4, tone, write_media

TINY = ["--model", "demo", "--width", "32", "--height", "32", "--frames", "5", "--steps", "1"]


def write_jobs(folder, *lines):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (folder / "jobs.txt").write_text(text, encoding="utf-8")
    return folder / "jobs.txt"


def clips(folder):
    """The files in a folder, by the prompt and the seed in their recipes."""
    settings = {path: read_tag(path)["settings"] for path in folder.glob("*.mp4")}
    return {(given["prompt"], given["seed"]): path for path, given in settings.items()}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.mp4")}


@pytest.fixture
def planned(tmp_path, monkeypatch, no_workers):
    """Returns the settings of each clip that a jobs file asks for, without making any."""

    def plan(*lines, flags=("--model", "demo")):
        orders = []

        def take_orders(runner, h3):
            orders.extend(runner.waiting)
            runner.waiting.clear()

        monkeypatch.setattr(Runner, "run_in_turn", take_orders)
        words = ["batch", str(write_jobs(tmp_path, *lines)), "--output", str(tmp_path / "out"), "--devices", "cpu"]
        arguments = build_parser().parse_args([*words, *flags])
        arguments.command.run(arguments)
        return [order.recipe["settings"] for order in orders]

    return plan


def test_a_batch_that_is_killed_and_run_again_makes_each_clip_once(command, tmp_path):
    jobs = write_jobs(tmp_path, "A cat", "# not this", {"prompt": "猫/../x", "seeds": "7-8"}, "A dog", "A cat")
    words = ["batch", jobs, *TINY, "--steps", "20", "--seeds", "1,2", "--devices", "cpu", "--output", tmp_path / "out"]
    with subprocess.Popen([sys.executable, "-m", "h3_core", *words], cwd=ROOT, stdout=-1, stderr=-3) as first:
        assert all(first.stdout.readline().startswith(b"Saved") for _ in range(2))
        first.kill()
    before = stamps(tmp_path / "out")
    code, out, _ = command(*words)
    assert code == 0 and out.endswith(f"{6 - len(before)} made, {len(before)} finished earlier, 0 failed.\n")
    assert 2 <= len(before) < 6 and before.items() < stamps(tmp_path / "out").items()
    made = clips(tmp_path / "out")
    assert made.keys() == {("A cat", 1), ("A cat", 2), ("猫/../x", 7), ("猫/../x", 8), ("A dog", 1), ("A dog", 2)}
    assert made["A dog", 2].name.startswith("a-dog_seed2_") and not list((tmp_path / "out").glob("*.safetensors"))

    # Lines may be reordered, and a line that changes makes a new file beside the old one.
    before = stamps(tmp_path / "out")
    write_jobs(tmp_path, "A dog", {"prompt": "A cat", "seed": 1, "steps": 1}, "A cat")
    assert command(*words)[1].endswith("1 made, 4 finished earlier, 0 failed.\n")
    assert before.items() < stamps(tmp_path / "out").items()


def test_a_failed_job_is_listed_at_the_end_and_a_different_clip_is_never_overwritten(command, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    command("batch", write_jobs(tmp_path, {"prompt": "Old", "output": "taken"}), *TINY, "--output", folder)
    (folder / "mine.mp4").write_text("not a clip of ours")
    Image.new("RGB", (32, 32)).save(picture := tmp_path / "first.png")
    before = stamps(folder)
    jobs = write_jobs(
        tmp_path,
        "First",
        {"prompt": "Its picture goes", "conditions": [{"keyframe": "first.png"}]},
        {"prompt": "New", "output": "taken.mp4"},
        {"prompt": "New", "output": "mine.mp4"},
        {"prompt": "Last", "output": "scene/{seed}.webm", "seed": [4, 5], "quality": "low"},
    )
    finish = H3.finish
    monkeypatch.setattr(H3, "finish", lambda *arguments: picture.unlink(missing_ok=True) or finish(*arguments))
    code, out, errors = command("batch", jobs, *TINY, "--output", folder)
    assert code == 1 and out.endswith("3 made, 0 finished earlier, 3 failed.\n")
    listed = errors.splitlines()[-3:]
    assert "line 2, seed 0" in listed[0] and "first.png" in listed[0]
    assert "line 3, seed 0" in listed[1] and "taken.mp4 exists" in listed[1] and "mine.mp4 exists" in listed[2]
    assert before.items() < stamps(folder).items() and read_tag(folder / "scene/5.webm")["saved_as"]["quality"] == "low"


def test_one_clip_on_each_card_gives_the_same_clips_and_leaves_what_is_too_large_to_the_whole_pool(
    command, pools, tmp_path, monkeypatch
):
    jobs = write_jobs(tmp_path, "One", "Two", "Too large", "Four")
    command("batch", jobs, *TINY, "--output", tmp_path / "whole")
    ran_on, both_running, run = {}, threading.Barrier(2, timeout=120), H3.run

    def watched(h3, job, **options):
        if job.prompt in ("One", "Two"):
            both_running.wait()
        if job.prompt == "Too large" and len(h3.pool.devices) == 1:
            raise OutOfMemoryError("Rank 0 ran out of memory.")
        latents, report = run(h3, job, **options)
        ran_on[job.prompt] = tuple(report["worker_pids"])
        return latents, report

    monkeypatch.setattr(H3, "run", watched)
    words = ["batch", jobs, *TINY, "--devices", "cpu,cpu", "--per-card", "--output", tmp_path / "cards"]
    assert cli.main([str(word) for word in words]) == 0
    assert [len(ran_on[prompt]) for prompt in ("One", "Two", "Four", "Too large")] == [1, 1, 1, 2]
    assert ran_on["One"] != ran_on["Two"] and len(clips(tmp_path / "cards")) == 4
    for path in clips(tmp_path / "whole").values():
        (frames, sound, _), (expected, expected_sound, _) = read_mp4(tmp_path / "cards" / path.name), read_mp4(path)
        assert (frames - expected).abs().mean() < 0.02 and (sound - expected_sound).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("flags", "planner_says", "cards"),
    [
        ("", True, 2),
        ("", False, 0),
        ("", None, 0),
        ("--per-card", False, 2),
        ("--no-per-card", True, 0),
        ("--ulysses 2", True, 0),
    ],
)
def test_the_planner_decides_by_the_largest_job_unless_a_flag_does(planned, monkeypatch, flags, planner_says, cards):
    budgets = []

    def plan_batch(pool, execution, sampling, inputs, clips):
        assert (inputs.shape.frames, clips) == (22, 3)
        if planner_says is None:
            raise H3Error("The clip does not fit.")
        return BatchPlan(planner_says, "It was measured.")

    monkeypatch.setattr("h3_core.cli.batch.command.plan_batch", plan_batch)
    monkeypatch.setattr(
        Runner, "run_side_by_side", lambda runner, h3s: budgets.extend(h3.execution.memory for h3 in h3s)
    )
    pool = ["--devices", "cpu,cpu", "--memory", "1GiB,2GiB", *flags.split()]
    planned("a", {"prompt": "b", "frames": 22}, "c", flags=[*TINY, *pool])
    assert budgets == [(2**30,), (2**31,)][:cards]


def test_every_bad_line_is_named_before_any_worker_starts(planned):
    problems = {
        '{"prompt": "Unclosed"': "not valid JSON",
        '{"prompt": "a", "stpes": 3}': "Did you mean steps",
        '{"seed": 1}': "prompt is missing",
        '{"prompt": "a", "seeds": "9-1"}': "rising ranges",
        '{"prompt": "a", "loras": ["absent.safetensors"]}': "absent.safetensors",
        '{"prompt": "a", "conditions": [{"keyframe": 3}]}': "picture",
        '{"prompt": "a", "output": "../escape.mp4"}': "outside the batch's folder",
        '{"prompt": "a", "output": "same.mp4", "seeds": "1-2"}': "Put {seed} in the name",
        '{"prompt": "b", "output": "TAKEN.mp4"}': "Line 1 also saves to",
        '{"prompt": "a", "quality": "lossless"}': "MP4 has no quality lossless",
        '{"prompt": "a", "task": "fl2va"}': "takes keyframes",
        '{"prompt": "a", "steps": 2, "num_inference_steps": 3}': "are the same setting",
        '{"prompt": "a", "seed": [1, 2], "num_outputs_per_prompt": 3}': "there are 2 seeds",
        '{"prompt": "a", "conditions": [{"type": "image", "role": "keyframe", "uri": "a.png"}]}': "needs a frame_index",
    }
    for uri, message in {
        "http://127.0.0.1/a": "fetched",
        "file://127.0.0.1/a": "fetched",
        "data:;base64,?": "broken",
    }.items():
        condition = {"type": "image", "role": "reference", "uri": uri}
        problems[json.dumps({"prompt": "a", "conditions": [condition]})] = message
    with pytest.raises(H3Error) as refusal:
        planned({"prompt": "a", "output": "taken.mp4"}, *problems)
    reported = str(refusal.value).splitlines()
    for line, (said, expected) in enumerate(zip(reported, problems.values(), strict=True), 2):
        assert f"jobs.txt, line {line}: " in said and expected in said


def test_a_lines_settings_replace_the_flags_and_its_conditions_add_to_theirs(planned, tmp_path):
    for name in ("all.png", "own.png"):
        Image.effect_noise((32, 32), 50).save(tmp_path / name)
    own = {"prompt": "b", "short_edge": 64, "aspect_ratio": "1:1", "seconds": 1, "sigmas": [1, 0], "cache": "spectrum"}
    flags = [*TINY, "--seed", "3", "--reference-image", str(tmp_path / "all.png")]
    plain, changed = planned("a", own | {"conditions": [{"reference_image": "own.png"}]}, flags=flags)
    assert [plain[name] for name in ("width", "frames", "steps", "seed")] == [32, 5, 1, 3]
    assert [changed.get(name) for name in ("width", "frames", "steps", "seed")] == [64, 39, None, 3]
    assert [Path(item["reference_image"]).name for item in changed["conditions"]] == ["all.png", "own.png"]
    assert changed["cache"]["method"] == "spectrum"


def test_a_request_for_sglang_means_what_it_does_there(planned, tmp_path):
    Image.effect_noise((64, 128), 50).save(picture := tmp_path / "a b.png")
    write_media(tmp_path / "voice.wav", sound=tone(48_000, 2.0)[None])
    data = "data:image/png;base64," + base64.urlsafe_b64encode(picture.read_bytes()).decode().rstrip("=")
    target = {"short_edge": 64, "aspect_ratio": "auto"}

    def condition(uri, kind="image", **keyframe):
        return {"type": kind, "uri": uri, "role": "keyframe" if keyframe else "reference", **keyframe}

    text = {"model": "MiniMaxAI/MiniMax-H3", "prompt": "a", "task": "t2va", "seconds": 5, "conditions": []}
    text |= {"target": target | {"duration_seconds": 4.5}, "num_outputs_per_prompt": 2, "seed": 10}
    text |= {"num_inference_steps": 3, "flow_shift": 7.0, "audio_flow_shift": 2.0}
    ends = {"prompt": "b", "task": "fl2va", "seconds": 1, "target": target, "seed": [8, 3], "n": 2}
    ends["conditions"] = [condition(picture.as_uri(), frame_index=0), condition(data, frame_index=-1)]
    voice = {"prompt": "c", "task": "ref2va", "target": target}
    voice["conditions"] = [condition("a b.png", frame_index=0), condition(data), condition("voice.wav", "audio")]
    first, second, keyframed, again, spoken = planned(json.dumps(text, indent=2), ends, voice)

    size = {"width": 128, "height": 64, "frames": 124}  # 16:9, and 108 frames rounded up
    assert first == {"prompt": "a", "seed": 10, **size, "steps": 3, "video_shift": 7.0, "audio_shift": 2.0}
    assert second == first | {"seed": 11} and (keyframed["seed"], again["seed"]) == (8, 3)
    assert (keyframed["width"], keyframed["height"], keyframed["frames"]) == (64, 128, 39)
    assert [item["frame"] for item in keyframed["conditions"]] == [0, -1]
    assert {Path(item["keyframe"]).expanduser().read_bytes() for item in keyframed["conditions"]} == {
        picture.read_bytes()
    }
    # For ref2va, auto is 16:9 whatever the keyframe's shape, and the one sound gives the length.
    assert (spoken["width"], spoken["height"], spoken["frames"]) == (128, 64, 56)
    assert [next(iter(item)) for item in spoken["conditions"]] == ["keyframe", "reference_image", "reference_audio"]


def test_seeds_are_numbers_lists_and_ranges():
    assert [read_seeds(given) for given in (3, [5, 1], "1-3, 9", " 7 – 8")] == [[3], [5, 1], [1, 2, 3, 9], [7, 8]]
    for bad in ("", "1,000", "1..4", "-1", "1-99999999999", 1.5, [], True):
        with pytest.raises(H3Error, match="seed"):
            read_seeds(bad)
