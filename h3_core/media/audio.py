"""Any sound as stereo at 32 kHz, from its very start."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import H3Error, whole_number
from ..geometry import SAMPLE_RATE
from .containers import opened

MAX_CHANNELS = 8
MAX_FILTER_PHASES = 2**22  # torchaudio's filter grows with both rates over their common factor

Waveform = Tensor | np.ndarray


def from_waveform(waveform: Waveform, rate: int | None, seconds: float) -> Tensor:
    """[N], [C, N], [N, C] or [1, C, N] -> [2, N] for at most that long."""
    rate = whole_number("sample_rate", SAMPLE_RATE if rate is None else rate, 1000, 768_000)
    sound = waveform.detach().cpu() if isinstance(waveform, Tensor) else torch.from_numpy(waveform.copy())
    given = list(sound.shape)
    sound = torch.atleast_2d(sound[0] if sound.ndim == 3 and len(sound) == 1 else sound)
    sound = sound.T if sound.ndim == 2 and len(sound) > MAX_CHANNELS else sound
    if sound.ndim != 2 or len(sound) > MAX_CHANNELS or not sound.numel():
        raise H3Error(f"A waveform is shaped {given}. Give one sound, [channels, samples], of 1 to 8 channels.")
    sound = sound[:, : int(seconds * rate)]
    if sound.dtype in (torch.int16, torch.int32):
        sound = sound / (torch.iinfo(sound.dtype).max + 1)
    if not sound.is_floating_point() or not bool((sound.abs() < 16).all()):
        raise H3Error("A waveform has values far outside -1..1. Scale it to that range.")
    sound = sound.float()
    if len(sound) > 2:
        sound = _within_range(_converted([_frame(sound, rate)], rate, math.inf))
    return _resampled(sound.expand(2, -1), rate)


def from_file(path: str | os.PathLike[str], seconds: float, start: float | None = None) -> Tensor | None:
    """None if it has no sound. `start` is the time in the file at which its picture begins."""
    with opened(path) as container:
        if (stream := container.streams.best("audio")) is None:
            return None
        frames = container.decode(stream)
        if (first := next(frames, None)) is None:
            return None
        rate, channels = first.sample_rate, first.layout.nb_channels
        late = 0 if start is None or first.time is None else round(min(first.time - start, seconds) * rate)
        sound = _converted((frame for own in ([first], frames) for frame in own), rate, seconds * rate - late)
    sound = F.pad(_within_range(sound) if channels > 2 else sound, (max(late, 0), 0))[:, max(-late, 0) :]
    return from_waveform(sound, rate, seconds) if sound.numel() else None


def _frame(sound: Tensor, rate: int) -> Any:
    """With FFmpeg's usual order for that many channels."""
    import av

    frame = av.AudioFrame.from_ndarray(sound.T.reshape(1, -1).numpy(), format="flt", layout=f"{len(sound)}c")
    frame.sample_rate = rate
    return frame


def _converted(frames: Iterable[Any], rate: int, samples: float) -> Tensor:
    """Through FFmpeg, until there are that many samples. Mono stays mono, which FFmpeg would make quieter."""
    import av

    def pieces() -> Iterator[Any]:
        resampler, form = None, None
        for frame in frames:
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):  # streams may change
                yield from resampler.resample(None) if resampler else ()
                resampler = av.AudioResampler("fltp", "mono" if frame.layout.nb_channels == 1 else "stereo", rate)
            yield from resampler.resample(frame) if resampler else ()
        yield from resampler.resample(None) if resampler else ()

    found, count = [torch.empty(2, 0)], 0
    for piece in pieces():
        found.append(torch.from_numpy(piece.to_ndarray().copy()).expand(2, -1))
        if (count := count + piece.samples) >= samples:
            break
    return torch.cat(found, dim=1)


def _within_range(sound: Tensor) -> Tensor:
    """Channels that are mixed down add up."""
    return sound / sound.abs().max().clamp(min=1)


def _resampled(sound: Tensor, rate: int) -> Tensor:
    """By torchaudio's filter, as in the official pipeline; by FFmpeg's where that is absent or would be huge."""
    if rate == SAMPLE_RATE:
        return sound.contiguous()
    if rate * SAMPLE_RATE <= MAX_FILTER_PHASES * math.gcd(rate, SAMPLE_RATE) ** 2:
        try:
            from torchaudio.transforms import Resample
        except (ImportError, OSError, RuntimeError):
            pass  # absent, or built for another torch
        else:
            return Resample(rate, SAMPLE_RATE)(sound.contiguous())
    return _converted([_frame(sound, rate)], SAMPLE_RATE, math.inf)
