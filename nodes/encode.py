"""The Encode Video+Audio node, which turns a video, a sound or both into the latents that an edit starts from."""

import logging
from typing import Any

import comfy.model_management
from comfy_api.latest import io
from torch import Tensor

from ..h3_core.errors import H3Error
from ..h3_core.inputs.conditions import prepare_inputs
from ..h3_core.inputs.default_shape import TRAINED_FRAMES
from ..h3_core.inputs.references import Reference
from ..h3_core.inputs.soundtrack import OF_SOURCE
from ..h3_core.media.audio import original_of_video
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.media import Audio, fps_input, from_audio, from_video, to_audio, video_input
from .host.preflight import check_graph
from .host.schema import CATEGORY, aliases, h3_input, tell
from .host.size import size_arguments, size_inputs

log = logging.getLogger("h3_pool")

KEEP = ("auto", "nothing", "sound", "picture")


class Encode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolEncode",
            display_name="Encode Video+Audio",
            category=CATEGORY,
            search_aliases=aliases("video to video", "restyle", "inpaint", "lip sync", "VAE encode"),
            description="Fits a video, a sound or both to H3 and encodes them on the pool: to restyle, to inpaint, "
            "for lip-sync, or for new sound.",
            inputs=[
                h3_input(),
                video_input("video", "The clip to start from, of any size, frame rate and length."),
                io.Audio.Input("audio", optional=True, tooltip="A sound by itself, or in place of the video's."),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="White is made anew, and black is kept. One picture or one for each frame, at the video's "
                    "size.",
                ),
                io.Combo.Input(
                    "keep",
                    list(KEEP),
                    default="auto",
                    optional=True,
                    tooltip="What sampling leaves as it is. auto keeps the sound if there is any. Kept sound reaches "
                    "Decode as its original samples. picture makes new sound for the video.",
                ),
                *size_inputs(
                    advanced=("width", "height", "frames", "aspect_ratio"),
                    aspect_ratio="auto follows the video. Another ratio crops it.",
                    short_edge="0 keeps the video's size, up to the area of 1344x768.",
                    seconds="How much to use, from the start. With this and frames at 0, all of the video or sound is "
                    "used, up to 15 seconds.",
                ),
                fps_input(),
                io.Boolean.Input(
                    "still",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Encode only the first picture, to rework it as a still.",
                ),
            ],
            outputs=[io.Latent.Output("latent", tooltip="For Text Encode, which passes it on, or for a sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        h3: Handle,
        video: Any = None,
        audio: Audio | None = None,
        mask: Tensor | None = None,
        keep: str = "auto",
        fps: float = 0.0,
        still: bool = False,
        **size_widgets: Any,
    ) -> io.NodeOutput:
        _refuse_conflicts(video is not None, audio is not None, mask is not None, keep, fps, still)
        size = size_arguments(size_widgets, still)
        check_graph()
        source = None if video is None else from_video(video, fps, audio)
        inputs = prepare_inputs(
            None,
            comfy.model_management.throw_exception_if_processing_interrupted,
            source=source,
            mask=0 if keep == "picture" else mask,
            soundtrack=None if still else _soundtrack(source, audio, keep),
            still=still,
            **size,
        )
        for notice in inputs.notices:
            log.warning("%s", notice)
        encoded = acquire_engine(h3).encode_source(inputs)
        assert encoded is not None
        latent = convert.from_source(encoded)
        if inputs.soundtrack is not None:
            original = inputs.soundtrack.original
            latent = convert.with_soundtrack(latent, to_audio(original.waveform[None], original.rate))
        if source is None and not size.keys() - {"frames", "seconds"}:
            latent[convert.ANY_SIZE] = True
        kept = [name for name, is_kept in (("picture", keep == "picture"), ("sound", inputs.pins_sound)) if is_kept]
        tell(cls.hidden.unique_id, "\n".join([str(inputs.shape), *(f"The {name} is kept." for name in kept)]))
        return io.NodeOutput(latent)


def _refuse_conflicts(has_video: bool, has_audio: bool, has_mask: bool, keep: str, fps: float, still: bool) -> None:
    if not has_video and not has_audio:
        raise H3Error("Encode Video+Audio has nothing to encode. Connect a video, audio, or both.")
    if not has_video and (has_mask or fps or keep in ("nothing", "picture")):
        raise H3Error(
            "Without a video, the sound is kept and nothing else applies. Connect a video, or set keep to auto and "
            "fps to 0, with no mask."
        )
    if keep == "picture" and has_mask:
        raise H3Error("keep is picture, so the mask would change nothing. Disconnect it, or set keep to auto.")
    if still and (has_audio or keep in ("sound", "picture")):
        raise H3Error(
            "A still has no sound to keep or to make. Disconnect audio and set keep to auto, or turn still off."
        )


def _soundtrack(source: Reference | None, audio: Audio | None, keep: str) -> Reference | str | None:
    """Return the sound to keep, as the core's `soundtrack` argument."""
    if keep in ("nothing", "picture"):
        return None
    if audio is not None:
        return from_audio(audio)
    assert source is not None
    if isinstance(source.soundtrack, Reference) or original_of_video(source.source, TRAINED_FRAMES) is not None:
        return OF_SOURCE
    if keep == "sound":
        raise H3Error("keep is sound, but the video has none. Connect audio, or set keep to auto.")
    return None
