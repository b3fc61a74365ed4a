import random

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as official

from h3_core import H3Error, Latents
from h3_core.geometry import ClipShape, resolve_shape, still_shape


@pytest.mark.parametrize(
    ("ratio", "size"),
    [
        (None, (1344, 768)),
        ("21:9", (1536, 672)),
        ("4:3", (1024, 768)),
        ("1:1", (768, 768)),
        ("9:16", (768, 1344)),
        (2, (1440, 704)),
    ],
)
def test_an_aspect_ratio_gives_the_official_canvas(ratio, size):
    assert resolve_shape(aspect_ratio=ratio) == ClipShape(*size, 124)


def test_canvases_and_lengths_agree_with_diffusers():
    chance = random.Random(0)
    for _ in range(500):
        picture, edge, frames = (
            (chance.randint(300, 1200), chance.randint(300, 1200)),
            chance.randint(32, 768),
            chance.randint(1, 400),
        )
        shape = resolve_shape(aspect_ratio="auto", short_edge=edge, frames=frames, keyframe_size=picture)
        assert (shape.height, shape.width) == official.resolve_canvas_size(*picture, 32, edge, 768 * 1344)
        assert shape.frames == official.align_num_frames(frames, 17, 5)
        assert shape.latent_size[0] == official.video_latent_num_frames(shape.frames, 17, 5)
        assert shape.audio_frames == official.audio_latent_num_frames(shape.frames)


def test_seconds_round_up_to_the_grid():
    assert [resolve_shape(seconds=seconds).frames for seconds in (0.01, 4, 5, 10, 15)] == [5, 107, 124, 243, 362]


def test_a_larger_short_edge_is_not_undone_by_the_area_cap():
    assert resolve_shape(aspect_ratio="4:3", short_edge=1152) == ClipShape(1536, 1152, 124)


def test_off_grid_values_snap_with_a_notice(caplog):
    assert resolve_shape(width=1280, height=720, frames=120) == ClipShape(1280, 704, 124)
    assert "1280x720 becomes 1280x704" in caplog.text and "120 becomes 124" in caplog.text


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"width": 64.5, "height": 64}, "whole number"),
        ({"width": 64, "height": 64, "short_edge": 64}, "size is given twice"),
        ({"width": 64, "height": 64, "aspect_ratio": "1:1"}, "size is given twice"),
        ({"frames": 22, "seconds": 1}, "length is given twice"),
        ({"aspect_ratio": "wide"}, "like 16:9"),
        ({"aspect_ratio": "1:0"}, "like 16:9"),
        ({"aspect_ratio": "nan"}, "1:4 to 4:1"),
        ({"keyframe_size": (1000, 100)}, "keyframe is 1000x100"),
        ({"seconds": float("inf")}, "above 0"),
        ({"seconds": 1e9}, "limit is 150"),
        ({"frames": True}, "whole number"),
        ({"short_edge": 8000}, "too large"),
    ],
)
def test_an_impossible_size_is_explained(request_, message):
    with pytest.raises(H3Error, match=message):
        resolve_shape(**request_)


@pytest.mark.parametrize(
    ("video", "audio", "rule"),
    [
        ((1, 24, 2, 2), (1, 32, 2, 8), "video has 4 axes, and needs 5"),
        ((1, 24, 2, 2, 2), (32, 2, 8), "audio has 3 axes, and needs 4"),
        ((3, 24, 2, 2, 2), (3, 32, 2, 8), "batch of 3, and needs to be a batch of 1"),
        ((1, 24, 2, 2, 2), (1, 32, 2, 0), "axis 3 of the audio is empty"),
        ((1, 24, 2, 2, 2), (1, 32, 1, 8), "1 stereo channels, and needs 2"),
    ],
)
def test_latents_that_are_no_clip_are_told_the_rule_and_the_number(video, audio, rule):
    with pytest.raises(H3Error, match=rule):
        ClipShape.of(Latents(torch.zeros(video), torch.zeros(audio)))


def test_a_still_keeps_a_size_that_divides_by_16():
    """ComfyUI's still template has a latent of 46x81, with two audio latents."""
    shape = still_shape(width=1296, height=728)
    assert (shape.latent_size, shape.grid, shape.audio_frames) == ((1, 46, 81), (1, 23, 41), 2)
