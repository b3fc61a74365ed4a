"""The Decode Video+Audio node, which runs both VAEs' decoders on the pool."""

from fractions import Fraction
from typing import Any

import comfy.utils
from comfy_api.latest import InputImpl, Types, io

from ..h3_core.geometry import FPS, SAMPLE_RATE
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.schema import CATEGORY, aliases, h3_input


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolDecode",
            display_name="Decode Video+Audio",
            category=CATEGORY,
            search_aliases=aliases("decode", "VAE"),
            description="Turns H3 latents into frames and stereo sound, with the video's tiles spread over the pool.",
            inputs=[
                h3_input(),
                io.Latent.Input("latent", tooltip="From Parallel Sampler, or from any sampler that ran H3."),
            ],
            outputs=[
                io.Video.Output("video", tooltip="24 frames a second with sound, ready for Save Video."),
                io.Image.Output("images", tooltip="The frames."),
                io.Audio.Output("audio", tooltip="The sound: stereo, 32 kHz."),
            ],
        )

    @classmethod
    def execute(cls, h3: Handle, latent: dict[str, Any]) -> io.NodeOutput:
        progress_bar = comfy.utils.ProgressBar(1)  # each update brings the real total
        frames, waveform = acquire_engine(h3).decode(convert.from_latent(latent), progress_bar.update_absolute)
        audio = {"waveform": waveform[None], "sample_rate": SAMPLE_RATE}
        video = InputImpl.VideoFromComponents(
            Types.VideoComponents(images=frames, audio=audio, frame_rate=Fraction(FPS))
        )
        return io.NodeOutput(video, frames, audio)
