"""Choosing a file's sound track, reading part of it, and resampling it."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
import torchaudio

from h3_core import H3Error
from h3_core.media import audio
from support import difference
from support.media import tone, write_media


def noise(samples):
    return 0.2 * torch.randn(2, samples, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000, 192_000])
def test_resampling_equals_torchaudios_which_the_official_pipeline_uses(rate):
    sound = noise(rate // 4 + 1)
    expected = torchaudio.transforms.Resample(rate, 32_000, dtype=torch.float64)(sound.double())
    resampled = audio.from_waveform(sound, rate, 1)
    assert resampled.shape == expected.shape and difference(resampled, expected.float()) < 1e-6


def test_the_sound_under_later_frames_is_in_step_with_them(tmp_path):
    sound = noise(96_000)
    path = write_media(tmp_path / "a.mov", np.zeros((48, 32, 32, 3), np.uint8), sound=sound, rate=48_000, delay=0.25)
    samples, rate = audio.original_of_video(path, frames=12, first=30)
    assert rate == 48_000 and torch.equal(samples, sound[:, 48_000:72_000])
    assert torch.equal(audio.original_of_file(path, 0.5, skip=1001).waveform, sound[:, 1001:25_001])
    assert audio.of_video(np.zeros((5, 32, 32, 3), np.uint8), 0, 5) is None


def write_tracks(path, codecs, default):
    """Track n holds a tone of 200·n Hz. `codecs` has the tag that each track's codec is given afterwards."""
    with av.open(str(path), "w") as file:
        streams = [file.add_stream("pcm_f32le", rate=32_000, layout="mono") for _ in codecs]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value if index == default else 0
        for number, stream in enumerate(streams, 1):
            frame = av.AudioFrame.from_ndarray(tone(32_000, 0.1, 200 * number)[None].numpy(), "flt", "mono")
            frame.sample_rate, frame.time_base, frame.pts = 32_000, Fraction(1, 32_000), 0
            file.mux(stream.encode(frame) + stream.encode(None))
    first, *rest = path.read_bytes().split(KNOWN)
    path.write_bytes(first + b"".join(codec + piece for codec, piece in zip(codecs, rest, strict=True)))
    return path


KNOWN, UNKNOWN = b"A_PCM/FLOAT/IEEE", b"A_SPATIAL/AUDIO1"


@pytest.mark.parametrize(
    ("codecs", "default", "heard"),
    [((KNOWN, KNOWN), 0, 1), ((KNOWN, KNOWN), 1, 2), ((UNKNOWN, KNOWN), 0, 2), ((KNOWN, UNKNOWN), 1, 1)],
)
def test_the_default_track_is_used_unless_it_cannot_be_decoded(tmp_path, codecs, default, heard):
    sound = audio.from_file(write_tracks(tmp_path / "a.mkv", codecs, default), 1)
    assert torch.equal(sound, tone(32_000, 0.1, 200 * heard).expand(2, -1))


def test_sound_that_cannot_be_decoded_is_not_taken_for_silence(tmp_path):
    with pytest.raises(H3Error, match=r"cannot decode the sound of .*a\.mkv.*audio=False"):
        audio.from_file(write_tracks(tmp_path / "a.mkv", (UNKNOWN, UNKNOWN), 0), 1)
