"""The Reference Condition node, which adds one picture, video or sound to a chain of conditions."""

from typing import Any

from comfy_api.latest import InputImpl, io
from torch import Tensor

from ..h3_core.errors import H3Error
from ..h3_core.geometry import MAX_SIDE, SIDE_STEP
from ..h3_core.inputs.conditions import Condition
from ..h3_core.inputs.references import OFFICIAL_SHORT_EDGE, Reference, check_counts
from ..h3_core.media.images import rgb
from ..h3_core.media.video import first_frame
from .host.schema import CATEGORY, ConditionsSocket, aliases


class ReferenceCondition(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolReference",
            display_name="Reference Condition",
            category=CATEGORY,
            search_aliases=aliases("reference to video", "voice"),
            description="Adds one picture, video or sound for the prompt to point to as <Picture 1>, <Video 1> or "
            "<Audio 1>. Chain up to 9 pictures, 3 videos and 3 sounds, 12 in all. It needs the Ref2VA transformer.",
            inputs=[
                io.Image.Input("image", optional=True, tooltip="One picture. A batch counts as the frames of a video."),
                io.Video.Input(
                    "video", optional=True, tooltip="At any frame rate. Its sound gets an <Audio> label of its own."
                ),
                io.Audio.Input("audio", optional=True, tooltip="A sound by itself, or in place of the video's."),
                ConditionsSocket.Input("conditions", optional=True, tooltip="Earlier conditions to add this one to."),
                io.Int.Input(
                    "short_edge",
                    default=0,
                    min=0,
                    max=MAX_SIDE // 2,
                    step=SIDE_STEP,
                    optional=True,
                    tooltip=f"0 shrinks it to the clip's area, which is fast. The official sizes are "
                    f"{OFFICIAL_SHORT_EDGE} for a picture, which keeps more detail, and 768 for a video.",
                ),
                io.Float.Input(
                    "fps",
                    default=0.0,
                    min=0.0,
                    max=1000.0,
                    step=0.001,
                    optional=True,
                    advanced=True,
                    tooltip="The frame rate of a batch of images. 0 is 24, or a video's own.",
                ),
                io.Boolean.Input(
                    "soundtrack", default=True, optional=True, advanced=True, tooltip="Use the video's own sound."
                ),
            ],
            outputs=[ConditionsSocket.Output("conditions", tooltip="For Text Encode, or for the next condition.")],
        )

    @classmethod
    def execute(
        cls,
        image: Tensor | None = None,
        video: Any = None,
        audio: dict[str, Any] | None = None,
        conditions: tuple[Condition, ...] = (),
        short_edge: int = 0,
        fps: float = 0.0,
        soundtrack: bool = True,
    ) -> io.NodeOutput:
        sound = _audio_reference(audio)
        is_picture = image is not None and len(image) == 1
        is_video = video is not None or (image is not None and not is_picture)
        if (image is not None and video is not None) or (is_picture and sound):
            raise H3Error("A Reference Condition takes one picture, one video or one sound. Chain one for each.")
        if is_video:
            frames, video_fps, video_sound = _video_parts(image if video is None else video)
            chosen_sound = sound or (video_sound if soundtrack else False)
            reference = Reference.video(frames, fps or video_fps, chosen_sound, short_edge or None)
        elif fps or (short_edge and not is_picture):
            raise H3Error(f"{'fps' if fps else 'short_edge'} does not apply to this reference. Set it to 0.")
        elif image is not None:
            reference = Reference.image(rgb(image), short_edge or None)
        elif sound:
            reference = sound
        else:
            raise H3Error("This Reference Condition has nothing connected. Connect an image, a video or audio.")
        conditions = (*conditions, reference)
        check_counts([condition for condition in conditions if isinstance(condition, Reference)])
        return io.NodeOutput(conditions)


def _audio_reference(audio: dict[str, Any] | None) -> Reference | None:
    return None if audio is None else Reference.audio(audio["waveform"], int(audio["sample_rate"]))


def _video_parts(video: Any) -> tuple[Any, float | None, Reference | None]:
    """Return the frames, frame rate and audio of a VIDEO or a batch of images.

    For an unedited file, the frames are only its path, and we read it ourselves. ComfyUI would decode all of it at full
    size, and lose a variable frame rate.
    """
    if isinstance(video, Tensor):
        return video, None, None
    if path := _unedited_file(video):
        return path, None, None
    parts = video.get_components()
    return parts.images, float(parts.frame_rate), _audio_reference(parts.audio)


def _unedited_file(video: Any) -> str | None:
    """Return the path of the file that a VIDEO plays, unless it is in memory, trimmed, or of another size."""
    if type(video) is not InputImpl.VideoFromFile or any(video.get_active_trim_window()):
        return None
    path = video.get_stream_source()
    if not isinstance(path, str):
        return None
    size, _ = first_frame(path)
    return path if sorted(size) == sorted(video.get_dimensions()) else None  # sorted, as the file may be rotated
