"""The H3 LoRA node, which checks a LoRA file and adds it to the `h3` value."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..h3_core.checkpoint.loras import Lora, notices, open_loras, recipe_of
from ..h3_core.weights.component import QKV_LAYOUTS
from .host.handle import Handle, engine
from .host.model_files import fingerprint, lora_choices, lora_path
from .host.schema import CATEGORY, H3Socket, aliases, h3_input, tell


class H3Lora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolLora",
            display_name="H3 LoRA",
            category=CATEGORY,
            search_aliases=aliases("LoRA", "turbo"),
            description="Adds a LoRA to the transformer, without reloading it. Chain several. A Turbo LoRA brings its "
            "own steps and shifts, as long as the sampler's are 0.",
            inputs=[
                h3_input(),
                io.Combo.Input(
                    "path",
                    lora_choices(),
                    display_name="lora",
                    tooltip="A LoRA, LoKr, LoHa or DoRA in models/loras, from ComfyUI, kohya, diffusers, lightx2v or "
                    "DiffSynth.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=-100.0,
                    max=100.0,
                    step=0.01,
                    optional=True,
                    tooltip="1 is as trained. 0 turns it off, with its steps and shifts.",
                ),
                io.Float.Input(
                    "alpha",
                    default=0.0,
                    min=0.0,
                    max=4096.0,
                    step=0.5,
                    optional=True,
                    advanced=True,
                    tooltip="0 is the file's own. Set it only if the file does not record its alpha.",
                ),
                io.Combo.Input(
                    "qkv_layout",
                    list(QKV_LAYOUTS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="Leave it on auto, unless this node warns that it has guessed. It is the order of the "
                    "attention weights' rows that the LoRA was trained on: stacked for ComfyUI's files, and "
                    "interleaved for MiniMax's own.",
                ),
            ],
            outputs=[H3Socket.Output("h3", tooltip="For Parallel Sampler, or for the next H3 LoRA.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, path: str = "", **others: Any) -> object:
        return fingerprint(lora_path, path)

    @classmethod
    def execute(
        cls, h3: Handle, path: str, strength: float = 1.0, alpha: float = 0.0, qkv_layout: str = "auto"
    ) -> io.NodeOutput:
        lora = Lora(lora_path(path), strength, alpha or None, qkv_layout)
        checkpoint = engine(h3).checkpoint
        adapters = open_loras([lora], checkpoint)  # reads the header, so that a wrong file is reported on this node
        if adapters:
            [adapter] = adapters
            lines = [*notices(adapter, checkpoint.variant), str(recipe_of(adapter))]
            lines.append(f"Tensors changed: {len(adapter.changes)}.")
        else:  # its strength is 0
            lines = ["Off."]
        tell(cls.hidden.unique_id, "\n".join(filter(None, lines)))
        return io.NodeOutput(replace(h3, loras=(*h3.loras, lora)))
