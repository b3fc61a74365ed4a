"""What the trained demo's clips mean. diffusers' modules learnt the scene, so it is independent evidence for ours."""

import pytest
import torch

from h3_core import Clip, Continuation, Keyframe, Shot
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.checkpoint.demo import COLOURS, RADIUS
from h3_core.cli.doctor.demo_scene import watch
from support import runs
from training.scene import PERIOD, Ball

SMALL = {"width": 128, "height": 96, "steps": 8}
BALL = Ball("blue", across=0.8, phase=0.6)  # it bounces 8.5 frames in, and then every 21.2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return demo.build(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def trained(folder):
    return open_checkpoint(folder, {})


@pytest.fixture(scope="module")
def h3(pools, trained):
    return runs.on(pools(1), trained)


def drawn(ball, frames):
    return ball.video(128, 96, torch.arange(frames)).permute(1, 2, 3, 0), ball.sound(frames * 4000 // 3)


def scene_of(clip):
    return watch(clip.video, clip.audio)


def test_watching_finds_what_the_script_drew_and_what_is_wrong_with_it():
    video, audio = drawn(BALL, 39)
    scene = watch(video, audio)
    times = [24 * PERIOD * (bounce - BALL.phase) for bounce in (1, 2)]
    assert scene.bounces == pytest.approx(times, abs=0.6) and scene.tones == pytest.approx(times, abs=1)
    assert (scene.across, scene.pan) == pytest.approx((0.8, 0.8), abs=0.01) and not scene.faults("blue")
    assert scene.faults("red") == ["the ball is not red"]
    assert watch(torch.rand_like(video), audio).faults("blue") == ["it shows no ball"]
    assert watch(video, audio.roll(6000)).faults("blue") == ["a bounce has no tone", "a tone has no bounce"]
    assert watch(video, audio.flip(0)).faults("blue") == ["the sound is not where the ball is"]
    assert "the ball does not bounce" in watch(video[:1].expand_as(video), audio).faults("blue")


def test_the_weights_are_small_and_keep_the_released_transformers_shapes(trained, demo_checkpoint):
    dit = trained.dit
    assert demo.WEIGHTS.stat().st_size < 8_000_000
    assert (dit.hidden, dit.blocks, dit.heads, dit.head_dim, dit.ffn, dit.text_dim) == (128, 3, 8, 128, 256, 64)
    assert dit == demo_checkpoint.dit


@pytest.mark.parametrize("colour", COLOURS)
def test_the_prompt_chooses_the_colour(h3, colour):
    assert not scene_of(h3.generate(f"A {colour} ball bounces.", frames=39, seed=3, **SMALL)).faults(colour)


def test_any_other_prompt_still_gives_a_ball_at_the_templates_size(h3):
    scene = scene_of(h3.generate("A bored brass band of cats marches. " * 5, width=320, height=192, frames=39, steps=8))
    assert not scene.faults(scene.colour)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"ulysses": 2}),
        (2, {"ring": 2}),
        (2, {"tensor": 2}),
        (3, {"ulysses": 3}),
        (4, {"ulysses": 2, "tensor": 2}),
        (4, {"ulysses": 2, "ring": 2}),
    ],
    ids=str,
)
def test_the_tone_falls_within_two_frames_of_the_bounce_on_every_layout(pools, trained, ranks, layout):
    scene = scene_of(runs.on(pools(ranks), trained, **layout).generate("A red ball bounces.", frames=56, **SMALL))
    assert len(scene.bounces) >= 2 and not scene.faults("red")
    assert all(min(abs(bounce - tone) for tone in scene.tones) <= 2 for bounce in scene.bounces)


def test_the_wrong_order_of_q_k_and_v_shows(pools, folder):
    wrong = runs.on(pools(1), open_checkpoint(folder, {}, qkv_layout="stacked"))
    assert scene_of(wrong.generate("A red ball bounces.", frames=39, **SMALL)).faults("red")


def test_the_ball_starts_where_the_keyframe_has_it(h3):
    video, audio = drawn(BALL, 39)
    scene = scene_of(h3.generate("A ball bounces.", frames=39, conditions=[Keyframe(video[0])], **SMALL))
    assert not scene.faults("blue") and (scene.track[0] - watch(video, audio).track[0]).norm() < 4  # a quarter radius


def test_a_continued_file_goes_on_as_the_script_would(h3, tmp_path):
    video, audio = drawn(BALL, 73)
    before = Clip(video[:39], audio[:, :52_000], None, {}).save(tmp_path / "before.mp4")
    scene = scene_of(h3.generate("A ball bounces.", frames=56, conditions=[Continuation(before, frames=22)], **SMALL))
    expected = watch(video[17:], audio[:, 22_667:])
    assert not scene.faults("blue") and scene.bounces == pytest.approx(expected.bounces, abs=2)
    assert scene.across == pytest.approx(expected.across, abs=0.05)


@pytest.mark.parametrize(("overlap", "joins"), [(5, True), (22, True), (0, False)], ids=["5", "22", "a cut"])
def test_the_ball_does_not_jump_at_a_films_seam(h3, overlap, joins):
    """The whole film keeps to the one path of the script that its first shot is on.

    The step from frame to frame would not do: the toy jerks by almost a radius after some bounces, within shots too.
    """
    shots = [Shot("A green ball bounces.", frames=39), *[Shot("It goes on.", frames=39, overlap=overlap)] * 2]
    scene = scene_of(h3.film(shots, seed=2, **SMALL))
    first_shot = scene.track[:39]
    frames = torch.arange(len(scene.track))
    heights = [Ball("green", 0, phase / 100).centre(128, 96, frames)[1] for phase in range(100)]
    height = min(heights, key=lambda y: (y[:39] - first_shot[:, 1]).norm())
    path = torch.stack((first_shot[:, 0].mean().expand_as(height), height), dim=1)
    off_path = (scene.track - path).norm(dim=1).max() / (RADIUS * (128 * 96) ** 0.5)
    assert (off_path < 0.5 and not scene.faults("green")) == joins
