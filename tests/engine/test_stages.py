"""H3's public stages. model/test_vaes.py ties the encoders to diffusers, and test_pipeline.py the rest."""

from dataclasses import replace

import psutil
import pytest
import torch

from h3_core import H3Error
from h3_core.architecture import Part
from support import difference, runs
from support.workers import pids

PICTURE = torch.randint(0, 256, (64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def with_only(pool, checkpoint, part):
    return runs.on(
        pool, replace(checkpoint, components={kept: checkpoint.components[kept] for kept in (Part.DIT, part)})
    )


def test_each_stage_needs_only_its_own_file_and_gives_what_the_whole_pipeline_does(pools, checkpoint):
    whole = runs.on(pools(2), checkpoint)
    text, video, audio = (with_only(pools(2), checkpoint, part) for part in Part if part is not Part.DIT)
    conditioning = whole.encode("Cats", {0: PICTURE})
    assert difference(text.encode_prompt("Cats", [PICTURE]), (conditioning.text, conditioning.tags)) == 0
    assert difference(video.encode_video(PICTURE[None]), conditioning.keyframes[0].video) == 0
    clip = whole.generate("Cats", width=96, height=64, frames=22, steps=1)
    assert difference(video.decode_video(clip.latents.video), clip.video) == 0
    assert difference(audio.decode_audio(clip.latents.audio), clip.audio) == 0
    assert audio.encode_audio(clip.audio).shape == clip.latents.audio.shape
    with pytest.raises(H3Error, match="needs H3's video VAE"):
        audio.decode_video(clip.latents.video)


def test_frames_are_delivered_once_even_if_a_worker_dies_meanwhile(pools, checkpoint, caplog):
    h3, delivered = runs.on(pools(1), checkpoint), []
    worker = psutil.Process(pids(h3.pool)[0])

    def on_frames(frames, done):
        if not delivered:
            worker.kill()
        delivered.append(frames.clone())

    video = h3.decode_video(torch.randn(1, 24, 22, 3, 2), on_frames)
    assert "Resuming on new workers" in caplog.text
    assert video.shape == (73, 48, 32, 3) and torch.cat(delivered).equal(video)


@pytest.mark.parametrize(
    ("stage", "arguments", "message"),
    [
        ("encode_prompt", ("Cats", [PICTURE / 255]), r"shown is float32 \[64, 96, 3\]. Give .* uint8"),
        ("encode_video", (PICTURE,), r"uint8 \[64, 96, 3\]. Give .*\[T, H, W, 3\]"),
        ("encode_video", (PICTURE.expand(30, -1, -1, -1),), r"17k\+5 frames. Cut it to 22, or extend it to 39"),
        ("encode_video", (PICTURE[None, :60],), "divide by 16. Resize it to 96x64"),
        ("encode_audio", ("sound.wav",), r"is a str. Give .*\[2, samples\]"),
        ("encode_audio", (torch.zeros(1, 800),), r"\[2, samples\]"),
        ("decode_video", (torch.zeros(1, 16, 6, 2, 2),), r"\[1, 24, t, h, w\]"),
        ("decode_audio", (torch.zeros(1, 32, 2, 0),), r"\[1, 32, 2, A\]"),
    ],
)
def test_a_wrong_tensor_is_refused_with_the_shape_that_is_wanted(
    pools, checkpoint, no_workers, stage, arguments, message
):
    with pytest.raises(H3Error, match=message):
        getattr(runs.on(pools(1), checkpoint), stage)(*arguments)
