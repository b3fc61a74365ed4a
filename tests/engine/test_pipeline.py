"""The whole pipeline against diffusers, in float32, with the same noise."""

import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import H3, H3Error, Keyframe
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from support import comfyui_path, difference, reference, runs
from support.workers import alive, pids

DIALOGUE = "A cat turns and says <d>[English] Good evening. 你好!</d> while brass plays."
SMALL = {"width": 96, "height": 64, "frames": 22}


def noise_for(width, height, frames):
    generator = torch.Generator().manual_seed(5)
    sizes = (1, 24, (frames - 5) // 17 * 5 + 2, height // 16, width // 16), (1, 32, 2, round(frames / 24 * 40))
    return tuple(torch.randn(size, generator=generator) for size in sizes)


def picture(width, height, seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def assert_matches(clip, expected, tolerance):
    latents, video, audio = expected
    assert video.std() > 0.05 and audio.std() > 0.02 and (audio.abs() < 1).float().mean() > 0.9, "a weak reference"
    assert difference(clip.latents, latents) < tolerance
    assert difference(clip.video, video) < tolerance
    assert difference(clip.audio, audio) < tolerance


def check(h3, pipeline, size, tolerance, steps=3, **keyframes):
    noise = noise_for(**size)
    frames = {"image": 0, "last_image": -1}
    conditions = [Keyframe(image, frames[name]) for name, image in keyframes.items()]
    clip = h3.generate(DIALOGUE, **size, steps=steps, noise=noise, conditions=conditions)
    assert_matches(clip, reference.generate(pipeline, DIALOGUE, noise, steps, **size, **keyframes), tolerance)
    return clip


@pytest.mark.parametrize("ranks", [1, 2])
def test_text_matches_diffusers_over_several_tiles_and_chunks(pools, pipeline, checkpoint, ranks):
    clip = check(runs.on(pools(ranks), checkpoint), pipeline, {"width": 480, "height": 288, "frames": 39}, 2e-4)
    assert clip.video.shape == (39, 288, 480, 3) and clip.audio.shape == (2, 65 * 800)


@pytest.mark.parametrize("which", [["image"], ["last_image"], ["image", "last_image"], ["last_image", "image"]])
def test_keyframes_match_diffusers(pools, pipeline, checkpoint, which):
    pictures = {"image": picture(150, 70, 1), "last_image": picture(61, 83, 2)}
    check(runs.on(pools(2), checkpoint), pipeline, SMALL, 2e-3, **{name: pictures[name] for name in which})


def test_a_keyframe_of_several_tiles_matches_diffusers(pools, pipeline, checkpoint):
    size = {"width": 288, "height": 320, "frames": 22}
    check(runs.on(pools(2), checkpoint), pipeline, size, 2e-3, steps=2, image=picture(288, 320, 3))


def test_the_official_folder_matches_diffusers(pools, pipeline, official_folder):
    h3 = runs.on(pools(2), open_checkpoint(official_folder, {}))
    check(h3, pipeline, SMALL, 2e-4)
    check(h3, pipeline, SMALL, 2e-3, image=picture(96, 64, 1))


def test_single_files_with_comfyuis_tokenizer_match_diffusers(pools, pipeline, single_files):
    parts = {part: single_files[part.value] for part in Part if part is not Part.DIT}
    tokenizer = comfyui_path() / "comfy" / "text_encoders" / "qwen25_tokenizer"
    h3 = runs.on(pools(2), open_checkpoint(single_files["model"], parts, tokenizer))
    check(h3, pipeline, SMALL, 2e-4)
    check(h3, pipeline, SMALL, 2e-3, image=picture(96, 64, 1))


def test_every_setting_in_the_config_files_is_honoured(pools, tmp_path):
    pipeline = reference.build(tmp_path, unusual=True)
    h3 = runs.on(pools(2), open_checkpoint(tmp_path, {}))
    check(h3, pipeline, SMALL, 2e-4)
    check(h3, pipeline, SMALL, 2e-3, image=picture(96, 64, 1))


def test_both_shifts_match_diffusers(pools, pipeline, checkpoint, monkeypatch):
    monkeypatch.setattr(pipeline.scheduler, "_shift", 4.0)
    monkeypatch.setattr(pipeline.audio_scheduler, "_shift", 6.5)
    noise = noise_for(**SMALL)
    clip = runs.on(pools(1), checkpoint).generate("Rain", **SMALL, steps=4, noise=noise, video_shift=4, audio_shift=6.5)
    assert_matches(clip, reference.generate(pipeline, "Rain", noise, 4, **SMALL), 2e-4)


def test_load_and_generate_are_the_whole_job(pipeline, diffusers_folder):
    noise, seen = noise_for(**SMALL), []
    kept = tuple(x.clone() for x in noise)

    def on_step(index, latents):
        seen.append((index, tuple(x.clone() for x in latents)))
        latents[0].zero_()  # must not reach the run

    with H3.load(diffusers_folder, devices="cpu,cpu", dtype="float32") as h3:
        clip = h3.generate(DIALOGUE, **SMALL, steps=3, noise=noise, on_step=on_step)
        again = h3.generate("Another prompt", aspect_ratio="1:1", short_edge=64, seconds=0.2, steps=1)
    assert_matches(clip, reference.generate(pipeline, DIALOGUE, noise, 3, **SMALL), 2e-4)
    assert difference(noise, kept) == 0
    assert [index for index, _ in seen] == [0, 1, 2] and difference(seen[-1][1], clip.latents) == 0
    assert again.video.shape == (5, 64, 64, 3)
    assert (clip.report["forwards"], clip.report["cached_steps"], clip.report["layout"]["ulysses"]) == (3, [], 2)
    assert list(clip.report["seconds"]) == ["start", "encode", "load", "sample", "decode"]
    assert again.report["worker_pids"] == clip.report["worker_pids"] and len(set(clip.report["worker_pids"])) == 2
    assert not any(map(alive, clip.report["worker_pids"]))
    with pytest.raises(H3Error, match="closed"):
        h3.generate("Too late", **SMALL)


def test_a_seed_gives_one_clip_and_another_seed_another(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint)
    first, other, second = (h3.generate("", **SMALL, steps=2, seed=seed) for seed in (2**64 - 1, 1, 2**64 - 1))
    assert difference(first.video, second.video) == 0 and difference(first.latents, other.latents) > 1


def test_a_recent_prompt_is_not_encoded_again(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint)
    black, white = ({0: torch.full((64, 96, 3), value, dtype=torch.uint8)} for value in (0, 255))
    first = h3.encode("A", black)
    assert h3.encode("A", white) is not first and h3.encode("B", black) is not first
    assert h3.encode("A", {0: black[0].clone()}) is first
    for index in range(8):
        h3.encode(str(index), {})
    assert h3.encode("A", black) is not first


def test_bfloat16_stays_as_close_to_float32_as_diffusers_does(
    pools, pipeline, checkpoint, diffusers_folder, monkeypatch
):
    noise = noise_for(**SMALL)
    exact = reference.generate(pipeline, DIALOGUE, noise, 3, **SMALL)[0]
    for name in ("transformer", "text_encoder"):
        rounded = type(getattr(pipeline, name)).from_pretrained(diffusers_folder / name, torch_dtype=torch.bfloat16)
        monkeypatch.setitem(vars(pipeline), name, rounded)
    theirs = reference.generate(pipeline, DIALOGUE, noise, 3, **SMALL)[0]
    ours = runs.on(pools(2), checkpoint, dtype="bfloat16").generate(DIALOGUE, **SMALL, steps=3, noise=noise).latents
    for own, their, truth in zip(ours, theirs, exact, strict=True):
        assert 1e-4 < (own - truth).norm() < 1.5 * (their - truth).norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0, "height": 64}, "width is 0"),
        ({"width": 64}, "Only one of width and height"),
        ({"width": 8192, "height": 8192, "frames": 362}, "too large"),
        ({"steps": 0}, "steps is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"sampler": "heun"}, "euler, res_multistep"),
        ({"video_shift": 0}, "video_shift is 0"),
        ({"sigmas": [0, 1]}, "fall strictly"),
        ({"noise": (torch.zeros(1), torch.zeros(1))}, r"shaped \[1, 24, 37, 48, 84\]"),
        ({"conditions": [Keyframe(torch.zeros(8, 8, 3), 124)]}, "has 124 frames"),
        ({"conditions": [Keyframe("nowhere.png")]}, "nowhere.png"),
        ({"conditions": ["a.png"]}, "list of Keyframe"),
        ({"prompt": ["a", "b"]}, "one string"),
        ({"prompt": "a <|image_pad|>"}, "stands for pixels"),
        ({"prompt": "a" * 100_001}, "Shorten"),
    ],
)
def test_a_bad_request_is_refused_before_a_worker_starts(checkpoint, diffusers_folder, no_workers, options, message):
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match=message):
        h3.generate(**{"prompt": "A cat"} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "gpu0"}, "not a device"),
        ({"devices": ""}, "not a device"),
        ({"devices": "cuda:99"}, "--cuda-device all"),
        ({"ulysses": 3}, "must equal the device count"),
        ({"ulysses": 0}, "ulysses is 0"),
        ({"devices": ["cpu"] * 9, "ulysses": 9}, "8 attention heads"),
        ({"shares": "1,2,3"}, "3 numbers for 2"),
        ({"shares": [1, 0]}, "above 0"),
        ({"shares": "half"}, "one number per device"),
        ({"attention": "laser"}, "does not run on CPU"),
        ({"attention": "magic"}, "auto, sdpa, fa, laser, sage"),
        ({"dtype": "float16"}, "overflows"),
        ({"transport": "nccl"}, "cannot serve cpu"),
        ({"variant": "i2v"}, "fl2va, ref2va"),
        ({"qkv_layout": "stacked"}, "does not apply"),
        ({"listen": "127.0.0.1:29600"}, "Add one 'remote'"),
        ({"devices": "cpu,remote", "listen": "127.0.0.1:29600"}, "shared secret"),
        ({"devices": "cpu,remote", "listen": "0.0.0.0:29600", "secret": "s" * 16}, "own IPv4 address"),
    ],
)
def test_a_bad_setting_is_refused_by_load(checkpoint, diffusers_folder, no_workers, options, message):
    with pytest.raises(H3Error, match=message):
        H3.load(diffusers_folder, **{"devices": "cpu,cpu"} | options)


@pytest.mark.parametrize(("given", "message"), [([], "Set text_encoder"), (["text_encoder"], "no tokenizer")])
def test_a_missing_part_is_named_before_a_worker_starts(single_files, no_workers, given, message):
    h3 = H3.load(single_files["model"], devices="cpu", **{name: single_files[name] for name in given})
    with pytest.raises(H3Error, match=message):
        h3.generate("A cat")


def test_nan_is_an_error_and_leaves_the_pool_usable(pools, checkpoint):
    h3, before = runs.on(pools(2), checkpoint), pids(pools(2))
    noise = noise_for(**SMALL)
    noise[0][0, 0, 0, 0, 0] = float("nan")
    with pytest.raises(H3Error, match="NaN"):
        runs.sample(h3, noise=noise)
    assert runs.sample(h3)[1]["worker_pids"] == before


def test_a_long_prompt_in_many_scripts_matches_diffusers_and_an_empty_one_runs(pools, pipeline, checkpoint):
    prompt = "猫が歩く。 قطة تمشي. बिल्ली चलती है। Кошка идёт 🐈‍⬛ e\u0301\r\n\t\x00" * 12
    h3, noise = runs.on(pools(1), checkpoint), noise_for(**SMALL)
    clip = h3.generate(prompt, **SMALL, steps=1, noise=noise)
    assert_matches(clip, reference.generate(pipeline, prompt, noise, 1, **SMALL), 2e-4)
    assert clip.report["tokens"] > 500 and h3.generate("", **SMALL, steps=1).report["tokens"] == 1 + 74 + 42
