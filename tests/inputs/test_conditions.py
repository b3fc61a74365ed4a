import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import H3Error, Keyframe, Reference
from h3_core.geometry import ClipShape
from h3_core.inputs.conditions import fit_keyframes, leading_size, load_keyframes, prepare_inputs

SHAPE = ClipShape(64, 32, 22)
GREY = np.random.default_rng(0).integers(0, 256, (32, 64), dtype=np.uint8)
PICTURE, VALUES = Image.fromarray(GREY), torch.from_numpy(GREY) / 255
FORMS = {
    "grey": PICTURE,
    "palette": PICTURE.convert("P"),
    "rgba": PICTURE.convert("RGBA"),
    "cmyk": PICTURE.convert("CMYK"),
    "16-bit": Image.fromarray(GREY.astype(np.uint16) * 257),
    "16-bit array": GREY.astype(np.uint16) * 257,
    "grey with alpha": PICTURE.convert("LA"),
    "floating point": Image.fromarray(VALUES.numpy()),
    "array": GREY,
    "two axes": VALUES,
    "one channel": VALUES[None, :, :, None],
    "four channels": torch.stack([VALUES] * 3 + [1 - VALUES], dim=-1).double(),
}


def fitted(*keyframes):
    return fit_keyframes(load_keyframes(keyframes), SHAPE)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_picture_gives_the_same_pixels(form):
    assert fitted(Keyframe(FORMS[form]))[0].equal(torch.from_numpy(GREY)[..., None].expand(-1, -1, 3))


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "照片 1.png", exif=exif)
    assert fitted(Keyframe(tmp_path / "照片 1.png"))[0][..., 0].equal(torch.from_numpy(GREY))


def test_keyframes_take_time_order_and_the_earliest_sets_the_canvas():
    keyframes = Keyframe(torch.zeros(9, 9), -1), Keyframe(torch.ones(10, 30), 8), Keyframe(torch.zeros(7, 7), -3)
    assert list(fitted(*keyframes)) == [8, 19, 21] and leading_size(load_keyframes(keyframes)) == (30, 10)


@pytest.mark.parametrize(
    ("keyframes", "message"),
    [
        ([Keyframe(PICTURE, 21), Keyframe(PICTURE, -1)], "Two keyframes are at frame 21"),
        ([Keyframe(PICTURE, -23)], "has 22 frames"),
        ([Keyframe(PICTURE, 0.5)], "whole number"),
        ([Keyframe(torch.zeros(2, 8, 8, 3))], "batch of 2"),
        ([Keyframe(torch.zeros(3, 32, 64))], "height, width, channels"),
        ([Keyframe(VALUES * 255)], "outside 0..1"),
        ([Keyframe(VALUES * float("nan"))], "outside 0..1"),
        ([Keyframe(__file__)], "Cannot read the picture"),
        ([Keyframe(np.array([["red"]]))], "Cannot read the picture"),
        ([Keyframe(None)], "a PIL image, a tensor or a path"),
    ],
)
def test_a_bad_keyframe_is_explained(keyframes, message):
    with pytest.raises(H3Error, match=message):
        fitted(*keyframes)


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (8000, 6000)])
def test_a_tiny_or_a_huge_picture_fills_the_canvas(size):
    picture = Image.new("RGB", size, (200, 100, 50))
    scene = prepare_inputs(
        [Keyframe(picture), Keyframe(picture, -1), Reference.image(picture)], short_edge=64, frames=22
    )
    assert all(own.shape == (scene.shape.height, scene.shape.width, 3) for own in scene.keyframes.values())
    for pixels in (*scene.keyframes.values(), scene.references[0].pixels):
        assert pixels.flatten(0, 1).unique(dim=0).tolist() == [[200, 100, 50]] and max(pixels.shape) <= 256


def test_a_half_downloaded_picture_and_one_of_billions_of_pixels_are_explained(tmp_path):
    PICTURE.save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:-500])
    (tmp_path / "bomb.pgm").write_bytes(b"P5 60000 60000 255 ")
    with Image.open(path) as unread:
        for given, message in ((path, "truncated"), (unread, "truncated"), (tmp_path / "bomb.pgm", "exceeds limit")):
            with pytest.raises(H3Error, match=message):
                fitted(Keyframe(given))
