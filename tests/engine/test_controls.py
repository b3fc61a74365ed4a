"""What users give a ControlNet: its file, its media and its settings. tests/model/test_controlnet.py has its values."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from h3_core import Control, H3Error
from h3_core.architecture import PRUNED_DIT, PUBLISHED_DIT
from h3_core.checkpoint import demo, demo_controlnet
from h3_core.checkpoint.controlnet import open_controlnet
from h3_core.engine.control_hints import hint_tokens
from h3_core.geometry import ClipShape
from h3_core.inputs.control import EncodedControl
from support import controlnets, difference, holes, media, runs

SHAPE = ClipShape(64, 32, 22)
BLACK = torch.zeros(32, 64, 3)


@pytest.fixture
def resolved(pools, demo_checkpoint):
    return lambda *controls, **options: runs.settled(runs.on(pools(1), demo_checkpoint), controls=controls, **options)


@pytest.fixture
def shown(resolved):
    """Gives the frames that the VAE is shown for a control, and the warnings."""

    def frames_and_warnings(control, shape=SHAPE):
        sampling, frames = resolved(control), []
        warnings = sampling.warnings()

        def encode(pixels):
            frames.append(pixels.float() / (1 if pixels.is_floating_point() else 255))
            return torch.zeros(1, 24, *shape.latent_size)

        hint_tokens(sampling.controls[0], shape, encode, lambda *texts: warnings.extend(texts))
        return frames, warnings

    return frames_and_warnings


def counting(frames, height=32, width=64):
    """Frame n has the grey level 4n."""
    return (4 * torch.arange(frames, dtype=torch.uint8)).view(-1, 1, 1, 1).expand(-1, height, width, 3)


def frame_numbers(frames):
    return (frames.mean((1, 2, 3)) * 255 / 4).round().int().tolist()


@pytest.mark.parametrize(
    ("length", "first_frame", "expected", "warns"),
    [
        (40, 0, [*range(22)], False),
        (40, 10, [*range(10, 32)], False),
        (20, 0, [*range(20), 19, 19], False),
        (3, 0, [0, 1, *[2] * 20], True),
        (3, 10, [2] * 22, True),
    ],
)
def test_a_control_video_is_cut_to_the_clip_or_holds_its_last_frame(shown, length, first_frame, expected, warns):
    [frames], warnings = shown(Control("demo", counting(length), first_frame=first_frame))
    assert frame_numbers(frames) == expected
    assert ["last frame is held" in warning for warning in warnings] == [True] * warns


def test_a_file_at_another_rate_and_size_is_brought_to_the_clips(shown, tmp_path):
    path = media.write_media(tmp_path / "depth 深度.mp4", counting(60, 64, 128).numpy(), fps=48)
    [frames], warnings = shown(Control("demo", path))
    assert frames.shape == (22, 32, 64, 3) and not warnings
    assert np.allclose(frame_numbers(frames), range(0, 44, 2), atol=1)


def test_another_aspect_ratio_is_cropped_at_the_centre_with_a_warning(shown):
    portrait = torch.zeros(128, 64, 3)
    portrait[40:88] = 1
    [frames], [warning] = shown(Control("demo", portrait))
    assert frames.min() == 1 and "75% of it is cropped" in warning


def test_every_form_of_a_mask_makes_the_same_holes(shown, tmp_path):
    mask = torch.zeros(32, 64)
    mask[8:20, 16:40] = 1
    picture = Image.fromarray((255 * mask).byte().numpy())
    picture.save(tmp_path / "mask.png")
    picture.convert("1").save(tmp_path / "one bit.png")
    expected = torch.where(mask[..., None] > 0, controlnets.PIXEL_MEAN, 1.0).expand(22, -1, -1, -1)
    forms = [mask.bool(), mask.byte(), (255 * mask).byte(), 0.4 + 0.2 * mask, mask.numpy(), mask.expand(22, -1, -1)]
    for form in [*forms, picture, [picture] * 22, tmp_path / "mask.png", str(tmp_path / "one bit.png")]:
        [frames], warnings = shown(Control("demo", mask=form, source=1 + BLACK))
        assert difference(frames, expected) == 0 and not warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask": torch.ones(32, 64)}, "a mask but no source"),
        ({"mask": torch.zeros(32, 64), "source": BLACK}, "mask is all black"),
        ({"video": BLACK, "start": 0.401, "end": 0.402}, "no step lies between"),
    ],
)
def test_a_setting_that_will_disappoint_gets_a_warning(shown, settings, message):
    _, [warning] = shown(Control("demo", **settings))
    assert message in warning


@pytest.mark.parametrize(
    ("control", "message"),
    [
        ("demo", "list of Control"),
        (Control("demo"), "nothing to follow"),
        (Control("demo", BLACK, source=BLACK), "a source but no mask"),
        (Control("demo", "missing.mp4"), "missing.mp4"),
        (Control("demo", 7), "The control video is 7"),
        (Control("demo", []), "has no frames"),
        (Control("demo", torch.zeros(22, 3, 32, 64)), r"shaped \[22, 3, 32, 64\]"),
        (Control("demo", mask=torch.zeros(5)), r"mask is shaped \[5\]"),
        (Control("demo", BLACK, strength=math.nan), "strength is nan"),
        (Control("demo", BLACK, start=0.8, end=0.2), "start is 0.8 and its end is 0.2"),
        (Control("demo", BLACK, end=80), "end is 80"),
        (Control("demo", BLACK, first_frame=-1), "first_frame is -1"),
        (Control("missing.safetensors", BLACK, strength=0), "Cannot read .*missing.safetensors"),
        (Control(None, BLACK), "file is None"),
        (EncodedControl("demo", BLACK, places=(0, 1, 3)), "rising from 0"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(resolved, no_workers, control, message):
    with pytest.raises(H3Error, match=message):
        resolved(control)


def test_a_controlnet_at_strength_0_is_left_out(resolved):
    assert resolved(Control("demo", BLACK, strength=0)).controls == ()


def test_a_finished_hint_of_another_shape_is_refused_with_the_shape_wanted(shown):
    with pytest.raises(H3Error, match=r"is shaped \[1, 24, 2, 2, 4\].* needs \[1, 24 or 49, 7, 2, 4\]"):
        shown(EncodedControl("demo", lambda shape: torch.zeros(1, 24, 2, 2, 4)))


def test_files_that_do_not_suit_the_transformer_are_refused_by_cause(pools, pipeline, checkpoint, lora, tmp_path):
    state = controlnets.invent(pipeline.transformer, blocks=2)
    pruned = {name: x[:, :8] if name.endswith("adaln_proj.linear.weight") else x for name, x in state.items()}
    incomplete = {name: x for name, x in state.items() if name != "control_blocks.1.after_proj.bias"}
    without_inpainting = controlnets.invent(pipeline.transformer, blocks=2, channels=24)
    files = {
        "goes only with the demo model": "demo",
        "is not a Fun ControlNet": lora.path,
        "128 wide, and this one is 64": demo_controlnet.write(tmp_path / "wide", demo.DIT),
        "not pruned alike. Use the ControlNet that is not pruned": controlnets.save(tmp_path / "pruned", pruned),
        "1 missing, starting with control_blocks.1.after": controlnets.save(tmp_path / "incomplete", incomplete),
        r"blocks at \[0, 10\]": controlnets.save(tmp_path / "deeper", state, (0, 10)),
        "blocks at 'first'": controlnets.save(tmp_path / "garbled", state, control_blocks_places="first"),
        "unknown inpaint_masked_pixel_mode": controlnets.save(tmp_path / "new", state, inpaint_masked_pixel_mode="?"),
        "not trained to paint in": controlnets.save(tmp_path / "plain", without_inpainting),
    }
    for message, file in files.items():
        with pytest.raises(H3Error, match=message):
            runs.settled(runs.on(pools(1), checkpoint), controls=[Control(file, BLACK, BLACK[..., 0], BLACK)])


@pytest.mark.parametrize(("int8", "published_bytes"), [(False, 4_222_169_456), (True, 2_296_635_360)])
def test_a_file_as_large_as_the_published_version_1_is_read_whole(tmp_path, int8, published_bytes):
    path = holes.write_hollow(tmp_path / "union.safetensors", controlnets.true_size(blocks=5, int8=int8))
    assert path.stat().st_size == pytest.approx(published_bytes, abs=2000)  # the header's spelling may differ
    config = open_controlnet(path, PRUNED_DIT).config
    assert (config.places, config.grey_holes) == ((0, 10, 20, 30, 40), False)
    with pytest.raises(H3Error, match="Use the ControlNet that is not pruned"):
        open_controlnet(path, PUBLISHED_DIT)


def test_ten_blocks_are_version_2_even_without_metadata(tmp_path):
    path = holes.write_hollow(tmp_path / "union.safetensors", controlnets.true_size(blocks=10, time_dim=2688))
    config = open_controlnet(path, PUBLISHED_DIT).config
    assert (config.places, config.grey_holes) == (tuple(range(0, 50, 5)), True)
    with pytest.raises(H3Error, match="Use the ControlNet with pruned in its name"):
        open_controlnet(path, PRUNED_DIT)


def test_the_demos_controlnet_steers_the_demo(pools, demo_checkpoint):
    h3 = runs.on(pools(1), demo_checkpoint)
    pictures = torch.rand(2, 64, 96, 3, generator=torch.Generator().manual_seed(0))
    (first, report), (second, _) = (runs.sample(h3, controls=[Control("demo", picture)]) for picture in pictures)
    assert difference(first, second) > 0.1
    assert json.loads(json.dumps(report))["controls"][0]["blocks"] == [0, 1, 2]
