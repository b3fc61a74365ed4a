import json
import math
import wave

import av
import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import Clip, H3Error
from h3_core.media.audio import Sound
from h3_core.media.tags import read_tag

FRAMES = 22
RECIPE = {"h3_pool_recipe": 1, "settings": {"prompt": '猫 "says"\n<d>hi</d> = 100% \\ ;#' + "x" * 70_000}}


def make_clip(frames=FRAMES, soundtrack=None):
    """A ramp that 8 bits cannot hold, and a burst of noise in the left channel."""
    video = torch.linspace(0.40, 0.45, 96).view(1, 1, 96, 1) + torch.tensor([0.3, 0.0, -0.2])
    audio = torch.zeros(2, round(frames / 24 * 40) * 800)
    burst = 0.5 * torch.sin(2 * math.pi * torch.linspace(200, 3000, 1000) * torch.arange(1000) / 32_000)
    audio[0, 4000:5000] = burst
    return Clip(video.expand(frames, 64, 96, 3), audio, None, {"recipe": RECIPE}, soundtrack)


def recipe_in(path):
    recipe = read_tag(path)
    assert recipe.pop("saved_as").keys() == {"quality", "bit_depth"}
    return recipe


def read_sound(path, rate=None):
    with av.open(str(path)) as file:
        stream = file.streams.audio[0]
        resampler = av.AudioResampler("fltp", "stereo", rate or stream.rate)
        frames = [piece for frame in [*file.decode(stream), None] for piece in resampler.resample(frame)]
        return torch.from_numpy(np.concatenate([frame.to_ndarray() for frame in frames], 1)), stream.rate


def read_picture(path):
    """Frames in 0..1, and their pixel format. YUV is converted by BT.709's own equations, for the limited range."""
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    pixel_format = frames[0].format.name
    if not pixel_format.startswith("yuv"):
        pixels = np.stack([frame.to_ndarray(format="rgb48le") for frame in frames]) / 65535
        return torch.from_numpy(pixels).float(), pixel_format
    assert (frames[0].colorspace, frames[0].color_range) == (1, 1)
    y, u, v = np.stack([frame.to_ndarray(format="yuv444p16le") for frame in frames]).transpose(3, 0, 1, 2) / 256
    luma = (y - 16) / 219
    red, blue = luma + 1.5748 * (v - 128) / 224, luma + 1.8556 * (u - 128) / 224
    green = (luma - 0.2126 * red - 0.0722 * blue) / 0.7152
    return torch.from_numpy(np.stack([red, green, blue], axis=-1)).float(), pixel_format


@pytest.mark.parametrize(
    ("name", "options", "codecs", "pixel_format"),
    [
        ("a.mp4", {}, ["h264", "aac"], "yuv420p"),
        ("a.MP4", {"bit_depth": 10}, ["h264", "aac"], "yuv420p10le"),
        ("a.mov", {}, ["prores", "pcm_s24le"], "yuv422p10le"),
        ("a.mov", {"quality": "best"}, ["prores", "pcm_s24le"], "yuv444p12le"),  # as FFmpeg decodes 4444
        ("a.mkv", {}, ["h264", "flac"], "yuv420p"),
        ("a.mkv", {"quality": "lossless", "bit_depth": 10}, ["ffv1", "flac"], "gbrp10le"),
        ("a.webm", {}, ["vp9", "opus"], "yuv420p"),
        ("a.webm", {"bit_depth": 10}, ["av1", "opus"], "yuv420p10le"),
    ],
)
def test_each_container_holds_the_clip_in_sync_with_its_recipe(tmp_path, name, options, codecs, pixel_format):
    clip = make_clip()
    path = clip.save(tmp_path / name, **options)
    with av.open(str(path)) as file:
        assert [stream.codec_context.codec.canonical_name for stream in file.streams] == codecs
        assert file.streams.video[0].average_rate == 24
    frames, decoded_format = read_picture(path)
    assert decoded_format == pixel_format and frames.shape == clip.video.shape
    assert (frames - clip.video).abs().max() < 4 / 255
    sound, _ = read_sound(path, 32_000)
    lags = [float(sound[0, 4000 + lag : 5000 + lag] @ clip.audio[0, 4000:5000]) for lag in range(-1500, 1500)]
    assert lags.index(max(lags)) == 1500 and sound[1].abs().max() < 0.01
    assert recipe_in(path) == RECIPE
    first = path.read_bytes()
    assert clip.save(path, **options).read_bytes() == first and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_ten_bits_keep_levels_that_eight_lose(tmp_path, name):
    grey = Clip(torch.linspace(0.40, 0.45, 96).view(1, 1, 96, 1).expand(5, 64, 96, 3), torch.zeros(2, 1), None, {})

    def levels(bit_depth):
        frames, _ = read_picture(grey.save(tmp_path / name, "best", bit_depth))
        return len(frames[0, 32, :, 1].unique())

    assert levels(10) > 2 * levels(8)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".webm"])
def test_a_higher_quality_gives_a_larger_and_truer_file(tmp_path, suffix):
    grain = torch.rand(5, 64, 96, 1, generator=torch.Generator().manual_seed(0)).expand(-1, -1, -1, 3)
    clip = Clip(0.3 + 0.4 * grain, torch.zeros(2, 1), None, {})
    paths = [clip.save(tmp_path / f"{quality}{suffix}", quality) for quality in ("low", "medium", "high", "best")]
    sizes = [path.stat().st_size for path in paths]
    errors = [float((read_picture(path)[0] - clip.video).abs().mean()) for path in paths]
    assert sizes == sorted(set(sizes)) and errors == sorted(set(errors), reverse=True)


def test_a_lossless_mkv_gives_back_every_level(tmp_path):
    levels = torch.randint(256, (5, 32, 32, 3), dtype=torch.uint8)
    with av.open(str(Clip(levels / 255, torch.zeros(2, 1), None, {}).save(tmp_path / "a.mkv", "lossless"))) as file:
        assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], levels.numpy())


@pytest.mark.parametrize(("bit_depth", "width"), [(None, 3), (16, 2)])
def test_a_wav_file_has_the_sound_alone_and_ends_with_the_last_frame(tmp_path, bit_depth, width):
    clip = make_clip()
    path = clip.save(tmp_path / "a.wav", bit_depth=bit_depth)
    sound, rate = read_sound(path)
    assert (rate, sound.shape[1], recipe_in(path)) == (32_000, 29_333, RECIPE)
    assert (sound - clip.audio[:, :29_333]).abs().max() <= 2 ** (1 - 8 * width)
    if bit_depth:  # Python's own reader knows only the plain header, which 24 bits do not get
        with wave.open(str(path)) as file:
            assert (file.getsampwidth(), file.getnframes()) == (width, 29_333)


@pytest.mark.parametrize("suffix", [".mov", ".mkv", ".wav"])
def test_a_soundtrack_is_saved_as_its_original_samples_at_their_own_rate(tmp_path, suffix):
    original = torch.randint(-(2**15), 2**15, (2, 50_000)) / 2**15
    sound, rate = read_sound(make_clip(soundtrack=Sound(original, 44_100)).save(tmp_path / f"a{suffix}"))
    assert rate == 44_100 and sound.equal(original[:, :40_425])


def test_a_rate_that_the_codec_lacks_is_converted_and_a_short_mono_sound_is_filled_out(tmp_path):
    tone = 0.5 * torch.sin(2 * math.pi * 440 * torch.arange(15_000) / 30_000)
    sound, rate = read_sound(make_clip(soundtrack=Sound(tone[None], 30_000)).save(tmp_path / "a.mp4"))
    expected = 0.5 * torch.sin(2 * math.pi * 440 * torch.arange(24_000) / 48_000)
    assert rate == 48_000 and (sound[:, 2000:22_000] - expected[2000:22_000]).abs().max() < 0.02
    assert sound.shape[1] >= 44_000 and sound[:, 26_000:].abs().max() < 0.01


def test_png_frames_are_numbered_with_their_sound_beside_them_and_replace_a_longer_clip(tmp_path):
    make_clip(22).save(tmp_path / "cat.png")
    Image.new("RGB", (8, 8)).save(tmp_path / "cat_00023.png")  # not ours
    clip = make_clip(5)
    assert clip.save(tmp_path / "cat.png") == tmp_path / "cat_00001.png"
    names = [f"cat_{number:05}.png" for number in (1, 2, 3, 4, 5, 23)]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names, "cat_sound.wav"]
    with Image.open(tmp_path / "cat_00005.png") as image:
        assert (
            np.array_equal(image, (clip.video[4] * 255).round())
            and json.loads(image.text["comment"]).items() > RECIPE.items()
        )
    assert read_tag(tmp_path / "cat_sound.wav")["saved_as"] == {"quality": "lossless", "bit_depth": 24}
    assert read_sound(tmp_path / "cat_sound.wav")[0].shape == (2, 6667)


def test_png_frames_follow_a_pattern_in_their_name_and_may_have_16_bits(tmp_path):
    clip = make_clip(5)
    assert clip.save(tmp_path / "%03d.png", bit_depth=16) == tmp_path / "001.png"
    assert {path.name for path in tmp_path.iterdir()} == {"sound.wav", *(f"00{number}.png" for number in range(1, 6))}
    assert (read_picture(tmp_path / "005.png")[0] - clip.video[4]).abs().max() < 1e-5


def test_a_still_is_one_png_of_any_size(tmp_path):
    still = Clip(torch.rand(1, 31, 47, 3), torch.zeros(2, 0), None, {"recipe": RECIPE})
    assert [still.save(tmp_path / "cat.png")] == list(tmp_path.iterdir()) == [tmp_path / "cat.png"]
    assert recipe_in(tmp_path / "cat.png") == RECIPE
    with pytest.raises(H3Error, match="even sides"):
        still.save(tmp_path / "cat.mp4")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.avi", {}, r"ends in \.mp4, \.mov, \.mkv, \.webm, \.wav or \.png"),
        ("a.mp4", {"quality": "lossless"}, "MP4 has no quality lossless.*mkv"),
        ("a.mp4", {"quality": 17}, "quality is 17. Choose one of: low"),
        ("a.wav", {"quality": "low"}, "WAV has no quality low"),
        ("a.mov", {"bit_depth": 8}, "ProRes takes 10"),
        ("a.png", {"bit_depth": 10}, "PNG takes 8 or 16"),
        ("猫" * 90 + ".mp4", {}, "too long"),
        ("x" * 250 + ".png", {}, "too long"),  # once it has a frame's number
        ("x" * 300 + "/a.mp4", {}, "too long"),
        ("folder.mp4", {}, "is a folder"),
        ("file/a.mp4", {}, "Cannot make the folder"),
    ],
)
def test_an_output_that_cannot_be_is_refused_with_the_reason(tmp_path, name, options, message):
    (tmp_path / "folder.mp4").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(H3Error, match=message):
        make_clip().save(tmp_path / name, **options)


def test_a_tilde_is_the_home_folder_or_part_of_the_name(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert make_clip(5).save("~/a.wav") == tmp_path / "home" / "a.wav"
    assert make_clip(5).save("./~a.wav") == tmp_path / "~a.wav"
