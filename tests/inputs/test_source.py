"""Fitting an edit's source, mask and soundtrack to the clip. No network runs here."""

import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import Control, H3Error, Keyframe, Latents, Reference
from h3_core.geometry import ClipShape
from h3_core.inputs.conditions import prepare_inputs
from support.media import tone, write_media


def numbered(frames, width=96, height=64):
    """Frames whose every value is the frame's number."""
    return torch.arange(frames).byte().view(-1, 1, 1, 1).expand(-1, height, width, 3)


def prepared(source=None, **options):
    return prepare_inputs(None, source=source, **options)


def notices(inputs):
    return " ".join(inputs.notices)


def test_a_source_that_fits_is_taken_as_it_is_without_a_notice():
    inputs = prepared(numbered(22))
    assert inputs.shape == ClipShape(96, 64, 22) and inputs.source.pixels.equal(numbered(22)) and not inputs.notices


def test_a_foreign_video_is_brought_to_the_clips_size_rate_and_length_with_a_notice_for_each(tmp_path):
    sound = tone(44_100, 1.0).expand(2, -1)
    inputs = prepared(write_media(tmp_path / "phone.mov", numbered(30, 100, 70), fps=30, sound=sound, rate=44_100))
    assert inputs.shape == ClipShape(96, 64, 39)
    shown = inputs.source.pixels[:, 0, 0, 0].tolist()
    assert all(abs(shown[frame] - frame * 30 / 24) <= 0.75 for frame in range(24)) and set(shown[23:]) == {29}
    assert (inputs.source.sound[0, 100:31_900] - tone(32_000)[100:31_900]).abs().max() < 1e-3
    assert inputs.source.sound.shape == (2, 65 * 800) and not inputs.source.sound[:, 32_000:].any()
    for expected in ("100x70, so it is scaled and cropped to 96x64", "30 frames a second", "last frame is held"):
        assert expected in notices(inputs)


@pytest.mark.parametrize(
    ("source", "size", "expected"),
    [
        ((1, 1280, 720), {}, (1280, 704, 5)),
        ((1, 3840, 2160), {}, (1344, 768, 5)),  # no larger than H3 was trained on, unless asked
        ((400, 32, 32), {}, (32, 32, 362)),  # nor longer
        ((400, 32, 32), {"frames": 396}, (32, 32, 396)),
        ((30, 128, 64), {"short_edge": 32, "seconds": 0.9}, (64, 32, 22)),
        ((30, 128, 64), {"aspect_ratio": "1:1", "short_edge": 32}, (32, 32, 39)),
    ],
)
def test_the_clip_follows_the_source_in_whatever_is_left_open(source, size, expected):
    assert prepared(numbered(*source), **size).shape == ClipShape(*expected)


def test_a_control_video_gives_its_aspect_ratio_and_length_where_nothing_else_does():
    controls = [Control("off", numbered(5), strength=0), Control("on", numbered(30, 32, 64))]
    assert prepared(controls=controls, short_edge=64).shape == ClipShape(64, 128, 39)
    assert prepare_inputs([Keyframe(numbered(1))], controls=controls, short_edge=64).shape == ClipShape(96, 64, 39)
    assert prepared(numbered(22), controls=controls).shape == ClipShape(96, 64, 22)


def test_another_aspect_ratio_crops_the_source_and_its_mask_alike():
    frames, mask = torch.zeros(5, 64, 128, 3), torch.zeros(64, 128)
    frames[:, :, 48:64], mask[:, 48:64] = 1, 1
    inputs = prepared(frames, mask=mask, width=64, height=64)
    assert inputs.source.pixels[0, 0, :, 0].tolist() == [0] * 16 + [255] * 16 + [0] * 32
    assert inputs.mask[0, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_photo_as_a_stills_source_and_mask_is_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.new("L", (96, 64))
    upright.paste(255, (0, 0, 32, 16))
    path = saved(upright.transpose(Image.Transpose.ROTATE_90), tmp_path / f"photo{suffix}", exif=exif, quality=100)
    inputs = prepared(path, mask=path, still=True)
    assert inputs.shape == ClipShape(96, 64, 1) and not inputs.notices
    assert np.abs(inputs.source.pixels[0, ..., 0].int().numpy() - np.array(upright)).max() < 8
    assert inputs.mask[0].nonzero().tolist() == [[0, 0], [0, 1]]


def test_own_latents_are_cut_to_a_shorter_clip_and_keep_a_size_beyond_the_trained_one():
    latents = Latents(torch.randn(1, 1, 12, 68, 120), torch.randn(1, 1, 2, 65))
    inputs = prepared(latents, frames=22)
    assert inputs.shape == ClipShape(1920, 1088, 22) and "only its first 22" in notices(inputs)
    assert inputs.source.latents.video.equal(latents.video[:, :, :7]) and inputs.source.latents.audio.shape[3] == 37


def test_a_latent_is_generated_if_any_pixel_of_any_of_its_frames_is_marked():
    mask = torch.zeros(22, 64, 96)
    for frame, row, column, value in ((0, 0, 0, 1), (4, 31, 47, 0.25), (5, 32, 48, 1), (17, 63, 95, 1), (18, 0, 0, 1)):
        mask[frame, row, column] = value
    pooled = prepared(numbered(22), mask=mask).mask
    assert pooled.nonzero().tolist() == [[0, 0, 0], [1, 1, 2], [2, 2, 3], [5, 3, 5], [6, 0, 0]]
    assert pooled[1, 1, 2] == 0.25


BOX = np.zeros((64, 96), np.uint8)
BOX[16:48, 32:64] = 255


def saved(picture, path, **options):
    picture.save(path, **options)
    return path


MASK_FORMS = {
    "floats": lambda folder: torch.from_numpy(BOX) / 255,
    "booleans": lambda folder: BOX > 0,
    "zeros and ones": lambda folder: BOX // 255,
    "a batch of one": lambda folder: torch.from_numpy(BOX)[None] / 255,
    "red": lambda folder: np.stack([BOX, 0 * BOX, 0 * BOX], -1),
    "frames": lambda folder: np.tile(BOX[None, ..., None], (22, 1, 1, 3)),
    "pictures": lambda folder: [Image.fromarray(BOX)] * 22,
    "a 1-bit PNG": lambda folder: saved(Image.fromarray(BOX).convert("1"), folder / "mask.png"),
    "an opaque RGBA PNG": lambda folder: str(saved(Image.fromarray(BOX).convert("RGBA"), folder / "mask.png")),
    "a JPEG that is not quite black and white": lambda folder: saved(
        Image.fromarray(BOX.clip(6, 247)), folder / "mask.jpg"
    ),
    "a WebP": lambda folder: saved(Image.fromarray(BOX), folder / "mask.webp", lossless=True),
    "a GIF": lambda folder: saved(Image.fromarray(BOX), folder / "mask.gif"),
    "a video": lambda folder: write_media(folder / "mask.mov", np.tile(BOX[None, ..., None], (22, 1, 1, 3))),
}


@pytest.mark.parametrize("form", MASK_FORMS)
def test_every_form_of_a_mask_marks_the_same_latents(tmp_path, form):
    expected = torch.zeros(7, 4, 6)
    expected[:, 1:3, 2:4] = 1
    assert prepared(numbered(22), mask=MASK_FORMS[form](tmp_path)).mask.equal(expected)


@pytest.mark.parametrize("fps", [12, 25, 30_000 / 1001, 60])
def test_a_mask_with_a_picture_for_each_source_frame_stays_in_step_with_it(fps):
    frames = numbered(round(1.5 * fps), 32, 32)
    inputs = prepared(Reference.video(frames, fps), mask=frames[..., 0] / 255)
    last_frames = [0, 4, 8, 12, 16, 17, 21, 25, 29, 33, 34, 38]  # of each latent
    assert (inputs.mask[:, 0, 0] * 255).round().tolist() == inputs.source.pixels[last_frames, 0, 0, 0].tolist()


def test_a_soundtrack_sets_the_length_and_keeps_its_original_samples(tmp_path):
    sound = torch.stack([tone(48_000, 1.5), tone(48_000, 1.5, 220)])
    for given in (write_media(tmp_path / "speech.wav", sound=sound), (sound, 48_000), Reference.audio(sound, 48_000)):
        inputs = prepared(soundtrack=given, width=64, height=64)
        assert inputs.shape.frames == 39 and "silence follows" in notices(inputs)
        assert inputs.soundtrack.original.rate == 48_000 and inputs.soundtrack.original.waveform.equal(sound)
        assert (inputs.soundtrack.sound[1, 100:47_900] - tone(32_000, 1.5, 220)[100:47_900]).abs().max() < 1e-3


def test_a_soundtrack_that_outlasts_the_clip_is_cut_with_a_notice():
    inputs = prepared(soundtrack=tone(32_000, 2.0), frames=22)
    assert inputs.soundtrack.sound[0].equal(tone(32_000, 2.0)[: 37 * 800]) and "first 0.92 s" in notices(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None, "mask": torch.ones(64, 96)}, "no source"),
        ({"source": None, "soundtrack": "source"}, "no source"),
        ({"source": 3}, "Cannot use the source, which is given as 3"),
        ({"source": []}, "Cannot use the source"),
        ({"source": "nowhere.safetensors"}, "nowhere.safetensors"),
        ({"source": torch.zeros(5, 3, 64, 96)}, "height, width, channels"),
        ({"soundtrack": "source"}, "the source has no sound"),
        ({"soundtrack": 1.5}, "soundtrack is 1.5"),
        ({"soundtrack": torch.zeros(2, 100)}, "less than 25 ms"),
        ({"soundtrack": "nowhere.wav"}, "nowhere.wav"),
        ({"mask": torch.ones(96, 64)}, "mask is 64x96.*96x64"),
        ({"mask": torch.ones(9, 64, 96)}, "mask has 9 frames"),
        ({"mask": torch.ones(1, 1, 7, 64, 96)}, r"mask is shaped \[1, 1, 7, 64, 96\]"),
        ({"mask": torch.ones(64, 96) * 255}, "outside 0..1"),
        ({"mask": torch.ones(64, 96) * torch.nan}, "outside 0..1"),
        ({"mask": 2}, "mask is 2"),
        ({"mask": [torch.ones(64, 96), torch.ones(32, 48)]}, "differ in size"),
        ({"mask": "nowhere.png"}, "Cannot use the mask.*nowhere.png"),
    ],
)
def test_a_bad_edit_is_named(options, message):
    with pytest.raises(H3Error, match=message):
        prepared(**{"source": numbered(22)} | options)


def test_files_that_lack_what_is_needed_are_named(tmp_path):
    with pytest.raises(H3Error, match=r"Cannot use the source.*speech.wav has no picture"):
        prepared(write_media(tmp_path / "speech.wav", sound=tone(48_000)[None]))
    with pytest.raises(H3Error, match=r"mute\.mov has no sound"):
        prepared(soundtrack=write_media(tmp_path / "mute.mov", numbered(5)))
    erased = Image.merge("LA", (Image.new("L", (96, 64), 128), Image.fromarray(255 - BOX)))
    with pytest.raises(H3Error, match="transparent parts"):
        prepared(numbered(22), mask=saved(erased, tmp_path / "erased.png"))
