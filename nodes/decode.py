"""The Decode Video+Audio node, which runs both VAEs' decoders on the pool."""

import logging
from pathlib import Path
from typing import Any

import comfy.utils
import folder_paths
import torch
from comfy_api.latest import io
from torch import Tensor

from ..h3_core.engine.fingerprints import data_fingerprint
from ..h3_core.errors import H3Error
from ..h3_core.geometry import FPS, SAMPLE_RATE, ClipShape, Latents
from .host import convert, latent_files
from .host.handle import Handle, acquire_engine
from .host.media import to_audio, to_video
from .host.schema import CATEGORY, aliases, h3_input

log = logging.getLogger("h3_pool")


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
                io.Video.Output(
                    "video",
                    tooltip="24 frames a second with sound, ready for Save Video. A batch gives one video for each "
                    "clip.",
                    is_output_list=True,
                ),
                io.Image.Output("images", tooltip="The frames, of one clip after another. For a still, the picture."),
                io.Audio.Output("audio", tooltip="The sound: stereo at 32 kHz, or a kept sound's original samples."),
            ],
        )

    @classmethod
    def execute(cls, h3: Handle, latent: dict[str, Any]) -> io.NodeOutput:
        clips = convert.clips_of(convert.from_latent(latent))
        ClipShape.of(clips[0])
        try:
            frames, waveforms = _decode(h3, clips)
        except Exception as error:
            whereabouts = _rescue(latent)
            if isinstance(error, H3Error):
                raise H3Error(f"{error} {whereabouts}") from error
            log.warning("%s", whereabouts)
            raise

        audio = to_audio(waveforms, SAMPLE_RATE)
        originals = [convert.soundtrack_of(latent, clip) for clip in clips]
        if (original := originals[0]) is not None and all(originals):
            audio = original | {"waveform": original["waveform"].repeat(len(clips), 1, 1)}
        videos = [
            to_video(own_frames, audio | {"waveform": waveform})
            for own_frames, waveform in zip(frames.chunk(len(clips)), audio["waveform"].split(1), strict=True)
        ]
        return io.NodeOutput(videos, frames, audio)


def _decode(h3: Handle, clips: list[Latents]) -> tuple[Tensor, Tensor]:
    """Return all the clips' frames, [clips × T, H, W, 3], and their sounds, [clips, 2, N]."""
    model = acquire_engine(h3)
    shape = ClipShape.of(clips[0])
    total = len(clips) * shape.frames
    progress_bar = comfy.utils.ProgressBar(total)

    def decode(index: int) -> tuple[Tensor, Tensor]:
        earlier = index * shape.frames

        def advance(done: int, _: int) -> None:
            progress_bar.update_absolute(earlier + done)

        if shape.frames > 1:
            return model.decode(clips[index], advance)
        return model.decode_video(clips[index].video), torch.zeros(2, SAMPLE_RATE // FPS)  # a still is silent

    if len(clips) == 1:
        frames, waveform = decode(0)
        return frames, waveform[None]
    model.check_memory(ClipShape(shape.width, shape.height, total + shape.frames))
    all_frames, waveforms = torch.empty(len(clips), shape.frames, shape.height, shape.width, 3), []
    for index in range(len(clips)):
        all_frames[index], waveform = decode(index)
        waveforms.append(waveform)
    return all_frames.flatten(0, 1), torch.stack(waveforms)


def _rescue(latent: dict[str, Any]) -> str:
    """Save latents that could not be decoded, and say how to go on from them."""
    folder = Path(folder_paths.get_output_directory(), latent_files.FOLDER)
    go_on = "Mend this and queue it again: with the same seed, H3 Pool does not sample again."
    try:
        # A name follows the contents, so that failing again adds no file.
        paths = [
            file.write(folder / f"undecoded_{data_fingerprint(file.latents)}{latent_files.SUFFIX}")
            for file in latent_files.as_files(latent, {})
        ]
    except H3Error as error:
        return f"{go_on} {error}"
    return f"{go_on} The latents are also saved for Load H3 Latents, as {', '.join(map(latent_files.name_of, paths))}."
