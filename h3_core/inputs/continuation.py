"""Continuing a clip: its last frames and their sound become the first of the new one."""

import math
from dataclasses import dataclass, replace

from ..errors import H3Error, is_integer
from ..geometry import AUDIO_HOP, CHUNK_FRAMES, CHUNK_LATENTS, FPS, SAMPLE_RATE, ClipShape, Latents
from ..media.video import Poll
from .clips import AnyClip, FittedClip, ForeignClip, OwnClip, at_model_rate

OVERLAPS = (5, 22, 39)  # frames


@dataclass(frozen=True, eq=False)
class Continuation:
    """Starts the new clip with the last `frames` of another, and with their sound. The new clip's length includes them.

    `clip` is a `Clip`, `Latents`, the path of a video or of saved latents, frames [T, H, W, C], or a `Reference.video`.
    """

    clip: AnyClip
    frames: int = 22

    def __post_init__(self) -> None:
        if not is_integer(self.frames) or self.frames not in OVERLAPS:
            raise H3Error(f"A continuation's overlap is {self.frames!r:.60} frames. Choose 5, 22 or 39.")


def fit_continuation(
    clip: OwnClip | ForeignClip, frames: int, shape: ClipShape, poll: Poll, notices: list[str]
) -> FittedClip:
    """Take the last `frames` of a clip for a new one of this shape. It adds its notices to `notices`."""
    if frames > shape.frames:
        raise H3Error(
            f"The continuation's overlap of {frames} frames is longer than the new clip, which has {shape.frames} and "
            "includes the overlap. Make the clip longer or the overlap shorter."
        )
    _require_frames(clip.frames, frames)
    if frames == shape.frames:
        notices.append(f"The overlap of {frames} frames fills the whole new clip, so the clip adds nothing.")
    overlap = ClipShape(shape.width, shape.height, frames)
    if clip.size != (shape.width, shape.height):
        notices.append(
            f"The clip to continue is {clip.size[0]}x{clip.size[1]}, so its last frames are scaled and cropped to "
            f"{shape.width}x{shape.height}."
        )
    if isinstance(clip, OwnClip):
        return _last_latents(clip, overlap, shape.audio_frames)

    tail = clip.pixels(-frames, frames, shape, poll)
    _require_frames(len(tail.frames), frames)
    notices += tail.notices
    fitted = FittedClip(overlap, pixels=tail.frames)
    if (sound := clip.sound(tail.first, frames)) is None:
        notices.append("The clip to continue has no sound at its end, so the new clip's sound starts afresh.")
        return fitted
    samples = min(math.ceil(frames * SAMPLE_RATE / FPS), shape.audio_frames * AUDIO_HOP)
    return replace(fitted, sound=at_model_rate(sound, samples))


def _require_frames(available: int, overlap: int) -> None:
    if available < overlap:
        raise H3Error(
            f"The clip to continue has {available} frame(s) at {FPS} a second, fewer than the overlap of {overlap}. "
            "Choose a shorter overlap, or give a single picture as a keyframe."
        )


def _last_latents(clip: OwnClip, overlap: ClipShape, most_audio_frames: int) -> FittedClip:
    """Cut out the latents of the overlap, from the start of the video VAE's chunk in which it begins.

    In a clip of 17k+5 frames the overlap begins with a chunk, so these latents serve as they are. The sound begins at
    the nearest audio latent, which is at most 8.3 ms from the overlap's first frame.
    """
    first_frame = clip.frames - overlap.frames
    chunk, frames_before = divmod(first_frame, CHUNK_FRAMES)
    first_audio = round(first_frame / FPS * SAMPLE_RATE / AUDIO_HOP)
    video = clip.latents.video[:, :, chunk * CHUNK_LATENTS :]
    audio = clip.latents.audio[..., first_audio : first_audio + most_audio_frames]
    return FittedClip(overlap, Latents(video.clone(), audio.clone()), frames_before)
