"""The Text Encode Qwen3-VL node, which encodes the prompt and its conditions and makes an empty latent."""

import comfy.model_management
import torch
from comfy_api.latest import io

from ..h3_core.architecture import Part
from ..h3_core.geometry import FPS, MAX_FRAMES, MAX_SIDE, SIDE_STEP, Latents
from ..h3_core.inputs.conditions import Condition, prepare_inputs
from ..h3_core.inputs.references import labels_of
from ..h3_core.model.text_encoder.tokenizer import check_prompt
from ..h3_core.sampling.noise import latent_shapes
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.preflight import check_graph
from .host.schema import CATEGORY, ConditionsSocket, aliases, h3_input, tell

ASPECT_RATIOS = ["auto", "21:9", "16:9", "3:2", "4:3", "1:1", "3:4", "2:3", "9:16", "9:21"]


def _pixels_input(name: str, tooltip: str) -> io.Input:
    return io.Int.Input(name, default=0, min=0, max=MAX_SIDE, step=SIDE_STEP, optional=True, tooltip=tooltip)


class TextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolTextEncode",
            display_name="Text Encode Qwen3-VL",
            category=CATEGORY,
            search_aliases=aliases("prompt", "text to video"),
            description="Encodes the prompt and conditions, and sets the clip's size and length. With nothing set: "
            "1344x768, 5 seconds.",
            inputs=[
                h3_input(),
                io.String.Input("prompt", multiline=True, tooltip="What is seen and heard. Put speech in <d>...</d>."),
                _pixels_input(
                    "width", "A multiple of 32. Leave width and height at 0 to use aspect_ratio and short_edge."
                ),
                _pixels_input(
                    "height", "A multiple of 32. Leave width and height at 0 to use aspect_ratio and short_edge."
                ),
                io.Int.Input(
                    "frames",
                    default=0,
                    min=0,
                    max=MAX_FRAMES,
                    optional=True,
                    tooltip="The clip's length in frames, at 24 a second. H3 makes 5, 22, 39 and so on in steps of "
                    "17, so another number is rounded up: 124 is about 5 seconds, and 362 about 15. Leave it at 0 to "
                    "use seconds.",
                ),
                io.Combo.Input(
                    "aspect_ratio",
                    ASPECT_RATIOS,
                    default="auto",
                    optional=True,
                    tooltip="auto follows the earliest keyframe, else 16:9.",
                ),
                _pixels_input("short_edge", "Goes with aspect_ratio. 0 is 768, the size H3 was trained at."),
                io.Float.Input(
                    "seconds",
                    default=0.0,
                    min=0.0,
                    max=MAX_FRAMES // FPS,
                    step=0.5,
                    optional=True,
                    tooltip="The clip's length in seconds, rounded up by at most 0.7 to one that H3 can make. H3 was "
                    "trained on 5 to 15. Leave it at 0 to use frames; with both at 0, the clip lasts about 5 seconds.",
                ),
                ConditionsSocket.Input(
                    "conditions", optional=True, tooltip="From Keyframe Condition or Reference Condition."
                ),
            ],
            outputs=[
                io.Conditioning.Output("conditioning", tooltip="In the form of ComfyUI's own H3 nodes."),
                io.Latent.Output("latent", tooltip="An empty video and audio latent of the clip's size."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        h3: Handle,
        prompt: str,
        width: int = 0,
        height: int = 0,
        frames: int = 0,
        aspect_ratio: str = "auto",
        short_edge: int = 0,
        seconds: float = 0.0,
        conditions: tuple[Condition, ...] = (),
    ) -> io.NodeOutput:
        check_graph()
        inputs = prepare_inputs(
            conditions,
            comfy.model_management.throw_exception_if_processing_interrupted,
            width=width or None,
            height=height or None,
            frames=frames or None,
            aspect_ratio=aspect_ratio,
            short_edge=short_edge or None,
            seconds=seconds or None,
        )
        check_prompt(prompt)
        model = acquire_engine(h3)
        shape = inputs.shape
        model.checkpoint.need(Part.TEXT_ENCODER)
        labels = " ".join(labels_of(inputs.references))
        tell(cls.hidden.unique_id, f"{shape}\n{labels}".strip())
        model.prepare(shape)
        conditioning = model.encode(prompt, inputs.keyframes, inputs.references)
        empty = Latents(*(torch.zeros(size) for size in latent_shapes(model.checkpoint.dit, shape)))
        return io.NodeOutput(convert.to_conditioning(conditioning, shape), convert.to_latent(empty))
