"""Joining finished videos, of which each continues the one before it. No network is needed."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ..clip import Clip
from ..engine.recipe import join_recipe
from ..errors import H3Error, PathLike
from ..geometry import FPS, SAMPLE_RATE, ClipShape
from ..inputs.clips import AnyClip, ForeignClip, at_model_rate, open_clip
from ..inputs.references import Reference
from ..media.output import Output, checked_output
from ..media.video import Poll
from ..media.writer import ClipWriter, sample_at
from .seams import joined_sound
from .shots import DEFAULT_OVERLAP, Span, checked_overlap

log = logging.getLogger("h3_pool")

FRAMES_AT_ONCE = 5 * FPS  # so that memory does not grow with a video's length


def join_clips(
    clips: Iterable[AnyClip],
    output: PathLike | Output,
    overlap: int = DEFAULT_OVERLAP,
    *,
    quality: str | None = None,
    bit_depth: int | None = None,
    on_frames: Callable[[int, int], object] = lambda done, total: None,
    poll: Poll = lambda: None,
) -> Path:
    """Write videos one after another, without the first `overlap` frames of each later one, and return the path.

    The result has the last video's size, 24 frames a second, and sound at 32 kHz that is cross-faded at each seam.
    """
    target = checked_output(output, quality, bit_depth)
    given, overlap = list(clips), checked_overlap(overlap)
    videos = [_opened(f"clip {number}", clip, poll) for number, clip in enumerate(given, 1)]
    spans = _lay_out(videos, overlap)
    size = videos[-1].size
    shape = ClipShape(*size, spans[-1].end)
    for number, video in enumerate(videos, 1):
        if video.size != size:
            log.warning("Clip %d is %dx%d, so it is scaled and cropped to %dx%d.", number, *video.size, *size)

    recipe = join_recipe(given, overlap) if target.holds_recipe else None  # it hashes any frames in memory
    with ClipWriter(target, shape, SAMPLE_RATE, recipe) as writer:
        for video, span, sound in zip(videos, spans, joined_sound(spans, map(_sound_of, videos)), strict=True):
            writer.add_sound(sound)
            for first in range(span.overlap, span.frames, FRAMES_AT_ONCE) if writer.takes_frames else ():
                pixels = video.pixels(first, FRAMES_AT_ONCE, shape, poll).frames
                for frame in pixels.split(1):
                    poll()
                    writer.add_frames(frame / 255)
                on_frames(span.start + first + len(pixels), shape.frames)
    return target.first_file(shape.frames)


def _opened(name: str, clip: AnyClip, poll: Poll) -> ForeignClip:
    if isinstance(clip, Clip):
        clip = Reference.video(clip.video, audio=clip.audio if clip.audio.numel() else False)
    video = open_clip(name, clip, poll)
    if not isinstance(video, ForeignClip):
        raise H3Error(f"Cannot join {name}, which is only latents. Decode it first.")
    return video


def _lay_out(videos: list[ForeignClip], overlap: int) -> list[Span]:
    if len(videos) < 2:
        raise H3Error(f"Joining takes two or more clips, and there are {len(videos)}.")
    spans: list[Span] = []
    for number, video in enumerate(videos, 1):
        if video.frames < overlap:
            raise H3Error(
                f"Clip {number} has {video.frames} frames, fewer than the overlap of {overlap}. Give the overlap with "
                "which it was continued."
            )
        spans.append(Span(spans[-1].end - overlap, video.frames, overlap) if spans else Span(0, video.frames, 0))
    return spans


def _sound_of(video: ForeignClip) -> Tensor:
    samples = sample_at(video.frames, SAMPLE_RATE)
    sound = video.sound(0, video.frames)
    return torch.zeros(2, samples) if sound is None else at_model_rate(sound, samples)
