"""Videos as cameras and editors save them, against what a player shows."""

import itertools
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import H3Error
from h3_core.media import video
from support.media import write_media


def scene(count=3, width=96, height=64):
    """Smooth colours that look different in every orientation."""
    coarse = np.random.default_rng(0).integers(40, 180, (count, 4, 6, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC) for frame in coarse])


def shown(path, **options):
    info = video.probe(path, options.get("fps"))
    return video.read(path, info.size, info.frames, **options)


def encode(path, frames, codec="libx264", rate=24, pixel_aspect=None, **options):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv420p"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return path


SIGNS = list(itertools.product((1, -1), repeat=2))


@pytest.mark.parametrize(("a", "b", "c", "d"), [*((a, 0, 0, d) for a, d in SIGNS), *((0, b, c, 0) for b, c in SIGNS)])
def test_every_quarter_turn_and_mirror_image_is_applied(tmp_path, a, b, c, d):
    """ISO 14496-12 shows the stored point (x, y) at (a·x + c·y, b·x + d·y)."""
    stored = scene()
    data = bytearray(write_media(path := tmp_path / "a.mov", stored).read_bytes())
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    y, x = np.indices(stored.shape[1:3])
    across, down = a * x + c * y, b * x + d * y
    expected = np.zeros((len(stored), np.ptp(down) + 1, np.ptp(across) + 1, 3), np.uint8)
    expected[:, down - down.min(), across - across.min()] = stored
    assert np.array_equal(shown(path).frames, expected)


def test_pixels_that_are_not_square_are_stretched_to_their_displayed_shape(tmp_path):
    wide = scene()
    squeezed = [np.array(Image.fromarray(frame).resize((48, 64))) for frame in wide]
    frames = shown(encode(tmp_path / "dvd.mp4", squeezed, pixel_aspect=Fraction(2), qp="0")).frames
    assert frames.shape == wide.shape and np.abs(frames.numpy() - wide.astype(float)).mean() < 3


def hdr_signal(nits, curve):
    """BT.2100's curves, for light in BT.709's primaries. HLG is for a display of 1000 nits."""
    nits = nits @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    if curve == "PQ":
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    light = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[..., None] ** (1 / 1.2 - 1)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-6)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), logarithmic)


def write_hdr(path, signal, transfer, codec="ffv1", matrix=9):
    luma = signal @ [0.2627, 0.6780, 0.0593]
    planes = 64 + 876 * luma, 512 + 896 * (signal[..., 2] - luma) / 1.8814, 512 + 896 * (signal[..., 0] - luma) / 1.4746
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=24)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *luma.shape, "yuv444p10le"
        codec.color_primaries, codec.color_trc, codec.colorspace, codec.color_range = 9, transfer, matrix, 1
        frame = av.VideoFrame(codec.width, codec.height, codec.pix_fmt)
        for plane, values in zip(frame.planes, planes, strict=True):
            plane.update(np.pad(values.round(), ((0, 0), (0, plane.line_size // 2 - plane.width))).astype("<u2"))
        file.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize(("curve", "transfer"), [("HLG", 18), ("PQ", 16)])
def test_hdr_keeps_its_midtones_and_the_order_of_its_highlights(tmp_path, curve, transfer):
    [sdr] = scene(1)
    nits = 203 * (sdr / 255) ** 2.4
    nits[0, :4] = np.array([120, 203, 300, 1000])[:, None]
    read = shown(write_hdr(tmp_path / "phone.mkv", hdr_signal(nits, curve), transfer))
    [frame] = read.frames.numpy().astype(float)
    assert np.abs(frame - sdr)[1:].mean() < 1.5
    highlights = frame[0, :4, 1]
    assert (np.diff(highlights) > 3).all() and highlights[1] > 230
    assert f"phone.mkv is HDR ({curve})" in read.notices[0]


def test_hdr_that_only_the_container_declares_is_tone_mapped_too(tmp_path):
    """ProRes has tags of its own in each frame, which this encoder leaves unspecified."""
    [sdr] = scene(1)
    read = shown(write_hdr(tmp_path / "camera.mov", hdr_signal(203 * (sdr / 255) ** 2.4, "HLG"), 18, "prores_ks"))
    assert np.abs(read.frames[0].numpy().astype(float) - sdr).mean() < 1.5 and "is HDR (HLG)" in read.notices[0]


def test_a_whole_video_in_colours_that_ffmpeg_cannot_convert_is_not_called_damaged(tmp_path):
    ictcp = 14
    with pytest.raises(H3Error, match=r"cannot convert the colours of .*a\.mkv.*Export it again in BT\.709"):
        shown(write_hdr(tmp_path / "a.mkv", np.full((64, 96, 3), 0.5), 16, matrix=ictcp))


def numbered(count):
    return [np.full((32, 32, 3), 2 * index, np.uint8) for index in range(count)]


@pytest.mark.parametrize("rate", [10, Fraction(30_000, 1001)], ids=str)
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "h264"])
def test_any_part_of_a_video_is_that_part_of_the_whole(tmp_path, suffix, rate):
    """It has B-frames and many keyframes, so a read of a later part seeks."""
    path = encode(tmp_path / f"a.{suffix}", numbered(60), rate=rate, g="7", crf="5")
    whole = shown(path)
    length = len(whole.frames)
    assert not whole.truncated and (suffix == "h264" or length == round(60 / rate * 24))
    for first in (*range(0, length, 5), -22, -1):
        part = video.read(path, (32, 32), 22, first=first)
        assert torch.equal(part.frames, whole.frames[first:][:22])
        assert (part.first, part.truncated) == (first % length, first % length + 22 < length)


def test_a_part_beyond_either_end_is_as_much_as_there_is():
    frames = numbered(10)
    assert np.array_equal(video.read(frames, (32, 32), 22, first=-22).frames, frames)
    assert video.read(frames, (32, 32), 22, first=40).frames.shape == (0, 32, 32, 3)
    assert video.probe(frames, fps=12, limit=15) == ((32, 32), 15, 12)


def test_a_video_is_cropped_at_its_centre_or_stretched():
    frames = scene()
    assert np.array_equal(video.read(frames, (64, 64), 9, crop=True).frames, frames[:, :, 16:80])
    stretched = [Image.fromarray(frame).resize((64, 64), Image.Resampling.LANCZOS) for frame in frames]
    assert np.array_equal(video.read(frames, (64, 64), 9).frames, stretched)


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif", "a WebP by another name.mp4"])
def test_an_animation_follows_the_duration_of_each_frame(tmp_path, name):
    first, *others = map(Image.fromarray, numbered(3))
    options = {"format": "WEBP", "lossless": True} if "webp" in name.lower() else {}
    first.save(tmp_path / name, save_all=True, append_images=others, duration=[250, 500, 250], **options)
    assert shown(tmp_path / name).frames[:, 0, 0, 0].tolist() == [0] * 6 + [2] * 12 + [4] * 6
    assert shown(tmp_path / name, fps=12).frames[:, 0, 0, 0].tolist() == [0, 0, 2, 2, 4, 4]


def test_an_animation_that_is_cut_short_is_named(tmp_path):
    first, *others = map(Image.fromarray, scene(9))
    first.save(path := tmp_path / "a.webp", save_all=True, append_images=others, duration=41)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(H3Error, match=r"a\.webp.*Give a whole video"):
        video.probe(path)


def test_frames_that_do_not_fit_in_memory_are_refused():
    with pytest.raises(H3Error, match=r"GiB, and that much memory is not free"):
        video.read(numbered(9), (2**22, 2**22), 9)
