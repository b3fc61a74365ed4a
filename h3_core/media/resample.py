"""Changing a sound's sample rate with the windowed sinc filter that the official pipeline gets from torchaudio.

ComfyUI no longer installs torchaudio, and FFmpeg's resampler has another filter, which would give other latents.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ZERO_CROSSINGS = 6  # of the sinc, on each side, under its Hann window
PASSBAND = 0.99  # as a share of the lower of the two Nyquist frequencies


def resample(audio: Tensor, rate: int, new_rate: int) -> Tensor:
    """Resample float32 [channels, samples]. The sound is taken to be silent before its start and after its end."""
    if rate == new_rate:
        return audio.contiguous()
    # The pattern of input and output samples repeats after `inputs` of the one and `outputs` of the other.
    inputs, outputs = (value // math.gcd(rate, new_rate) for value in (rate, new_rate))
    cutoff = PASSBAND * min(1, new_rate / rate)
    reach = math.ceil(ZERO_CROSSINGS / cutoff)  # in input samples
    taps = range(-reach, reach + 1)

    times = torch.arange(outputs) * inputs  # of one period's output samples, in 1/outputs of an input sample
    preceding = times // outputs  # the input sample at or before each
    distance = cutoff * (torch.tensor(taps)[:, None] - (times % outputs).double() / outputs)
    window = torch.cos(math.pi / 2 * distance / ZERO_CROSSINGS).square() * (distance.abs() < ZERO_CROSSINGS)
    weights = (cutoff * distance.sinc() * window).float()  # [taps, outputs]

    channels, samples = audio.shape
    periods = math.ceil(samples / inputs)
    padded = F.pad(audio, (reach, periods * inputs - samples + reach))
    result = audio.new_zeros(channels, periods, outputs)
    for tap, tap_weights in zip(taps, weights, strict=True):
        by_period = padded.narrow(1, reach + tap, periods * inputs).unflatten(1, (periods, inputs))
        result.addcmul_(by_period[:, :, preceding], tap_weights)
    return result.flatten(1)[:, : math.ceil(samples * outputs / inputs)].contiguous()
