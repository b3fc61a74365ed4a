"""The Reference Condition node, which adds one picture, video or sound to a chain of conditions."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..h3_core.errors import H3Error
from ..h3_core.geometry import MAX_SIDE, SIDE_STEP
from ..h3_core.inputs.conditions import Condition
from ..h3_core.inputs.references import OFFICIAL_SHORT_EDGE, Reference, check_counts
from ..h3_core.media.images import rgb
from .host.media import Audio, fps_input, from_audio, from_video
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
                fps_input(),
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
        audio: Audio | None = None,
        conditions: tuple[Condition, ...] = (),
        short_edge: int = 0,
        fps: float = 0.0,
        soundtrack: bool = True,
    ) -> io.NodeOutput:
        sound = from_audio(audio)
        is_picture = image is not None and len(image) == 1
        is_video = video is not None or (image is not None and not is_picture)
        if (image is not None and video is not None) or (is_picture and sound):
            raise H3Error("A Reference Condition takes one picture, one video or one sound. Chain one for each.")
        if is_video:
            reference = from_video(image if video is None else video, fps, audio, soundtrack, short_edge)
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
