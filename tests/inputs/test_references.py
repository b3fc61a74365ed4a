"""References against diffusers' pipeline, and as people's files really come."""

import shutil

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)
from PIL import Image

from h3_core import H3, H3Error, Keyframe, Reference
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.geometry import ClipShape
from h3_core.inputs.conditions import prepare_inputs
from h3_core.inputs.references import labels_of
from h3_core.sampling.noise import initial_noise
from support import difference, reference, runs
from support.media import tone, write_media, write_yuv

PROMPT = "The cat of <Picture 1> moves like <Video 1> and says <d>hello</d> in the voice of <Audio 2>."
SIZE, EDGE = {"width": 96, "height": 64, "frames": 39}, 64


def pixels(*size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def noise(*size, seed=0):
    return 0.2 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def image(*size):
    picture = Image.fromarray(pixels(*size))
    return Reference.image(picture, EDGE), MiniMaxH3ImageReference(picture)


def sound(channels, samples, rate):
    waveform = noise(channels, samples, seed=samples)
    return Reference.audio(waveform, rate), MiniMaxH3AudioReference(waveform, rate)


def video(size, fps, track=None):
    frames, heard = pixels(*size), (track[1].audio, track[1].sample_rate) if track else ()
    return Reference.video(torch.from_numpy(frames) / 255, fps, track and track[0], EDGE), MiniMaxH3VideoReference(
        frames, fps, *heard
    )


CASES = {
    "mixed": [
        image(50, 120),
        video((40, 70, 40), 30, sound(2, 70_000, 44_100)),  # its sound outlasts it
        sound(1, 9000, 16_000),
        image(200, 150),
        video((120, 48, 100), 60),  # longer than the clip
    ],
    "sound first, and a short video": [sound(2, 99_000, 32_000), video((10, 64, 64), 16, sound(1, 3000, 48_000))],
}


@pytest.fixture(scope="module")
def diffusers_clip(pipeline, checkpoint):
    start, clips = initial_noise(checkpoint.dit, ClipShape(**SIZE), 5), {}

    def clip(case):
        if case not in clips:
            pipeline.update_components(canvas_short_edge=EDGE, reference_image_short_edge=EDGE)
            given = [theirs for _, theirs in CASES[case]]
            clips[case] = reference.generate(pipeline, PROMPT, start, 3, **SIZE, references=given)
        return start, clips[case]

    return clip


@pytest.mark.parametrize(("case", "ranks"), [("mixed", 1), ("mixed", 2), ("sound first, and a short video", 2)])
def test_references_match_diffusers(pools, checkpoint, diffusers_clip, case, ranks):
    (start, expected), given = diffusers_clip(case), [ours for ours, _ in CASES[case]]
    clip = runs.on(pools(ranks), checkpoint).generate(PROMPT, **SIZE, steps=3, noise=start, conditions=given)
    print(f"{case}: {difference((clip.latents, clip.video, clip.audio), expected):.1e}")
    assert difference((clip.latents, clip.video, clip.audio), expected) < 2e-3 and clip.report["variant"] == "ref2va"


def test_a_folder_with_both_transformers_uses_the_one_that_the_conditions_need(pools, diffusers_folder, caplog):
    def variants(**options):
        h3, picture = runs.on(pools(1), open_checkpoint(diffusers_folder, {}, **options)), torch.ones(32, 32, 3)
        clips = (
            h3.generate("A", width=32, height=32, frames=5, steps=1, conditions=own)
            for own in ([Keyframe(picture)], [Reference.image(picture), Keyframe(picture)], [])
        )
        return [clip.report["variant"] for clip in clips]

    assert variants() == ["fl2va", "ref2va", "fl2va"] and "was trained for" not in caplog.text
    assert variants(variant="fl2va") == ["fl2va"] * 3 and "References are what Ref2VA was trained for" in caplog.text


def test_so_does_a_models_folder(single_files, tmp_path):
    models = shutil.copytree(single_files["model"].parents[1], tmp_path / "models")
    assert open_checkpoint(models, {}).for_references is None
    twin = shutil.copy(single_files["model"], models / "diffusion_models" / "minimax_h3_ref2va_bf16.safetensors")
    checkpoint = open_checkpoint(models, {})
    assert (checkpoint.variant, next(iter(checkpoint.for_references().components.values())).path) == ("fl2va", twin)


def fitted(*references, frames=56, size=(96, 64)):
    return prepare_inputs(references, width=size[0], height=size[1], frames=frames).references


def test_each_kind_is_counted_by_itself_and_a_soundtrack_comes_before_its_video():
    found = labels_of(fitted(*(ours for ours, _ in CASES["mixed"])))
    assert found == ["<Picture 1>", "<Audio 1>", "<Video 1>", "<Audio 2>", "<Picture 2>", "<Video 2>"]


@pytest.mark.parametrize(
    ("size", "short_edge", "expected"),
    [((3000, 2000), None, (1248, 832)), ((300, 200), None, (288, 192)), ((300, 200), 2048, (3072, 2048))],
)
def test_an_image_is_shrunk_to_the_canvas_or_set_to_a_short_edge(size, short_edge, expected):
    [found] = fitted(Reference.image(Image.new("L", size), short_edge), size=(1344, 768))
    assert found.pixels.shape == (*expected[::-1], 3)


def numbered(count):
    """Each frame's shade is its number."""
    return [np.full((32, 64, 3), index, np.uint8) for index in range(count)]


@pytest.mark.parametrize("fps", [8, 15, 24000 / 1001, 24, 25, 30, 60, 120])
def test_two_seconds_are_48_frames_each_nearest_its_time(tmp_path, fps):
    frames = numbered(round(2 * fps))
    for given in (Reference.video(frames, fps), Reference.video(write_media(tmp_path / "a.mov", frames, fps=fps))):
        [found] = fitted(given)
        times = found.pixels[:, 0, 0, 0] / fps
        assert len(times) == 48 and found.sound is None
        assert (times - torch.arange(48) / 24).abs().max() <= max(1 / fps, 1 / 48) + 1e-6


def test_a_variable_rate_follows_each_frames_own_time_unless_fps_overrules_it(tmp_path):
    times = [0.25, 0.75, 0.75 + 1 / 24, 1.25, 1.25 + 1 / 24]
    path = write_media(tmp_path / "手机 video.mov", numbered(5), times)
    assert fitted(Reference.video(path))[0].pixels[:26, 0, 0, 0].tolist() == [0] * 12 + [1] + [2] * 11 + [3, 4]
    assert fitted(Reference.video(path, fps=12))[0].pixels[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "kr", "kb"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_a_videos_colours_follow_its_matrix_and_range(tmp_path, matrix, kr, kb, full):
    red, green, blue = colour = 0.8, 0.2, 0.1
    y, (black, luma, chroma) = kr * red + (1 - kr - kb) * green + kb * blue, (0, 255, 127.5) if full else (16, 219, 112)
    yuv = black + luma * y, 128 + chroma * (blue - y) / (1 - kb), 128 + chroma * (red - y) / (1 - kr)
    [read] = fitted(Reference.video(write_yuv(tmp_path / "a.mkv", np.round(yuv), matrix, full)))
    assert (read.pixels - 255 * torch.tensor(colour)).abs().max() < 2  # rounded to 8 bits twice


def heard(given):
    return fitted(Reference.image(torch.ones(32, 32)), given)[1].sound


@pytest.mark.parametrize("rate", [8000, 24_000, 32_000, 44_100, 44_101, 48_000, 96_000])
def test_a_tone_keeps_its_pitch_its_phase_and_its_start(tmp_path, rate):
    mono, expected = tone(rate), tone(32_000).expand(2, -1)
    forms = [mono, mono.expand(1, 2, -1), mono[:, None].numpy(), (mono * 32768).short()]
    for given in (
        *(Reference.audio(x, rate) for x in forms),
        Reference.audio(write_media(tmp_path / "a.wav", sound=mono[None], rate=rate)),
    ):
        found = heard(given)
        assert abs(found.shape[1] - 32_000) <= 1 and difference(found[:, 64:31_900], expected[:, 64:31_900]) < 5e-3


def test_surround_is_mixed_down_with_its_sides_and_its_centre(tmp_path):
    left, centre, back_right = (tone(32_000, hertz=hertz) / 2 for hertz in (300, 500, 700))
    surround = torch.stack([left, 0 * left, centre, 0 * left, 0 * left, back_right])
    expected = torch.stack([left + centre / 2**0.5, (centre + back_right) / 2**0.5])  # ITU-R BS.775
    path = write_media(tmp_path / "a.wav", sound=surround, rate=32_000)
    for given in (Reference.audio(surround), Reference.audio(path)):
        assert difference(heard(given), expected) < 1e-5


def test_a_files_sound_stays_in_step_and_can_be_dropped_or_replaced(tmp_path):
    own = tone(32_000).expand(2, -1)
    path = write_media(tmp_path / "a.mov", numbered(36), sound=own, rate=32_000, delay=0.5)
    assert difference(fitted(Reference.video(path))[0].sound, torch.cat([torch.zeros(2, 16_000), own], 1)) == 0
    assert fitted(Reference.video(path, audio=False))[0].sound is None
    assert fitted(Reference.video(path, audio=(tone(16_000), 16_000)))[0].sound.shape == (2, 32_000)


def test_a_file_whose_tags_are_not_utf8_is_read(tmp_path):
    data = write_media(path := tmp_path / "a.wav", sound=tone(32_000)[None], rate=32_000).read_bytes()
    assert b"Lavf" in data  # the encoder's tag
    path.write_bytes(data.replace(b"Lavf", "猫叫".encode("gbk")))
    assert difference(heard(Reference.audio(path)), tone(32_000).expand(2, -1)) < 1e-6


def test_what_outlasts_the_clip_is_cut_from_the_end_with_a_notice(tmp_path):
    long = noise(2, 96_000)
    path = write_media(tmp_path / "a.mov", numbered(72), sound=long, rate=32_000)
    clip, alone = fitted(Reference.video(path), Reference.audio(long), frames=22)
    assert clip.pixels[:, 0, 0, 0].tolist() == list(range(22))
    assert difference((clip.sound, alone.sound), (long[:, :29_333],) * 2) == 0
    notice = "Reference {} is longer than the clip, so only its first 0.92 s are used."
    assert (clip.notices, alone.notices) == ((notice.format(1),), (notice.format(2),))


def test_references_over_the_token_limit_are_refused_before_a_frame_is_read(monkeypatch):
    monkeypatch.setattr("h3_core.media.video.read", lambda *arguments, **options: pytest.fail("frames were read"))
    long = Reference.video([Image.new("RGB", (1344, 768))] * 160, fps=1)
    # The clip and the reference each have 1062 x 24 x 42 video tokens, and the clip has 2 x 6015 of audio.
    with pytest.raises(H3Error, match=r"over 2,153,022 tokens, and the limit is 2,000,000"):
        fitted(long, frames=3609, size=(1344, 768))


PICTURE, CLIP, SOUND = Reference.image(torch.ones(32, 32)), Reference.video(numbered(6)), Reference.audio(tone(32_000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [PICTURE] * 10, "10 image references, and H3 takes 9"),
        (lambda: [CLIP] * 4, "4 video references"),
        (lambda: [PICTURE] + [SOUND] * 4, "4 audio references"),
        (lambda: [PICTURE] * 9 + [CLIP] * 3 + [SOUND], "13 references"),
        (lambda: [SOUND], "Add an image or a video"),
        (lambda: [Reference.image(torch.ones(10, 50))], "Reference 1 is 50x10"),
        (lambda: [Reference.image(torch.ones(32, 32), short_edge=5)], "short_edge is 5"),
        (lambda: [PICTURE, Reference.video(numbered(3))], "Reference 2 lasts 3 frame"),
        (lambda: [Reference.video([])], "lasts 0 frame"),
        (lambda: [Reference.video(torch.ones(32, 32, 3))], "frames shaped"),
        (lambda: [Reference.video(numbered(6), fps=0)], "fps is 0"),
        (lambda: [Reference.video("nowhere.mp4")], "Cannot read .*nowhere.mp4"),
        (lambda: [Reference.video(__file__)], "Cannot read"),
        (lambda: [PICTURE, Reference.audio(torch.ones(2, 2, 900))], "shaped"),
        (lambda: [PICTURE, Reference.audio(tone(32_000) * 30_000)], "far outside"),
        (lambda: [PICTURE, Reference.audio(tone(32_000) * torch.nan)], "far outside"),
        (lambda: [PICTURE, Reference.audio(tone(32_000), 44)], "sample_rate is 44"),
        (lambda: [PICTURE, Reference.audio(torch.ones(1, 100))], "less than 25 ms"),
        (lambda: [PICTURE, Reference.audio(torch.ones(1), 44_101)], "less than 25 ms"),
        (lambda: [PICTURE, Reference.audio("a.wav", 44_100)], "of its own"),
        (lambda: [PICTURE, Reference.audio(3)], "a waveform or a path"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(no_workers, pipeline, diffusers_folder, make, message):
    with H3.load(diffusers_folder, devices="cpu") as h3, pytest.raises(H3Error, match=message):
        h3.generate("A", **SIZE, conditions=make())


def test_a_file_without_the_stream_that_is_asked_for_is_named(tmp_path):
    with pytest.raises(H3Error, match="has no picture"):
        fitted(Reference.video(write_media(tmp_path / "a.wav", sound=noise(1, 9000))))
    with pytest.raises(H3Error, match="Reference 2 has no sound"):
        heard(Reference.audio(write_media(tmp_path / "a.mov", numbered(6))))
