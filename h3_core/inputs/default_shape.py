"""The size and length that a clip takes from its inputs, where the user gives none."""

import math
from typing import Any

from ..geometry import (
    CHUNK_FRAMES,
    FPS,
    MAX_AREA_FACTOR,
    PIXELS_PER_LATENT,
    SHORT_EDGE,
    SIDE_STEP,
    TAIL_FRAMES,
    nearest_side,
)
from .clips import ForeignClip, OwnClip, read_sound
from .control_media import ControlMedia
from .references import Reference
from .soundtrack import seconds_of

# A video or a sound may be of any size and length. Unless asked to, a clip follows it only as far as H3 was trained.
TRAINED_AREA = SHORT_EDGE**2 * MAX_AREA_FACTOR
TRAINED_FRAMES = 362


def with_size_of(
    clip: OwnClip | ForeignClip | None, size: dict[str, Any], keyframe_size: tuple[int, int] | None, still: bool
) -> dict[str, Any]:
    """Complete the arguments of `resolve_shape` with a clip's size, or with its aspect ratio beside a short edge."""
    if clip is None:
        return size | {"keyframe_size": keyframe_size}
    is_given = any(size.get(name) is not None for name in ("width", "height", "short_edge"))
    if is_given or size.get("aspect_ratio") not in (None, "auto"):
        return size | {"keyframe_size": clip.size}
    scale = 1.0 if isinstance(clip, OwnClip) else min(1.0, math.sqrt(TRAINED_AREA / math.prod(clip.size)))
    step = PIXELS_PER_LATENT if still else SIDE_STEP
    width, height = (max(SIDE_STEP, nearest_side(side * scale, step)) for side in clip.size)
    return size | {"width": width, "height": height}


def with_length_of(
    source: OwnClip | ForeignClip | None, soundtrack: Reference | None, hint: ControlMedia | None, size: dict[str, Any]
) -> dict[str, Any]:
    """Complete those arguments with the length of the first of these inputs, rounded up so that none of it is lost."""
    if size.get("frames") is not None or size.get("seconds") is not None:
        return size
    if source is not None:
        frames = source.frames if isinstance(source, OwnClip) else min(source.frames, TRAINED_FRAMES)
    elif soundtrack is not None:
        frames = min(round(seconds_of(read_sound(soundtrack, TRAINED_FRAMES / FPS)) * FPS), TRAINED_FRAMES)
    elif hint is not None and (length := hint.length(TRAINED_FRAMES)):
        frames = length
    else:
        return size
    return size | {"frames": frames + (TAIL_FRAMES - frames) % CHUNK_FRAMES}
