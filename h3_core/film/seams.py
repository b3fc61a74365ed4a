"""Joining the sound of shots, so that it has no click and stays with the picture.

A shot's sound is a whole number of 25 ms latents, so it is up to 8.3 ms longer or shorter than its frames. Laid end to
end, the sounds would drift. So each is placed at the sample on which its shot's first frame falls.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..geometry import AUDIO_HOP, SAMPLE_RATE
from ..media.writer import sample_at
from .shots import Span

# In an overlap both shots have the same sound, nearly, and one fades into the other. The fade ends one latent before
# the earlier shot does, since that shot's last samples may be missing. Both fit into the shortest overlap, of 208 ms.
CROSS_FADE = 3 * AUDIO_HOP
HANDOVER = CROSS_FADE + AUDIO_HOP  # the samples before a seam in which the later shot is already heard
CUT_FADE = SAMPLE_RATE // 200  # at a cut, one sound fades out and the next fades in, for 5 ms each


def joined_sound(spans: Sequence[Span], sounds: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the film's sound as one piece for each shot. `sounds` are the shots' own, [2, N] at 32 kHz.

    A piece ends with its shot's last frame, or a little before if the next shot continues it.
    """
    held_back = torch.empty(2, 0)
    for index, (span, sound) in enumerate(zip(spans, sounds, strict=True)):
        following = spans[index + 1] if index + 1 < len(spans) else None
        start, seam, end = (sample_at(frame, SAMPLE_RATE) for frame in (span.start, span.first_shown, span.end))
        sound = sound[:, : end - start].clone()
        if index > 0 and not span.overlap:
            sound[:, :CUT_FADE] *= _rise(CUT_FADE)
        if following and not following.overlap:
            sound[:, -CUT_FADE:] *= _rise(CUT_FADE).flip(0)
        sound = F.pad(sound, (0, end - start - sound.shape[1]))
        if span.overlap:
            sound = sound[:, seam - start - HANDOVER :]
            # The weights add up to 1, which keeps the level of two sounds that are alike.
            sound[:, :CROSS_FADE] = held_back[:, :CROSS_FADE].lerp(sound[:, :CROSS_FADE], _rise(CROSS_FADE))
        if following and following.overlap:
            sound, held_back = sound[:, :-HANDOVER], sound[:, -HANDOVER:]
        yield sound


def _rise(samples: int) -> Tensor:
    """Return half a cosine that rises from 0 to 1."""
    return 0.5 - 0.5 * torch.cos(torch.linspace(0, math.pi, samples))
