"""Converting between ComfyUI's VIDEO, IMAGE and AUDIO and the core's media."""

import uuid
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args
from comfy_api.latest import InputImpl, Types, io
from torch import Tensor

from ...h3_core.geometry import FPS
from ...h3_core.inputs.references import Reference
from ...h3_core.media.output import Output

Audio = dict[str, Any]  # "waveform" [clips, channels, samples], and "sample_rate"


def video_input(name: str, tooltip: str, optional: bool = True) -> io.Input:
    """Make a socket that takes a VIDEO, or a batch of images as its frames."""
    return io.MultiType.Input(name, [io.Video, io.Image], optional=optional, tooltip=tooltip)


def fps_input() -> io.Input:
    tooltip = "The frame rate of a batch of images. 0 is 24, or a video's own."
    return io.Float.Input(
        "fps", default=0.0, min=0.0, max=1000.0, step=0.001, optional=True, advanced=True, tooltip=tooltip
    )


def from_audio(audio: Audio | None) -> Reference | None:
    return None if audio is None else Reference.audio(audio["waveform"], int(audio["sample_rate"]))


def from_video(
    video: Any, fps: float = 0.0, audio: Audio | None = None, own_sound: bool = True, short_edge: int = 0
) -> Reference:
    """Describe a VIDEO or a batch of images to the core. `fps` replaces its rate, and `audio` its sound.

    For an unedited file the core gets only the path. ComfyUI would decode all of it at full size, and lose a variable
    frame rate.
    """
    frames, own_fps, sound = video, None, None
    if not isinstance(video, Tensor):
        frames = _unedited_file(video)
        if frames is None:
            parts = video.get_components()
            frames, own_fps, sound = parts.images, float(parts.frame_rate), from_audio(parts.audio)
    chosen_sound = from_audio(audio) or (sound if own_sound else False)
    return Reference.video(frames, fps or own_fps, chosen_sound, short_edge or None)


def _unedited_file(video: Any) -> str | None:
    """Return the path of the file that a VIDEO plays, unless it is in memory, trimmed, or of another size."""
    if type(video) is not InputImpl.VideoFromFile or any(video.get_active_trim_window()):
        return None
    path = video.get_stream_source()
    if not isinstance(path, str):
        return None
    return path if video.get_dimensions() == InputImpl.VideoFromFile(path).get_dimensions() else None


def to_audio(waveforms: Tensor, rate: int) -> Audio:
    return {"waveform": waveforms, "sample_rate": rate}


def to_video(frames: Tensor, audio: Audio | None) -> Any:
    return InputImpl.VideoFromComponents(Types.VideoComponents(images=frames, audio=audio, frame_rate=Fraction(FPS)))


def temporary_video() -> Output:
    """Name a new file for a VIDEO that is too long to hold in memory. ComfyUI empties this folder when it starts.

    Save Video copies a file's tags, so the file has no recipe if ComfyUI was told to save no metadata.
    """
    path = Path(folder_paths.get_temp_directory(), f"h3_pool_{uuid.uuid4().hex}.mp4")
    return replace(Output.of(path), holds_recipe=not args.disable_metadata)
