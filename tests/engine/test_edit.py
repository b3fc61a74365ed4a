"""Edits, guidance and stills through `generate` and `image`. tests/comfyui/test_edit.py compares with ComfyUI."""

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3_core import H3, CacheConfig, H3Error, Keyframe, Latents, Reference
from h3_core.geometry import ClipShape
from h3_core.sampling.upscale import resize_latents
from support import difference, reference, runs
from support.media import tone, write_media

SMALL = {"width": 96, "height": 64, "frames": 22, "steps": 2}
FRAMES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (22, 64, 96, 3), np.uint8))
SOUND = torch.stack([tone(32_000, 22 / 24), tone(32_000, 22 / 24, 313)])


@pytest.fixture(scope="module")
def h3(pools, checkpoint):
    return runs.on(pools(2), checkpoint)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("source") / "take 1.mov", FRAMES, sound=SOUND, rate=32_000)


@pytest.fixture(scope="module")
def encoded(h3):
    return Latents(h3.encode_video(FRAMES), h3.encode_audio(SOUND))


def sampled(h3, prompt="Cats", **settings):
    return h3.run(h3.check(prompt, **settings))[0]


def test_a_restyle_starts_from_the_source_noised_to_the_schedules_last_part(h3, pipeline, video, encoded):
    """One step at a denoise of 0.25 is the last of four, whose sigmas are 0.8 and 0.5 at shifts 12 and 3."""
    generator = torch.Generator().manual_seed(7)
    noise, sigmas = [torch.randn(x.shape, generator=generator) for x in encoded], (0.8, 0.5)
    x = [clean.lerp(own, sigma) for clean, own, sigma in zip(encoded, noise, sigmas, strict=True)]
    _, velocity = reference.at_row_times(pipeline, x, sigmas, (1.0 + torch.zeros(42), 1.0 + torch.zeros(74)))
    expected = tuple(own + sigma * v for own, sigma, v in zip(x, sigmas, velocity, strict=True))
    assert difference(sampled(h3, source=video, denoise=0.25, steps=1, seed=7), expected) < 2e-4


def test_a_mask_keeps_the_rest_of_the_picture_and_the_sources_sound_can_be_kept_too(h3, video, encoded):
    mask = torch.zeros(64, 96)
    mask[:, :40] = 1
    clip = h3.generate("Cats", source=video, mask=mask, soundtrack="source", steps=2)
    assert difference((clip.latents.video[..., 3:], clip.latents.audio), (encoded.video[..., 3:], encoded.audio)) < 1e-5
    assert (clip.latents.video - encoded.video)[..., :3].abs().amax(dim=(0, 1)).min() > 0.1
    assert clip.audio[:, : SOUND.shape[1]].equal(SOUND) and clip.report["warnings"] == []


def test_a_mask_of_zero_gives_the_kept_picture_a_new_sound(h3, video, encoded):
    latents = sampled(h3, source=video, mask=0, steps=2)
    assert difference(latents.video, encoded.video) < 1e-5 and difference(latents.audio, encoded.audio) > 0.5


def test_a_soundtrack_steers_the_picture_and_reaches_the_file_sample_for_sample(h3, tmp_path):
    speech = (torch.stack([tone(48_000, 22 / 24, 19_000), tone(48_000, 22 / 24)]) * 2**15).round() / 2**15
    path = write_media(tmp_path / "speech.wav", sound=speech)
    clip = h3.generate("Cats", **SMALL, soundtrack=path, output=tmp_path / "lips.mkv")
    with av.open(str(tmp_path / "lips.mkv")) as file:
        to_float = av.AudioResampler("fltp")
        pieces = [piece for frame in file.decode(audio=0) for piece in to_float.resample(frame)]
    assert pieces[0].sample_rate == 48_000  # 19 kHz would not survive the model's own rate
    assert np.array_equal(np.concatenate([piece.to_ndarray() for piece in pieces], axis=1), speech)
    assert difference(clip.latents.audio, h3.encode_audio(clip.audio)) < 1e-5
    assert difference(clip.latents.video, sampled(h3, **SMALL, soundtrack=SOUND).video) > 0.01
    again = h3.generate("Dogs", source=clip, denoise=0.5, steps=1, soundtrack="source")
    assert again.soundtrack.waveform.equal(speech) and difference(again.latents.audio, clip.latents.audio) < 1e-5


def test_a_draft_is_refined_from_its_enlarged_frames_with_its_keyframe_at_the_new_size(h3):
    picture = Image.fromarray(FRAMES[0, :, :64].numpy())
    draft = h3.generate("Cats", short_edge=32, frames=22, steps=1, conditions=[Keyframe(picture)])
    job = h3.check("Cats", source=draft, short_edge=64, denoise=0.4, steps=1, conditions=[Keyframe(picture)])
    frames = (Image.fromarray((frame * 255).round().byte().numpy()) for frame in draft.video)
    enlarged = torch.from_numpy(np.stack([frame.resize((64, 64), Image.Resampling.LANCZOS) for frame in frames]))
    expected = h3.encode_video(enlarged), draft.latents.audio
    assert difference(h3.encode_source(job.inputs).latents, expected) < 1e-5
    assert difference(h3.resize(draft.latents, 64, 64), expected) < 1e-5
    assert np.array_equal(job.inputs.keyframes[0], picture)
    assert ClipShape.of(h3.run(job)[0]) == ClipShape(64, 64, 22)


def test_keyframes_that_are_only_latents_follow_a_new_size_too(h3):
    small = h3.encode("Cats", {0: FRAMES[0]})
    decoded = Image.fromarray((h3.decode_video(small.keyframes[0].video)[0] * 255).round().byte().numpy())
    enlarged = torch.from_numpy(np.array(decoded.resize((192, 128), Image.Resampling.LANCZOS)))
    large = h3.resize_keyframes(small, ClipShape(192, 128, 22))
    assert difference(large.keyframes[0].video, h3.encode_video(enlarged[None])) < 1e-5 and large.text is small.text
    assert h3.resize_keyframes(small, ClipShape(96, 64, 22)).keyframes[0] is small.keyframes[0]


def test_interpolated_latents_keep_each_thing_in_its_place_and_crop_to_another_aspect_ratio():
    across = (torch.arange(16) + 0.5).expand(1, 24, 2, 8, 16)  # each latent holds the position of its centre
    latents = Latents(across, torch.randn(1, 32, 2, 8))
    square = resize_latents(latents, 256, 256)
    assert difference(square.video[0, 0, 0, 0, 3:-3], 4 + (torch.arange(3, 13) + 0.5) / 2) < 0.06
    assert square.audio is latents.audio
    with pytest.raises(H3Error, match="width is 100"):
        resize_latents(latents, 100, 64)


def test_own_latents_are_lengthened_by_holding_their_last_frame_in_silence(h3, encoded):
    source = h3.encode_source(h3.check("Cats", source=encoded, frames=39, denoise=0.5).inputs).latents
    frames = (h3.decode_video(encoded.video) * 255).round().byte()
    assert difference(source.video, h3.encode_video(torch.cat((frames, frames[-1:].expand(17, -1, -1, -1))))) < 1e-5
    silence = h3.encode_audio(torch.zeros(2, 65 * 800))
    assert difference(source.audio, torch.cat((encoded.audio, silence[..., 37:]), dim=3)) == 0


def test_guidance_extrapolates_from_the_negative_prompts_prediction_with_the_same_keyframe(h3, pipeline):
    generator, picture = torch.Generator().manual_seed(0), Image.fromarray(FRAMES[0].numpy())
    noise = tuple(torch.randn(size, generator=generator) for size in ((1, 24, 7, 4, 6), (1, 32, 2, 37)))
    wanted, unwanted = (
        reference.generate(pipeline, prompt, noise, 1, 96, 64, 22, image=picture)[0] for prompt in ("Cats", "Blur")
    )
    settings = SMALL | {"steps": 1, "noise": noise, "conditions": [Keyframe(picture)], "negative_prompt": "Blur"}
    expected = tuple(no + 3 * (yes - no) for yes, no in zip(wanted, unwanted, strict=True))
    assert difference(sampled(h3, **settings, cfg=3), expected) < 2e-3
    assert difference(wanted, expected) > 0.02


def test_guidance_costs_a_second_forward_only_when_it_counts_and_each_prompt_has_its_own_cache(h3):
    settings = SMALL | {"steps": 4, "cache": CacheConfig(mask="1101")}
    plain, report = h3.run(h3.check("Cats", **settings, negative_prompt="Blur"))
    assert report["forwards"] == 4 and any("no effect at a cfg of 1" in warning for warning in report["warnings"])
    only_negative, report = h3.run(h3.check("Dogs", **settings, negative_prompt="Cats", cfg=0))
    assert report["forwards"] == 8 and report["cached_steps"] == [2] and difference(only_negative, plain) < 1e-5
    assert difference(sampled(h3, **settings, negative_prompt="Cats", cfg=4), plain) < 1e-5


def test_a_keyframe_with_only_a_voice_runs_with_a_warning(h3):
    (low, report), (high, _) = (
        h3.run(
            h3.check("<Audio 1>", **SMALL, conditions=[Keyframe(FRAMES[0]), Reference.audio(tone(32_000, 0.5, hertz))])
        )
        for hertz in (200, 900)
    )
    assert difference(low, high) > 0.01 and any("sound as the only reference" in text for text in report["warnings"])


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"source": FRAMES}, "nothing of the source is kept"),
        ({"source": FRAMES, "denoise": 0.5}, "starts from silence"),
        ({"source": FRAMES, "mask": 0, "soundtrack": SOUND}, "nothing will change"),
        ({"source": FRAMES[:20], "mask": 0}, "last frame is held"),
    ],
)
def test_an_edit_that_cannot_do_what_it_seems_to_gets_a_warning(h3, settings, warning):
    [only] = h3.check("Cats", **settings).sampling.warnings()
    assert warning in only


def test_a_still_is_one_frame_of_any_multiple_of_16_and_can_be_inpainted(h3, tmp_path):
    still = h3.image("A cat", width=80, height=48, steps=2, output=tmp_path / "cat.png")
    assert [x.shape for x in still.latents] == [(1, 24, 1, 3, 5), (1, 32, 2, 2)] and still.video.shape == (1, 48, 80, 3)
    with Image.open(tmp_path / "cat.png") as saved:
        pixels = torch.from_numpy(np.array(saved))
    assert difference(pixels / 255, still.video[0]) < 0.51 / 255 and [x.name for x in tmp_path.iterdir()] == ["cat.png"]
    mask = torch.zeros(48, 80)
    mask[:, 64:] = 1  # the odd column of latents, whose patch is half padding
    changed = h3.image("A dog", source=tmp_path / "cat.png", mask=mask, steps=2).latents.video - h3.encode_video(
        pixels[None]
    )
    assert changed[..., :4].abs().max() < 1e-5 and changed[..., 4].abs().max() > 0.1
    assert h3.check("A cat", frames=1).shape.frames == 5


def test_embeddings_are_found_in_the_folder_given_to_load_and_a_changed_file_is_encoded_again(
    pools, diffusers_folder, tmp_path
):
    with H3.load(diffusers_folder, devices="cpu", embeddings=tmp_path) as loaded:
        h3 = H3(loaded.checkpoint, pools(2), loaded.execution, False, loaded.embeddings)
    lengths = []
    for vectors in (3, 5):
        save_file({"qwen3vl_32b": torch.randn(vectors, 48)}, tmp_path / "style.safetensors")
        lengths.append(len(h3.encode("embedding:style", {}).text))
    assert lengths == [3, 5]
    with pytest.raises(H3Error, match="embedding:stile"):
        h3.check("Cats", negative_prompt="embedding:stile", cfg=2)
    with pytest.raises(H3Error, match="no folder"):
        H3.load(diffusers_folder, devices="cpu", embeddings=tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("generate", {"denoise": 0.5}, "no source"),
        ("generate", {"source": FRAMES, "denoise": 1.5}, "denoise is 1.5"),
        ("generate", {"source": FRAMES, "mask": torch.ones(7, 9)}, "mask is 9x7"),
        ("generate", {"cfg": -1}, "cfg is -1"),
        ("generate", {"cfg": 2, "negative_prompt": ["a"]}, "negative_prompt is"),
        ("generate", {"save_latents": "latents.pt"}, "ends in .safetensors"),
        ("generate", {"resume": "clip.mp4"}, "ends in .safetensors"),
        ("image", {"seconds": 2}, "A still has no seconds"),
        ("image", {"stepz": 2}, "no setting called 'stepz'"),
    ],
)
def test_a_bad_setting_is_refused_before_a_worker_starts(diffusers_folder, no_workers, method, settings, message):
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match=message):
        getattr(h3, method)("Cats", **settings)


def test_a_still_is_not_saved_in_a_format_without_a_picture(pools, checkpoint, no_workers, tmp_path):
    with pytest.raises(H3Error, match=r"only sound.*Save it as \.png"):
        runs.on(pools(1), checkpoint).image("Cats", width=64, height=64, output=tmp_path / "cats.wav")
