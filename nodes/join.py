"""The Join Clips node, which puts a video and its continuation together."""

from typing import Any

import comfy.model_management
import comfy.utils
from comfy_api.latest import InputImpl, io

from ..h3_core.film.join import join_clips
from ..h3_core.film.shots import DEFAULT_OVERLAP
from ..h3_core.inputs.continuation import OVERLAPS
from .host.media import from_video, temporary_video, video_input
from .host.schema import CATEGORY, aliases


class JoinClips(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolJoin",
            display_name="Join Clips",
            category=CATEGORY,
            search_aliases=aliases("join videos", "concatenate", "extend video"),
            description="Puts a video and its continuation together. The overlap is shown once, and the sound has no "
            "click and stays with the picture.",
            inputs=[
                video_input("first", "The video that was continued.", optional=False),
                video_input("second", "Its continuation, which begins with the overlap.", optional=False),
                io.Int.Input(
                    "overlap",
                    default=DEFAULT_OVERLAP,
                    min=0,
                    max=max(OVERLAPS),
                    optional=True,
                    tooltip="The frames that both have, as on Continue Clip: 5, 22 or 39. 0 is a cut.",
                ),
            ],
            outputs=[io.Video.Output("video", tooltip="At the second video's size, ready for Save Video.")],
        )

    @classmethod
    def execute(cls, first: Any, second: Any, overlap: int = DEFAULT_OVERLAP) -> io.NodeOutput:
        path = join_clips(
            [from_video(first), from_video(second)],
            temporary_video(),
            overlap,
            on_frames=comfy.utils.ProgressBar(1).update_absolute,  # each update brings the real total
            poll=comfy.model_management.throw_exception_if_processing_interrupted,
        )
        return io.NodeOutput(InputImpl.VideoFromFile(str(path)))
