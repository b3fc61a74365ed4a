"""The nodes Save H3 Latents and Load H3 Latents, whose files are those of `Latents.save` in Python."""

import json
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args
from comfy_api.latest import io

from ..h3_core.engine.recipe import VERSION
from ..h3_core.geometry import ClipShape
from ..h3_core.latents import Latents
from .host import latent_files
from .host.model_files import fingerprint
from .host.schema import CATEGORY, aliases, tell


class SaveLatents(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolSaveLatents",
            display_name="Save H3 Latents",
            category=CATEGORY,
            search_aliases=aliases("save latent"),
            description="Saves a clip's video and audio latents in one file, to decode, refine or continue later.",
            inputs=[
                io.Latent.Input("latent", tooltip="From any sampler that ran H3. Each clip of a batch gets a file."),
                io.String.Input(
                    "filename_prefix",
                    default=f"{latent_files.FOLDER}/h3",
                    optional=True,
                    tooltip="The start of the file's path in ComfyUI's output folder. Load H3 Latents lists the "
                    f"files under {latent_files.FOLDER}/.",
                ),
            ],
            outputs=[io.Latent.Output("latent", tooltip="The same latents, once they are saved.")],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, latent: dict[str, Any], filename_prefix: str = f"{latent_files.FOLDER}/h3") -> io.NodeOutput:
        # With the workflow in its metadata, the file opens that workflow when it is dropped on the canvas.
        workflow = {} if args.disable_metadata else {"prompt": cls.hidden.prompt, **(cls.hidden.extra_pnginfo or {})}
        notes = {name: json.dumps(value) for name, value in workflow.items()} | {"h3_pool_version": VERSION}
        files = latent_files.as_files(latent, notes)
        shape = ClipShape.of(files[0].latents)
        folder, name, first_number, subfolder, _ = folder_paths.get_save_image_path(
            filename_prefix, folder_paths.get_output_directory(), shape.width, shape.height
        )
        paths = [
            file.write(Path(folder, f"{name}_{number:05}_{latent_files.SUFFIX}"))
            for number, file in enumerate(files, first_number)
        ]
        tell(cls.hidden.unique_id, "\n".join(path.name for path in paths))
        saved = [{"filename": path.name, "subfolder": subfolder, "type": "output"} for path in paths]
        return io.NodeOutput(latent, ui={"latents": saved})


class LoadLatents(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolLoadLatents",
            display_name="Load H3 Latents",
            category=CATEGORY,
            search_aliases=aliases("load latent"),
            description="Loads the latents that Save H3 Latents, Python or the command line saved.",
            inputs=[
                io.Combo.Input(
                    "file",
                    list(latent_files.choices()),
                    tooltip=f"A file in ComfyUI's output/{latent_files.FOLDER} or input folder. Refresh to list new "
                    "ones.",
                )
            ],
            outputs=[io.Latent.Output("latent", tooltip="For Decode Video+Audio, Upscale H3 Latent or Continue Clip.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, file: str = "") -> object:
        return fingerprint(lambda name: str(latent_files.path_of(name)), file)

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        latents = Latents.load(latent_files.path_of(file))
        tell(cls.hidden.unique_id, str(ClipShape.of(latents)))
        return io.NodeOutput(latent_files.as_latent(latents))
