"""Continuing a clip, against diffusers' transformer with the guide's rows added by hand.

tests/comfyui/test_edit.py compares with ComfyUI's Add Guide, where the host has that node.
"""

import copy

import numpy as np
import pytest
import torch
from einops import rearrange

from h3_core import H3, Continuation, H3Error, Keyframe, Latents, Reference
from support import difference, reference, runs
from support.media import tone, write_media


def latents(frames, seed=0, width=96, height=64):
    generator = torch.Generator().manual_seed(seed)
    sizes = (1, 24, (frames - 5) // 17 * 5 + 2, height // 16, width // 16), (1, 32, 2, round(frames * 5 / 3))
    return Latents(*(torch.randn(size, generator=generator) for size in sizes))


def one_step_with_guide(pipeline, noise, guide, seed):
    """A guide is more rows, at the positions of the clip's first rows. Its video has 0.1% noise, its sound none."""
    given = {}
    hook = pipeline.transformer.register_forward_pre_hook(
        lambda _, __, inputs: given.update(copy.deepcopy(inputs)), with_kwargs=True
    )
    try:
        reference.generate(pipeline, "Cats", noise, 1, 96, 64, 56)
    finally:
        hook.remove()
    video = rearrange(guide.video, "1 c t (h p) (w q) -> (t h w) (c p q)", p=2, q=2)
    video = 0.999 * video + 0.001 * torch.randn(video.shape, generator=torch.Generator().manual_seed(seed))
    audio = rearrange(guide.audio, "1 c side t -> (side t) c")
    video_twins = given["video_indices"][: len(video)]
    audio_twins = given["audio_indices"].view(2, -1)[:, : guide.audio.shape[3]].flatten()
    length = len(given["token_tags"])
    rows = torch.cat((torch.arange(length), video_twins, audio_twins))
    times = torch.tensor([0.0] * length + [0.999] * len(video) + [1.0] * len(audio))
    given["timestep"], given["timestep_indices"] = times.unique(return_inverse=True)
    given |= {
        "token_tags": given["token_tags"][rows],
        "position_ids": given["position_ids"][rows],
        "hidden_states": torch.cat((given["hidden_states"], video[None]), dim=1),
        "audio_hidden_states": torch.cat((given["audio_hidden_states"], audio[None]), dim=1),
        "video_indices": torch.cat((given["video_indices"], length + torch.arange(len(video)))),
        "audio_indices": torch.cat((given["audio_indices"], length + len(video) + torch.arange(len(audio)))),
        "return_dict": False,
    }
    with torch.no_grad():
        video_out, audio_out = pipeline.transformer(**given)
    return (
        noise.video
        + rearrange(video_out[:, : -len(video)], "1 (t h w) (c p q) -> 1 c t (h p) (w q)", h=2, w=3, p=2, q=2),
        noise.audio + rearrange(audio_out[:, : -len(audio)], "1 (side t) c -> 1 c side t", side=2),
    )


@pytest.fixture
def h3(pools, checkpoint):
    return runs.on(pools(2), checkpoint)


def guide_of(h3, clip, overlap=22, **options):
    inputs = h3.check("Cats", frames=56, conditions=[Continuation(clip, overlap)], **options).inputs
    [guide] = h3.encode("Cats", inputs.keyframes, inputs.references, inputs.continuation).keyframes
    return guide, inputs


# A clip of 56 frames has 17 latent frames and 93 audio latents. Its last 5, 22 and 39 frames begin at 2.125 s, 1.417 s
# and 0.708 s, which are nearest to the audio latents 85, 57 and 28.
@pytest.mark.parametrize(("overlap", "first_video", "first_audio"), [(5, 15, 85), (22, 10, 57), (39, 5, 28)])
def test_the_last_latents_guide_the_first_frames_and_their_sound(h3, pipeline, overlap, first_video, first_audio):
    earlier, noise = latents(56, seed=1), latents(56, seed=2)
    job = h3.check("Cats", frames=56, steps=1, seed=3, noise=noise, conditions=[Continuation(earlier, overlap)])
    guide = Latents(earlier.video[:, :, first_video:], earlier.audio[..., first_audio:])
    expected = one_step_with_guide(pipeline, noise, guide, seed=3)
    assert difference(h3.run(job)[0], expected) < 2e-4
    assert (
        difference(h3.run(h3.check("Cats", width=96, height=64, frames=56, steps=1, noise=noise))[0], expected) > 0.02
    )


def test_a_clip_and_its_saved_latents_are_continued_without_passing_through_a_vae(h3, tmp_path):
    clip = h3.generate("Cats", width=96, height=64, frames=39, steps=1, save_latents=tmp_path / "猫.safetensors")
    for given in (clip, clip.latents, tmp_path / "猫.safetensors"):
        guide, inputs = guide_of(h3, given)
        assert guide.video.equal(clip.latents.video[:, :, 5:]) and guide.audio.equal(clip.latents.audio[..., 28:])
        assert (inputs.shape.width, inputs.shape.height, inputs.notices) == (96, 64, ())


def test_a_file_gives_its_last_frames_and_the_sound_under_them(h3, tmp_path):
    frames = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (48, 64, 96, 3), np.uint8))
    sound = torch.stack([tone(32_000, 2.0), tone(32_000, 2.0, 313)]) * torch.linspace(0, 1, 64_000)
    path = write_media(tmp_path / "take 1.mov", frames, sound=sound, rate=32_000)
    expected = h3.encode_video(frames[-22:]), h3.encode_audio(sound[:, 34_667:])  # frame 26 begins at that sample
    for given in (path, Reference.video(frames, audio=sound)):
        guide, _ = guide_of(h3, given)
        assert difference((guide.video, guide.audio), expected) < 1e-5


def test_silent_frames_guide_only_the_picture_and_say_so(h3):
    guide, inputs = guide_of(h3, torch.rand(7, 64, 96, 3), overlap=5)
    assert guide.audio is None and guide.video.shape == (1, 24, 2, 4, 6) and "has no sound" in inputs.notices[0]


def test_latents_of_another_size_are_decoded_and_scaled_but_keep_their_sound(h3):
    earlier = latents(39, width=192, height=128)
    guide, inputs = guide_of(h3, earlier, width=96, height=64)
    by_pixels, _ = guide_of(h3, h3.decode_video(earlier.video[:, :, 5:]), width=96, height=64)
    assert difference(guide.video, by_pixels.video) < 1e-5 and guide.audio.equal(earlier.audio[..., 28:])
    assert "is 192x128" in inputs.notices[0]


def test_latents_whose_overlap_begins_inside_a_chunk_give_the_right_frames(h3):
    earlier = Latents(latents(39).video[:, :, :9], latents(39).audio[..., :50])  # 30 frames
    by_pixels, _ = guide_of(h3, h3.decode_video(earlier.video))
    assert difference(guide_of(h3, earlier)[0].video, by_pixels.video) < 1e-5


def test_a_continuation_packs_with_a_last_keyframe_a_picture_and_a_voice(h3):
    picture = torch.rand(64, 96, 3)
    others = [Keyframe(picture, -1), Reference.image(picture), Reference.audio(tone(32_000, 0.5))]
    alone, continued = (
        h3.run(h3.check("Cats", width=96, height=64, frames=39, steps=1, conditions=conditions))[1]["tokens"]
        for conditions in (others, [Continuation(latents(39)), *others])
    )
    assert continued - alone == 7 * 6 + 2 * 37


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (lambda: [Continuation(latents(39), 20)], "Choose 5, 22 or 39"),
        (lambda: [Continuation(latents(56), 39)], "overlap of 39 frames is longer than the new clip, which has 22"),
        (lambda: [Continuation(latents(5), 22)], "has 5 frame.* fewer than the overlap of 22"),
        (lambda: [Continuation(torch.rand(64, 96, 3), 5)], "as a keyframe"),
        (lambda: [Continuation(latents(22), 5)] * 2, "only one"),
        (lambda: [Continuation(latents(22), 5), Keyframe(torch.rand(8, 8, 3), 4)], "Move it to frame 5"),
        (lambda: [Continuation("nowhere.mp4")], "clip to continue.*nowhere.mp4"),
        (lambda: [Continuation(None)], "Give a clip"),
        (lambda: [Continuation(Latents(*(x * torch.nan for x in latents(22))), 5)], "not all finite"),
        (lambda: [Continuation(Latents(*(x[:, :16] for x in latents(22))), 5)], "other channels"),
    ],
)
def test_a_bad_continuation_is_refused_before_a_worker_starts(diffusers_folder, no_workers, conditions, message):
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match=message):
        h3.generate("Cats", frames=22, conditions=conditions())
