"""Reading a waveform or a file's audio as float32 stereo at 32 kHz, which is what the audio VAE takes."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import SAMPLE_RATE
from .containers import opened

MAX_CHANNELS = 8
# torchaudio's resampling filter grows with the product of the two rates, each divided by their common factor.
MAX_FILTER_SIZE = 2**22

Waveform = Tensor | np.ndarray


def from_waveform(waveform: Waveform, rate: int | None, seconds: float) -> Tensor:
    """Convert the first `seconds` of a waveform shaped [N], [C, N], [N, C] or [1, C, N] to [2, N] at 32 kHz."""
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
    return _resample(audio.expand(2, -1), rate)


def from_file(path: str | os.PathLike[str], seconds: float, start: float | None = None) -> Tensor | None:
    """Read the first `seconds` of a file's audio as [2, N] at 32 kHz, or return None if it has no audio.

    `start` is the time in the file at which its video begins. The audio is padded or cut to begin then too.
    """
    with opened(path) as container:
        stream = container.streams.best("audio")
        if stream is None:
            return None
        frames = container.decode(stream)
        first = next(frames, None)
        if first is None:
            return None
        rate = first.sample_rate
        channels = first.layout.nb_channels
        delay = 0  # in samples; negative if the audio begins before the video
        if start is not None and first.time is not None:
            delay = round(min(first.time - start, seconds) * rate)
        audio = _to_stereo(chain([first], frames), rate, enough_samples=seconds * rate - delay)
    if channels > 2:
        audio = _limit_peak(audio)
    audio = F.pad(audio, (delay, 0)) if delay >= 0 else audio[:, -delay:]
    return from_waveform(audio, rate, seconds) if audio.numel() else None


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


def _to_stereo(frames: Iterable[Any], rate: int, enough_samples: float = math.inf) -> Tensor:
    """Join PyAV frames into [2, N] at `rate`. Reading stops once there are `enough_samples`."""
    pieces = [torch.empty(2, 0)]
    samples = 0
    for frame in _ffmpeg_resample(frames, rate):
        pieces.append(torch.from_numpy(frame.to_ndarray().copy()).expand(2, -1))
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


def _resample(audio: Tensor, rate: int) -> Tensor:
    """Resample to 32 kHz with torchaudio, like the official pipeline.

    FFmpeg takes over where torchaudio is missing or its filter would be huge.
    """
    if rate == SAMPLE_RATE:
        return audio.contiguous()
    if rate * SAMPLE_RATE <= MAX_FILTER_SIZE * math.gcd(rate, SAMPLE_RATE) ** 2:
        try:
            from torchaudio.transforms import Resample
        except (ImportError, OSError, RuntimeError):
            pass  # absent, or built for another torch
        else:
            return Resample(rate, SAMPLE_RATE)(audio.contiguous())
    return _to_stereo([_av_frame(audio, rate)], SAMPLE_RATE)
