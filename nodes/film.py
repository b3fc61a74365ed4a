"""The Film node, which makes a video of any length from a list of shots."""

from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from comfy_api.latest import InputImpl, io

from ..h3_core.film.script import parse_shots
from ..h3_core.film.shots import DEFAULT_OVERLAP
from ..h3_core.inputs.conditions import Condition
from ..h3_core.inputs.continuation import OVERLAPS
from .host import convert
from .host.handle import Handle, acquire_engine
from .host.media import Audio, from_audio, temporary_video
from .host.preflight import check_graph
from .host.sampling import StepDisplay
from .host.schema import CATEGORY, ConditionsSocket, aliases, h3_input, tell
from .host.size import size_arguments, size_inputs
from .sampler import cfg_input, sampler_input, seed_input, steps_input

SHOTS_FOLDER = "h3_pool_shots"  # in ComfyUI's output folder
CUT = "cut"  # among the choices of overlap


class Film(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolFilm",
            display_name="Film",
            category=CATEGORY,
            search_aliases=aliases("film", "long video", "multi shot", "storyboard"),
            description="Makes a video of any length from a list of prompts. Each shot continues the one before it, "
            "in picture and sound.",
            inputs=[
                h3_input(),
                io.String.Input(
                    "shots",
                    multiline=True,
                    tooltip="One prompt a line. For settings of its own, write a line like "
                    '{"prompt": "Rain", "seconds": 8, "overlap": 0}.',
                ),
                seed_input(
                    "The first shot's seed. Each later shot takes the next number. Keep it fixed while you edit the "
                    "shots, so that finished ones are used again."
                ),
                *size_inputs(
                    advanced=("width", "height", "frames"),
                    frames="Each shot's length in frames, with its overlap. Leave it at 0 to use seconds.",
                    seconds="Each shot's length in seconds, with its overlap. H3 was trained on 5 to 15. With this "
                    "and frames at 0, it is about 5.",
                ),
                io.Combo.Input(
                    "overlap",
                    [CUT, *map(str, OVERLAPS)],
                    default=str(DEFAULT_OVERLAP),
                    optional=True,
                    tooltip="How many frames of the shot before it a shot starts from. They are shown only once. With "
                    "cut, each shot starts afresh.",
                ),
                steps_input(),
                sampler_input(),
                ConditionsSocket.Input(
                    "conditions",
                    optional=True,
                    tooltip="References hold for every shot. Keyframes count in the film's frames, and Continue Clip "
                    "starts the first shot.",
                ),
                io.Audio.Input(
                    "soundtrack",
                    optional=True,
                    tooltip="A sound for the whole film, which the picture is made to match.",
                ),
                io.String.Input(
                    "negative_prompt",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="What to avoid in every shot. It acts only when cfg is not 1.",
                ),
                cfg_input(),
            ],
            outputs=[
                io.Video.Output("video", tooltip="The whole film with its sound, ready for Save Video."),
                io.Latent.Output("last_shot", tooltip="The last shot's latents, for Continue Clip."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        h3: Handle,
        shots: str,
        seed: int,
        overlap: str = str(DEFAULT_OVERLAP),
        steps: int = 0,
        sampler: str = "auto",
        conditions: tuple[Condition, ...] = (),
        soundtrack: Audio | None = None,
        negative_prompt: str = "",
        cfg: float = 1.0,
        **size_widgets: Any,
    ) -> io.NodeOutput:
        script = parse_shots(shots, folder=None)  # without a folder, a shot cannot name a file on this machine
        check_graph()
        model = acquire_engine(h3)
        display = StepDisplay(model.checkpoint.dit)
        film = model.film(
            script,
            overlap=0 if overlap == CUT else int(overlap),
            output=temporary_video(),
            keep=Path(folder_paths.get_output_directory(), SHOTS_FOLDER),
            on_preview=display.preview,
            on_progress=display.advance,
            poll=comfy.model_management.throw_exception_if_processing_interrupted,
            seed=seed,
            steps=steps or None,
            sampler=None if sampler == "auto" else sampler,
            conditions=conditions,
            soundtrack=from_audio(soundtrack),
            negative_prompt=negative_prompt or None,
            cfg=cfg,
            loras=h3.loras,
            cache=h3.cache,
            sparse=h3.sparse,
            controls=h3.controls,
            **size_arguments(size_widgets),
        )
        reused = sum(shot["reused"] for shot in film.report["shots"])
        tell(cls.hidden.unique_id, f"{film.shape}\nShots sampled: {len(script) - reused}. Kept from earlier: {reused}.")
        if h3.cache_node is not None:
            summaries = [(number, shot["cache"]) for number, shot in enumerate(film.report["shots"], 1)]
            tell(h3.cache_node, "\n".join(f"Shot {number}: {cache['summary']}" for number, cache in summaries))
        return io.NodeOutput(InputImpl.VideoFromFile(str(film.path)), convert.to_latent(film.shots[-1]))
