"""Joining videos that already exist."""

from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from h3_core import H3Error, Latents, Reference
from h3_core.film import join
from h3_core.film.join import join_clips
from h3_core.media.output import Output
from support.media import tone, write_media


def numbered(first, count, size=(32, 48)):
    """Frames whose grey level is their number."""
    return np.stack([np.full((*size, 3), number, np.uint8) for number in range(first, first + count)])


def read(path):
    """Each frame's grey level, and the left channel."""
    with av.open(str(path)) as file:
        levels = [round(frame.to_ndarray(format="rgb24").mean()) for frame in file.decode(video=0)]
    with av.open(str(path)) as file:
        planar = av.AudioResampler("fltp")
        pieces = [piece.to_ndarray()[0] for frame in file.decode(audio=0) for piece in planar.resample(frame)]
    return levels, torch.from_numpy(np.concatenate(pieces))


def test_a_video_that_was_cut_into_overlapping_parts_is_put_back_together(tmp_path, monkeypatch):
    monkeypatch.setattr(join, "FRAMES_AT_ONCE", 16)
    sound = tone(32_000, 3, 333).expand(2, -1)
    first = write_media(tmp_path / "first.mov", numbered(0, 46), sound=sound[:, : 46 * 4000 // 3], rate=32_000)
    second = Reference.video(numbered(24, 48), audio=sound[:, 32_000:])
    levels, heard = read(join_clips([first, second], tmp_path / "joined.mkv", 22, quality="lossless"))
    assert levels == list(range(72))
    assert len(heard) == 96_000 and (heard - sound[0]).abs().max() < 1e-4


def test_a_silent_video_of_another_size_and_rate_is_fitted_to_the_last(tmp_path, caplog):
    first = write_media(tmp_path / "first.mov", numbered(0, 48, (70, 100)), fps=48)
    second = Reference.video(numbered(100, 24), audio=tone(32_000)[None])
    levels, heard = read(join_clips([first, second], tmp_path / "joined.mkv", 0, quality="lossless"))
    assert len(levels) == 48 and max(levels[:24]) < 48 and levels[24:] == list(range(100, 124))
    assert not heard[:32_000].any() and heard[32_000:].std() > 0.3
    assert "Clip 1 is 100x70" in caplog.text


def test_an_output_that_is_to_hold_no_recipe_has_none(tmp_path):
    output = Output.of(tmp_path / "joined.mp4")
    for holds_recipe in (True, False):
        path = join_clips([numbered(0, 6), numbered(1, 6)], replace(output, holds_recipe=holds_recipe), 5)
        assert (b"h3_pool_recipe" in path.read_bytes()) == holds_recipe


@pytest.mark.parametrize(
    ("clips", "message"),
    [
        ([numbered(0, 30)], "two or more"),
        ([numbered(0, 30), numbered(0, 5)], "Clip 2 has 5 frames, fewer than the overlap of 22"),
        ([Latents(torch.zeros(1, 24, 7, 2, 2), torch.zeros(1, 32, 2, 37)), numbered(0, 30)], "Decode it first"),
    ],
)
def test_what_cannot_be_joined_is_named_and_nothing_is_written(tmp_path, clips, message):
    with pytest.raises(H3Error, match=message):
        join_clips(clips, tmp_path / "joined.mp4")
    assert not list(tmp_path.iterdir())
