"""The Keyframe Condition node, which adds one keyframe to a chain of conditions."""

from comfy_api.latest import io
from torch import Tensor

from ..h3_core.geometry import MAX_FRAMES
from ..h3_core.inputs.conditions import Condition, Keyframe, load_keyframes
from .host.schema import CATEGORY, ConditionsSocket, aliases


class KeyframeCondition(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolKeyframe",
            display_name="Keyframe Condition",
            category=CATEGORY,
            search_aliases=aliases("image to video", "first frame", "last frame"),
            description="Pins a picture to one frame of the clip. Chain several; the prompt knows them as <Picture "
            "1>, <Picture 2> in time order.",
            inputs=[
                io.Image.Input(
                    "image",
                    tooltip="One picture. The earliest keyframe is stretched to the canvas, and the others are "
                    "cropped.",
                ),
                io.Int.Input(
                    "frame",
                    default=0,
                    min=-MAX_FRAMES,
                    max=MAX_FRAMES,
                    tooltip="0 is the first frame and -1 the last, at 24 a second.",
                ),
                ConditionsSocket.Input("conditions", optional=True, tooltip="Earlier conditions to add this one to."),
            ],
            outputs=[ConditionsSocket.Output("conditions", tooltip="For Text Encode, or for the next condition.")],
        )

    @classmethod
    def execute(cls, image: Tensor, frame: int, conditions: tuple[Condition, ...] = ()) -> io.NodeOutput:
        [(_, picture)] = load_keyframes([Keyframe(image, frame)])  # so that a bad image is reported on this node
        return io.NodeOutput((*conditions, Keyframe(picture, frame)))
