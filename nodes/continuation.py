"""The Continue Clip node, which adds the end of an earlier clip to a chain of conditions."""

from typing import Any

from comfy_api.latest import io

from ..h3_core.errors import H3Error
from ..h3_core.geometry import CHUNK_FRAMES
from ..h3_core.inputs.conditions import Condition
from ..h3_core.inputs.continuation import OVERLAPS, Continuation
from .host import convert
from .host.media import Audio, fps_input, from_video, video_input
from .host.schema import CATEGORY, ConditionsSocket, aliases


class ContinueClip(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolContinue",
            display_name="Continue Clip",
            category=CATEGORY,
            search_aliases=aliases("extend video", "continue"),
            description="Starts the new clip with the last frames of another, and with their sound. Join Clips then "
            "puts the two together.",
            inputs=[
                io.Latent.Input(
                    "latent",
                    optional=True,
                    tooltip="The earlier clip's latents. Prefer them to its video: nothing is lost from clip to clip.",
                ),
                video_input("video", "The earlier clip, in place of latent: any video, or its frames."),
                io.Audio.Input("audio", optional=True, tooltip="The sound of the whole video, in place of its own."),
                io.Int.Input(
                    "frames",
                    default=Continuation.frames,
                    min=min(OVERLAPS),
                    max=max(OVERLAPS),
                    step=CHUNK_FRAMES,
                    optional=True,
                    tooltip="The overlap: 5, 22 or 39 frames. More carries motion and sound over better. The new "
                    "clip's length includes it.",
                ),
                ConditionsSocket.Input("conditions", optional=True, tooltip="Earlier conditions to add this one to."),
                fps_input(),
            ],
            outputs=[
                ConditionsSocket.Output("conditions", tooltip="For Text Encode or Film, or for the next condition."),
                io.Int.Output("frames", tooltip="The overlap, for Join Clips."),
            ],
        )

    @classmethod
    def execute(
        cls,
        latent: dict[str, Any] | None = None,
        video: Any = None,
        audio: Audio | None = None,
        frames: int = Continuation.frames,
        conditions: tuple[Condition, ...] = (),
        fps: float = 0.0,
    ) -> io.NodeOutput:
        if (latent is None) == (video is None):
            raise H3Error("Continue Clip takes the earlier clip either as latent or as video. Connect one of them.")
        if latent is None:
            return io.NodeOutput((*conditions, Continuation(from_video(video, fps, audio), frames)), frames)
        if audio is not None or fps:
            raise H3Error("A latent has its own sound and frame rate. Disconnect audio, and set fps to 0.")
        clips = convert.clips_of(convert.from_latent(latent))
        if len(clips) > 1:
            raise H3Error(f"The latent holds {len(clips)} clips, and only one can be continued. Connect a single clip.")
        return io.NodeOutput((*conditions, Continuation(clips[0], frames)), frames)
