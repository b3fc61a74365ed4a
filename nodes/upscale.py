"""The Upscale H3 Latent node, which brings a clip's latents to another size for a second sampler to refine."""

from typing import Any

from comfy_api.latest import io

from ..h3_core.errors import H3Error
from ..h3_core.geometry import ClipShape, nearest_side
from ..h3_core.sampling.upscale import resize_latents
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.schema import CATEGORY, H3Socket, aliases, tell
from .host.size import pixels_input

DEFAULT_SCALE = 2.0


class Upscale(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        side = "A multiple of 32. With only one of width and height, the other follows. With neither, scale decides."
        return io.Schema(
            node_id="H3PoolUpscale",
            display_name="Upscale H3 Latent",
            category=CATEGORY,
            search_aliases=aliases("upscale", "resize latent", "hires fix"),
            description="Enlarges a draft's picture and keeps its sound. Sample the result with a denoise of about "
            "0.5 to add the detail.",
            inputs=[
                io.Latent.Input("latent", tooltip="From a sampler, or from Load H3 Latents."),
                pixels_input("width", side),
                pixels_input("height", side),
                io.Float.Input(
                    "scale",
                    default=DEFAULT_SCALE,
                    min=0.1,
                    max=8.0,
                    step=0.05,
                    optional=True,
                    tooltip="Multiplies both sides, while width and height are 0.",
                ),
                H3Socket.Input(
                    "h3",
                    optional=True,
                    tooltip="With it, the clip is decoded, enlarged and encoded again on the pool. Without it, the "
                    "latents are interpolated, which is instant but blurs more.",
                ),
            ],
            outputs=[io.Latent.Output("latent", tooltip="For a second sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        latent: dict[str, Any],
        width: int = 0,
        height: int = 0,
        scale: float = DEFAULT_SCALE,
        h3: Handle | None = None,
    ) -> io.NodeOutput:
        clips = convert.clips_of(convert.from_latent(latent))
        draft = ClipShape.of(clips[0])
        if width or height:
            if scale != DEFAULT_SCALE:
                raise H3Error(f"The size is given twice. Set width and height to 0, or scale to {DEFAULT_SCALE:g}.")
            scale = width / draft.width if width else height / draft.height
        size = width or nearest_side(draft.width * scale), height or nearest_side(draft.height * scale)
        if h3 is None:
            resized = [resize_latents(clip, *size) for clip in clips]
        else:
            resized = [acquire_engine(h3).resize(clip, *size) for clip in clips]
        tell(cls.hidden.unique_id, str(ClipShape.of(resized[0])))
        return io.NodeOutput(convert.with_new_size(latent, convert.batch_of(resized)))
