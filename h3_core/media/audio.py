"""Reading a waveform or a file's audio as float32 stereo at 32 kHz, which is what the audio VAE takes."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import FPS, SAMPLE_RATE
from .containers import opened
from .footage import File, Footage, is_webp, start_time
from .resample import resample

MAX_CHANNELS = 8

Waveform = Tensor | np.ndarray


class Sound(NamedTuple):
    """Stereo sound at its own sample rate."""

    waveform: Tensor  # float32 [2, N]
    rate: int

    def for_vae(self) -> Tensor:
        """Return it at 32 kHz."""
        return resample(self.waveform, self.rate, SAMPLE_RATE)


def from_waveform(waveform: Waveform, rate: int | None, seconds: float) -> Tensor:
    """Convert the first `seconds` of a waveform shaped [N], [C, N], [N, C] or [1, C, N] to [2, N] at 32 kHz."""
    return original_of_waveform(waveform, rate, seconds).for_vae()


def from_file(path: File, seconds: float) -> Tensor | None:
    """Read the first `seconds` of a file's audio as [2, N] at 32 kHz, or return None if it has no audio."""
    sound = original_of_file(path, seconds)
    return sound.for_vae() if sound else None


def of_video(footage: Footage, first: int, frames: int) -> Tensor | None:
    """Read the sound under `frames` frames of a video from `first` on, as [2, N] at 32 kHz. None if there is none."""
    sound = original_of_video(footage, frames, first)
    return sound.for_vae() if sound else None


def original_of_waveform(waveform: Waveform, rate: int | None, seconds: float) -> Sound:
    """Do what `from_waveform` does, but keep the sample rate."""
    rate = whole_number("sample_rate", SAMPLE_RATE if rate is None else rate, 1000, 768_000)
    audio = waveform.detach().cpu() if isinstance(waveform, Tensor) else torch.from_numpy(waveform.copy())
    audio = _channels_first(audio)[:, : int(seconds * rate)]
    if audio.dtype in (torch.int16, torch.int32):
        audio = audio / (torch.iinfo(audio.dtype).max + 1)
    if not audio.is_floating_point() or not bool((audio.abs() < 16).all()):
        raise H3Error("A waveform has values far outside -1..1. Scale it to that range.")
    audio = audio.float()
    if len(audio) > 2:
        audio = _limit_peak(_to_stereo([_av_frame(audio, rate)], rate))
    return Sound(audio.expand(2, -1).contiguous(), rate)


def original_of_video(footage: Footage, frames: int, first: int = 0) -> Sound | None:
    """Do what `of_video` does, but keep the sample rate. Frames count at 24 a second."""
    if not isinstance(footage, (str, os.PathLike)) or is_webp(footage):
        return None
    return original_of_file(footage, frames / FPS, start_time(footage) + first / FPS)


def original_of_file(path: File, seconds: float, start: float | None = None, skip: int = 0) -> Sound | None:
    """Do what `from_file` does, but keep the sample rate.

    The sound is padded or cut to begin at the timestamp `start`, or `skip` samples after that.
    """
    track = _choose_track(path)
    if track is None:
        return None
    with opened(path) as container:
        frames = container.decode(audio=track)
        first = next(frames)
        rate = first.sample_rate
        delay = 0 if start is None else round(((first.time or 0.0) - start) * rate)
        delay = min(delay - skip, math.ceil(seconds * rate))  # in samples; negative if the track begins earlier
        audio = _to_stereo(chain([first], frames), rate, skip=max(0, -delay), enough_samples=seconds * rate - delay)
    if not audio.numel():
        return None
    if first.layout.nb_channels > 2:
        audio = _limit_peak(audio)
    return original_of_waveform(F.pad(audio, (max(0, delay), 0)), rate, seconds)


def _choose_track(path: File) -> int | None:
    """Return the number of the sound track that a player would choose, among those that FFmpeg can decode.

    Phones record spatial audio in a codec that FFmpeg lacks, beside an ordinary track.
    """
    import av

    with opened(path) as container:
        best = container.streams.best("audio")
        ranks = [
            (av.stream.Disposition.default in stream.disposition, best is not None and stream.index == best.index)
            for stream in container.streams.audio
        ]
    undecodable = 0
    for track in sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True):
        with opened(path) as container:
            try:
                if container.streams.audio[track].codec_context is None:
                    undecodable += 1
                elif next(container.decode(audio=track), None) is not None:
                    return track
            except av.FFmpegError:
                undecodable += 1
    if undecodable:
        raise H3Error(
            f"FFmpeg cannot decode the sound of {path}. Convert it to AAC or WAV, or leave a video's sound out "
            "(audio=False, or soundtrack off on the node)."
        )
    return None


def _channels_first(waveform: Tensor) -> Tensor:
    """Bring any accepted shape to [channels, samples]."""
    audio = waveform[0] if waveform.ndim == 3 and len(waveform) == 1 else waveform
    audio = torch.atleast_2d(audio)
    if audio.ndim == 2 and len(audio) > MAX_CHANNELS:
        audio = audio.T
    if audio.ndim != 2 or len(audio) > MAX_CHANNELS or not audio.numel():
        raise H3Error(
            f"A waveform is shaped {list(waveform.shape)}. Give one sound, [channels, samples], of 1 to 8 channels."
        )
    return audio


def _av_frame(audio: Tensor, rate: int) -> Any:
    """Wrap [channels, samples] in a PyAV frame, taking the channels to be in FFmpeg's default order for that many."""
    import av

    interleaved = audio.T.contiguous().view(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved.numpy(), format="flt", layout=f"{len(audio)}c")
    frame.sample_rate = rate
    return frame


def _to_stereo(frames: Iterable[Any], rate: int, skip: int = 0, enough_samples: float = math.inf) -> Tensor:
    """Join PyAV frames into [2, N] at `rate`, without the first `skip` samples. It stops after `enough_samples`."""
    pieces = [torch.empty(2, 0)]
    samples = 0
    for frame in _ffmpeg_resample(frames, rate):
        if samples + frame.samples > skip:
            piece = frame.to_ndarray()[:, max(0, skip - samples) :]
            pieces.append(torch.from_numpy(piece.copy()).expand(2, -1))
        samples += frame.samples
        if samples >= enough_samples:
            break
    return torch.cat(pieces, dim=1)


def _ffmpeg_resample(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """Convert PyAV frames to float stereo at `rate`. Mono stays mono, because FFmpeg's upmix would make it quieter."""
    import av

    # A stream may change its format part of the way through, and a resampler takes only one format.
    for (channels, *_), same_format in groupby(frames, key=_audio_format):
        resampler = av.AudioResampler("fltp", "mono" if channels == 1 else "stereo", rate)
        for frame in same_format:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)  # flushes it


def _audio_format(frame: Any) -> tuple[int, str, str, int]:
    return frame.layout.nb_channels, frame.layout.name, frame.format.name, frame.sample_rate


def _limit_peak(audio: Tensor) -> Tensor:
    """Scale audio down if it exceeds -1..1, as it may after a downmix, which adds channels up."""
    return audio / audio.abs().max().clamp(min=1)
