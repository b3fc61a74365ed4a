"""The Text Encode Qwen3-VL node, which encodes the prompt and its conditions and makes an empty latent."""

import logging
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ..h3_core.architecture import DiTConfig, Part
from ..h3_core.checkpoint import demo
from ..h3_core.engine.fingerprints import data_fingerprint
from ..h3_core.errors import H3Error
from ..h3_core.geometry import ClipShape, Latents
from ..h3_core.inputs.conditions import Condition, PreparedInputs, prepare_inputs
from ..h3_core.inputs.references import labels_of
from ..h3_core.model.conditioning import Conditioning
from .host import convert
from .host.handle import Handle, acquire_engine, engine
from .host.kept_work import Work
from .host.preflight import check_graph
from .host.schema import CATEGORY, ConditionsSocket, aliases, h3_input, tell
from .host.size import size_arguments, size_inputs

log = logging.getLogger("h3_pool")

MAX_BATCH = 256
DEMO_TOKENS = 5000  # a longer sequence keeps CPUs busy for minutes, even with the demo model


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
                io.String.Input(
                    "prompt",
                    multiline=True,
                    tooltip="What is seen and heard. Put speech in <d>...</d>. embedding:NAME inserts a file from "
                    "models/embeddings.",
                ),
                *size_inputs(),
                ConditionsSocket.Input(
                    "conditions",
                    optional=True,
                    tooltip="From Keyframe Condition, Reference Condition or Continue Clip.",
                ),
                io.Latent.Input(
                    "latent",
                    optional=True,
                    tooltip="A clip to edit, from Encode Video+Audio. It sets the size and length, and is passed on. "
                    "A sound by itself sets only the length.",
                ),
                io.Boolean.Input(
                    "still",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Make one picture without sound. Its sides need only be multiples of 16.",
                ),
                io.Int.Input(
                    "batch_size",
                    default=1,
                    min=1,
                    max=MAX_BATCH,
                    optional=True,
                    advanced=True,
                    tooltip="How many takes to make of this prompt, each from its own noise.",
                ),
            ],
            outputs=[
                io.Conditioning.Output("conditioning", tooltip="In the form of ComfyUI's own H3 nodes."),
                io.Latent.Output(
                    "latent", tooltip="An empty latent of the clip's size, or else the one that is connected."
                ),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        h3: Handle,
        prompt: str,
        conditions: tuple[Condition, ...] = (),
        latent: dict[str, Any] | None = None,
        still: bool = False,
        batch_size: int = 1,
        **size_widgets: Any,
    ) -> io.NodeOutput:
        check_graph()
        size = size_arguments(size_widgets, still)
        if latent is not None:
            size, still = _size_of(latent, size, still)
        poll = comfy.model_management.throw_exception_if_processing_interrupted
        inputs = prepare_inputs(conditions, poll, still=still, controls=h3.controls, **size)
        for notice in inputs.notices:
            log.warning("%s", notice)
        if h3.model == demo.NAME and engine(h3).pool.devices[0] == "cpu" and inputs.shape.video_tokens > DEMO_TOKENS:
            log.warning(
                "On CPUs, even the demo is slow at %s. For a quick try, make it smaller and shorter.", inputs.shape
            )
        labels = " ".join(labels_of(inputs.references))
        tell(cls.hidden.unique_id, f"{inputs.shape}\n{labels}".strip())
        conditioning = convert.to_conditioning(_encode(h3, prompt, inputs), inputs.shape)
        return io.NodeOutput(conditioning, _output_latent(latent, engine(h3).checkpoint.dit, inputs.shape, batch_size))


def _size_of(latent: dict[str, Any], size: dict[str, Any], still: bool) -> tuple[dict[str, Any], bool]:
    """Return the size arguments for the clip in a connected LATENT, and whether it is a still."""
    shape = ClipShape.of(convert.clips_of(convert.from_latent(latent))[0])
    is_still, any_size = shape.frames == 1, convert.ANY_SIZE in latent
    if repeated := [name for name in size if not any_size or name in ("frames", "seconds")]:
        default = "auto" if repeated[0] == "aspect_ratio" else 0
        raise H3Error(
            f"The connected latent is already {shape}. Set {repeated[0]} to {default} here, and change it on the node "
            "that makes the latent."
        )
    if still and not is_still:
        raise H3Error(f"still is on, but the connected latent is {shape}. Turn it off, or connect a still's latent.")
    sides = size if any_size else {"width": shape.width, "height": shape.height}
    return (sides if is_still else sides | {"frames": shape.frames}), is_still


def _encode(h3: Handle, prompt: str, inputs: PreparedInputs) -> Conditioning:
    pieces = engine(h3).read_prompt(prompt)  # before ComfyUI's models make way for ours
    model = acquire_engine(h3)
    model.prepare(inputs.shape)
    media = inputs.keyframes, inputs.references, inputs.continuation
    parts = [Part.TEXT_ENCODER, Part.VIDEO_VAE, Part.AUDIO_VAE] if any(media) else [Part.TEXT_ENCODER]
    networks = [network for part, network in model.checkpoint.components.items() if part in parts]
    work = Work(h3, networks, data_fingerprint(pieces), media)  # Work would look a prompt's text up as a path
    conditioning: Conditioning = work.recall() or model.encode(prompt, *media)
    work.keep(conditioning)
    return conditioning


def _output_latent(given: dict[str, Any] | None, dit: DiTConfig, shape: ClipShape, batch_size: int) -> dict[str, Any]:
    if given is None:
        return convert.empty_latent(dit, shape, batch_size)
    latent, (video, audio) = dict(given), convert.from_latent(given)
    if latent.pop(convert.ANY_SIZE, False):  # its mask is the same all over the picture, so it suits any size
        video = convert.from_latent(convert.empty_latent(dit, shape)).video
    return latent | convert.to_latent(convert.batch_of([Latents(video, audio)] * batch_size))
