"""HEIC photos as libheif writes them, and cropping."""

import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from h3_core import H3Error
from h3_core.media.images import cropped, rgb

COARSE = np.random.default_rng(0).integers(40, 216, (3, 4, 3), dtype=np.uint8)
PHOTO = Image.fromarray(COARSE).resize((256, 128), Image.Resampling.BICUBIC)


def write_heic(path, photo=PHOTO, **options):
    pillow_heif.from_pillow(photo.copy()).save(path, quality=95, **options)
    return path


def error(picture, expected):
    assert picture.size == expected.size
    return np.abs(np.array(picture, float) - np.array(expected)).mean()


@pytest.fixture
def without_plug_in(monkeypatch):
    return lambda: monkeypatch.setitem(sys.modules, "pillow_heif", None)


@pytest.mark.parametrize("orientation", [1, 2, 5, 6])
def test_a_heic_is_read_upright_with_the_plug_in_and_without(tmp_path, without_plug_in, orientation):
    stored = PHOTO.copy()
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    path = write_heic(tmp_path / "IMG_0001.jpg", exif=stored.getexif().tobytes(), thumbnails=[64])
    assert error(rgb(path), ImageOps.exif_transpose(stored)) < 3
    without_plug_in()
    assert error(rgb(path), ImageOps.exif_transpose(stored)) < 3


def test_a_heic_made_of_tiles_is_joined_by_the_plug_in_or_asks_for_it(tmp_path, without_plug_in):
    path = write_heic(tmp_path / "IMG_0001.HEIC", tile_size=64)
    assert b"grid" in path.read_bytes() and error(rgb(path), PHOTO) < 3
    without_plug_in()
    with pytest.raises(H3Error, match=r"made of tiles.*pip install pillow-heif"):
        rgb(path)


def test_an_hdr_heic_is_tone_mapped_with_the_plug_in_and_without(tmp_path, without_plug_in):
    """Grey at 50 nits, which BT.2100's PQ curve stores as 0.4403, and which is 142 where 203 nits are white."""
    pixels = np.full((64, 96, 3), round(0.4403 * 65535), np.uint16)
    tags = {"transfer_characteristics": 16, "color_primaries": 9, "matrix_coefficients": 9, "save_nclx_profile": True}
    pillow_heif.from_bytes("RGB;16", (96, 64), pixels.tobytes()).save(tmp_path / "a.heic", **tags)
    for _ in range(2):
        assert np.abs(np.asarray(rgb(tmp_path / "a.heic"), float) - 255 * (50 / 203) ** (1 / 2.4)).max() < 3
        without_plug_in()


def test_a_heic_that_is_cut_short_is_named(tmp_path, without_plug_in):
    path = write_heic(tmp_path / "IMG_0001.HEIC")
    path.write_bytes(path.read_bytes()[:200])
    for _ in range(2):
        with pytest.raises(H3Error, match=r"Cannot read .*IMG_0001"):
            rgb(path)
        without_plug_in()


@pytest.mark.parametrize(
    ("size", "scaled", "tolerance"),
    [((50, 120), (96, 230), 0), ((333, 100), (213, 64), 0), ((20, 200), (96, 960), 2), ((700, 70), (640, 64), 2)],
)
def test_cropping_gives_the_pixels_of_scaling_the_whole_picture_first(size, scaled, tolerance):
    """Pillow rounds and clips to 8 bits between two passes, whose order it chooses. Each order is up to 1 off."""
    image = Image.fromarray(np.random.default_rng(0).integers(80, 176, (*size[::-1], 3), dtype=np.uint8))
    left, top = (scaled[0] - 96) // 2, (scaled[1] - 64) // 2
    expected = np.array(image.resize(scaled, Image.Resampling.LANCZOS), int)[top : top + 64, left : left + 96]
    assert np.abs(cropped(image, (96, 64)).numpy() - expected).max() <= tolerance


def test_a_thin_picture_is_not_enlarged_before_it_is_cropped():
    """Scaled to cover the clip, it would have 1344 x 134,400,000 pixels."""
    assert (cropped(Image.new("RGB", (1, 100_000), (9, 9, 9)), (1344, 768)) == 9).all()
