"""The Load H3 node, which chooses the model's files and the pool's settings."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3_core.architecture import Part
from ..h3_core.checkpoint.fasth3 import HEAD_LAYOUTS
from ..h3_core.engine.execution import ATTENTIONS, DTYPES
from ..h3_core.errors import H3Error
from ..h3_core.parallel.mesh import TRANSPORTS
from ..h3_core.planner.search import EXCHANGE_CHOICES, MAX_HEAD_CHUNKS
from ..h3_core.runtime.devices import EXAMPLES, MAX_DEVICES
from ..h3_core.weights.comfy_folders import subfolder
from ..h3_core.weights.component import QKV_LAYOUTS
from ..h3_core.weights.folders import VARIANTS
from .host.handle import Handle, engine
from .host.model_files import AUTO, choices, path_of, stamps
from .host.part_files import PARTS, part_files
from .host.preflight import check_graph
from .host.schema import CATEGORY, H3Socket, aliases, tell


def _file_input(part: Part, use: str) -> io.Input:
    tooltip = (
        f"It is loaded only to {use}. auto takes the model folder's own, else the default file in "
        f"models/{subfolder(part)}, else the only such file there with minimax_h3 in its name."
    )
    return _choice_input(part.value, choices(part), tooltip)


def _choice_input(name: str, options: Any, tooltip: str) -> io.Input:
    return io.Combo.Input(name, list(options), default=AUTO, optional=True, advanced=True, tooltip=tooltip)


def _degree_input(name: str, tooltip: str) -> io.Input:
    """Make the input for the number of devices along one axis of parallelism."""
    tooltip += " 0 lets the planner choose. tensor x ulysses x ring must equal the number of devices."
    return io.Int.Input(name, default=0, min=0, max=MAX_DEVICES, optional=True, advanced=True, tooltip=tooltip)


class Load(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolLoad",
            display_name="Load H3",
            category=CATEGORY,
            search_aliases=aliases("loader", "model"),
            description="Chooses MiniMax-H3's files and the devices that share the work. Workers start on first use "
            "and stay warm.",
            inputs=[
                io.Combo.Input(
                    "model",
                    choices(Part.DIT),
                    tooltip="A transformer in models/diffusion_models, or a whole MiniMax-H3 folder in "
                    "models/diffusers. "
                    "demo needs no download and no GPU, and shows a ball that bounces.",
                ),
                _file_input(Part.TEXT_ENCODER, "encode a prompt"),
                _file_input(Part.VIDEO_VAE, "encode and decode pictures"),
                _file_input(Part.AUDIO_VAE, "encode and decode sound"),
                _choice_input(
                    "variant",
                    VARIANTS,
                    "Which of a folder's two transformers to use. auto takes ref2va for references.",
                ),
                io.String.Input(
                    "devices",
                    default=AUTO,
                    optional=True,
                    tooltip=f"One worker for each: {EXAMPLES}. A device may repeat.",
                ),
                _degree_input("ulysses", "Devices that share the attention heads."),
                _degree_input("ring", "Devices that pass keys and values round while they compute; suits slow links."),
                _degree_input("tensor", "Devices that share the weights; saves memory."),
                _choice_input(
                    "attention",
                    ATTENTIONS,
                    "auto takes the fastest exact kernel, or vsa for a FastH3 model that was trained with it. int8, "
                    "sage and laser (Ascend) round more. fast is int8 with Sol's sparse attention, or the nearest that "
                    "the devices have.",
                ),
                _choice_input(
                    "dtype", DTYPES, "auto is bfloat16 where the devices have it. float32 applies to every network."
                ),
                _choice_input(
                    "transport",
                    TRANSPORTS,
                    "How devices exchange tensors. host goes through shared memory and works anywhere.",
                ),
                io.String.Input(
                    "shares",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Each device's part of the work, like 3,2. Empty lets the planner choose.",
                ),
                _choice_input(
                    "qkv_layout",
                    QKV_LAYOUTS,
                    "Leave it on auto, unless a repacked transformer file gives only noise; then try the other order. "
                    "It is the order of the attention weights' rows: stacked in ComfyUI's files, and interleaved in "
                    "MiniMax's own.",
                ),
                io.String.Input(
                    "memory",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="The most that each worker uses on its device, like 14GiB, or 14GiB,22GiB. Empty takes "
                    "what is free. Blocks that do not fit stream from RAM.",
                ),
                _choice_input(
                    "head_layout",
                    HEAD_LAYOUTS,
                    "Leave it on auto, unless an error asks for it. It matters only to models such as FastH3 "
                    "OmniRef, whose steps have output layers of their own (PDD heads). ComfyUI's files store those as "
                    "differences from the first (offset), and FastVideo's store them whole (absolute).",
                ),
                _choice_input(
                    "exchange",
                    EXCHANGE_CHOICES,
                    "What Ulysses sends between devices. auto sends the fewest bytes; h3-pool tune finds the fastest.",
                ),
                io.Int.Input(
                    "head_chunks",
                    default=0,
                    min=0,
                    max=MAX_HEAD_CHUNKS,
                    optional=True,
                    advanced=True,
                    tooltip="Groups of heads, of which Ulysses sends one while it computes another. 0 lets the planner "
                    "choose; h3-pool tune finds the fastest.",
                ),
            ],
            outputs=[H3Socket.Output("h3", tooltip="The model and its pool, for the other H3 Pool nodes.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> object:
        try:
            # A linked input is None here.
            widgets = {name: value for name, value in inputs.items() if value is not None}
            if "model" not in widgets:
                return stamps(*(path_of(part, widgets.get(part.value, AUTO)) for part in PARTS))
            return stamps(path_of(Part.DIT, widgets["model"]), *part_files(widgets).values())
        except H3Error:
            return None  # running the node reports it

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        transformer = str(path_of(Part.DIT, inputs["model"]))
        parts = part_files(inputs)
        handle = Handle.of(transformer, parts, inputs)
        engine(handle)  # reads headers only, so that a wrong file is reported on this node
        check_graph()
        if taken := [Path(file).name for part, file in parts.items() if file and inputs.get(part.value, AUTO) == AUTO]:
            tell(cls.hidden.unique_id, "\n".join(["auto took:", *taken]))
        return io.NodeOutput(handle)
