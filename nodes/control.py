"""The H3 ControlNet node, which adds a Fun ControlNet-Union and its hint to the `h3` value."""

from dataclasses import replace
from typing import Any

import comfy.model_management
import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ..h3_core.checkpoint import demo
from ..h3_core.engine.controls import open_controls
from ..h3_core.errors import H3Error
from ..h3_core.geometry import FPS, MAX_FRAMES
from ..h3_core.inputs.control import Control
from ..h3_core.media import video as video_io
from ..h3_core.sampling.schedule import AUDIO_SHIFT, VIDEO_SHIFT, Schedule
from .host.handle import Handle, engine
from .host.media import from_video, video_input
from .host.model_files import fingerprint
from .host.schema import CATEGORY, H3Socket, aliases, h3_input

FOLDER = "model_patches"


def _choices() -> list[str]:
    files = [name for name in folder_paths.get_filename_list(FOLDER) if name.lower().endswith(".safetensors")]
    return [*files, demo.NAME]


def _path_of(name: str) -> str:
    if name not in _choices():
        raise H3Error(f"{name} is not in ComfyUI's models/{FOLDER}. Put it there and refresh, or choose another.")
    return name if name == demo.NAME else str(folder_paths.get_full_path_or_raise(FOLDER, name))


def _share_input(name: str, default: float, tooltip: str) -> io.Input:
    return io.Float.Input(name, default=default, min=0.0, max=1.0, step=0.01, optional=True, tooltip=tooltip)


class ControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolControl",
            display_name="H3 ControlNet",
            category=CATEGORY,
            search_aliases=aliases("ControlNet", "pose", "depth", "canny"),
            description="Makes the clip follow a video of edges, depth or poses, or paints in a masked part, with Fun "
            "ControlNet-Union. Chain several.",
            inputs=[
                h3_input(),
                io.Combo.Input(
                    "file",
                    _choices(),
                    tooltip=f"A ControlNet in models/{FOLDER}. A pruned transformer needs a pruned one. demo goes "
                    "with the demo model.",
                ),
                video_input(
                    "video",
                    "The hint: edges, depth or poses that are already extracted. It is cropped to the clip, and its "
                    "last frame is held if it is short.",
                ),
                io.Mask.Input(
                    "mask", optional=True, tooltip="For inpainting: white is made anew, and black follows source."
                ),
                video_input("source", "For inpainting: the video that the mask lies on."),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=10.0,
                    step=0.01,
                    optional=True,
                    tooltip="1 is as trained. Lower leaves the model more freedom, and 0 turns it off.",
                ),
                _share_input("start", 0.0, "The share of the schedule after which it begins to act."),
                _share_input("end", 1.0, "The share of the schedule after which it stops. Later steps are faster."),
            ],
            outputs=[
                H3Socket.Output("h3", tooltip="For Text Encode and Parallel Sampler, for Film, or for Use H3 as MODEL.")
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, file: str = "", **others: Any) -> object:
        return fingerprint(_path_of, file)

    @classmethod
    def execute(
        cls,
        h3: Handle,
        file: str,
        video: Any = None,
        mask: Tensor | None = None,
        source: Any = None,
        strength: float = 1.0,
        start: float = 0.0,
        end: float = 1.0,
    ) -> io.NodeOutput:
        control = Control(_path_of(file), _footage(video), mask, _footage(source), strength, start, end)
        # Only so that a wrong file or hint is reported on this node. Any schedule will do for that.
        open_controls([control], engine(h3).checkpoint, Schedule((1.0, 0.0), VIDEO_SHIFT, AUDIO_SHIFT))
        return io.NodeOutput(replace(h3, controls=(*h3.controls, control)))


def _footage(video: Any) -> Any:
    """Return a VIDEO or a batch of images as a path, or as frames at 24 a second."""
    if video is None:
        return None
    given = from_video(video, own_sound=False)
    if given.rate in (None, FPS):
        return given.source
    size = video_io.probe(given.source, limit=1).size
    poll = comfy.model_management.throw_exception_if_processing_interrupted
    return video_io.read(given.source, size, MAX_FRAMES, fps=given.rate, poll=poll).frames
