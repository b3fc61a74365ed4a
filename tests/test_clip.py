import math
import pickle
import weakref

import numpy as np
import pytest
import torch

from h3_core import H3, Clip, H3Error
from support import difference, runs
from support.media import read_mp4

FRAMES, FLASH = 56, 36  # the flash and its beep come 1.5 s in


@pytest.fixture
def made():
    video = torch.tensor([0.8, 0.2, 0.1]).repeat(FRAMES, 64, 96, 1)
    video[FLASH] = 1.0
    audio = torch.zeros(2, 93 * 800)
    audio[0, 48_000:49_000] = 0.5 * torch.sin(2 * math.pi * 1000 * torch.arange(1000) / 32_000)
    return Clip(video, audio, None, {})


def test_picture_and_sound_are_saved_in_sync(made, tmp_path):
    frames, sound, facts = read_mp4(made.save(tmp_path / "new 文件夹" / "file:100% a.b.mp4"))
    assert (facts["codecs"], facts["fps"], facts["rate"], facts["layout"]) == (("h264", "aac"), 24, 32_000, "stereo")
    assert facts["seconds"] == pytest.approx((FRAMES / 24,) * 2, abs=1e-3)
    assert frames.shape == made.video.shape and (frames - made.video).abs().max() < 4 / 255
    lags = [float(sound[0, 48_000 + lag : 49_000 + lag] @ made.audio[0, 48_000:49_000]) for lag in range(-1500, 1500)]
    assert lags.index(max(lags)) == 1500 and sound[1].abs().max() < 0.01


def test_the_same_clip_gives_the_same_file_whatever_was_in_memory_before(tmp_path):
    """It can fail only on a processor with AVX-512."""
    clip, files = Clip(torch.rand(FRAMES, 32, 64, 3), torch.zeros(2, 93 * 800), None, {}), set()
    for _ in range(6):
        litter = [np.random.randint(-300, 300, size, np.int32) for size in range(300, 25_000, 40)]
        del litter[:-1]  # the last keeps the others' room in the heap
        files.add(clip.save(tmp_path / "clip.mp4").read_bytes())
    assert len(files) == 1


def test_a_write_that_the_system_refuses_half_way_leaves_the_old_file_and_nothing_else(made, tmp_path):
    resource = pytest.importorskip("resource")
    size = made.save(tmp_path / "clip.mp4").stat().st_size
    (tmp_path / "clip.mp4").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(H3Error, match="Free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))
        try:
            made.save(tmp_path / "clip.mp4")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_so_does_an_interrupted_save_and_until_the_end_the_name_holds_the_old_file(made, tmp_path):
    class Interrupting(torch.Tensor):
        def __iter__(self):
            yield from made.video[:50]
            assert (tmp_path / "clip.mp4").read_bytes() == b"old"
            raise KeyboardInterrupt

    (tmp_path / "clip.mp4").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        Clip(made.video.as_subclass(Interrupting), made.audio, None, {}).save(tmp_path / "clip.mp4")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_generate_writes_the_same_file_as_it_decodes_and_keeps_a_clip_that_it_cannot_write(pools, checkpoint, tmp_path):
    h3, options = runs.on(pools(1), checkpoint), {"width": 64, "height": 32, "frames": 56, "steps": 1}
    clip = h3.generate("Cats", **options, output=tmp_path / "early.mp4")
    assert difference(*(read_mp4(path)[:2] for path in (tmp_path / "early.mp4", clip.save(tmp_path / "late.mp4")))) == 0
    with pytest.raises(H3Error, match="Could not write") as raised:
        h3.generate(
            "Cats", **options, output=tmp_path / "gone" / "x.mp4", on_step=lambda *_: (tmp_path / "gone").rmdir()
        )
    assert difference(raised.value.clip.video, clip.video) == 0


def test_frames_that_went_to_a_file_are_not_kept_and_decode_again_even_after_the_pool_has_ended(tmp_path):
    options = {"width": 64, "height": 32, "frames": 39, "steps": 1}
    with H3.load("demo", devices="cpu", progress=False) as h3:
        expected = h3.generate("Cats", **options).video
        early, late = (h3.generate("Cats", **options, output=tmp_path / "clip.wav") for _ in range(2))
        assert not [value for value in vars(late).values() if isinstance(value, torch.Tensor) and value.ndim == 4]
        assert early.video.equal(expected)
    pool = weakref.ref(h3.pool)
    del h3
    assert pool() is None and pickle.loads(pickle.dumps(late)).video.equal(expected)
