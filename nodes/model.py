"""The Use H3 as MODEL node, which lets ComfyUI's stock samplers run the DiT on the pool."""

from typing import Any

from comfy_api.latest import io

from ..h3_core.engine.params import SamplingParams
from .host.handle import Handle, engine
from .host.schema import CATEGORY, aliases, h3_input
from .proxies import relying_on_internals


def pooled_model(handle: Handle) -> Any:
    """Return a MODEL for this handle, with the shifts that its transformer and LoRAs were trained for."""
    sampling = engine(handle).sampling(SamplingParams(loras=handle.loras, external_sampler=True))
    shifts = sampling.schedule.video_shift, sampling.schedule.audio_shift
    with relying_on_internals("use Load H3 and Parallel Sampler, which are not affected"):
        from .proxies.model_patcher import build

        return build(handle, sampling.checkpoint.dit, shifts)


class UseAsModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolModel",
            display_name="Use H3 as MODEL",
            category=CATEGORY,
            search_aliases=aliases("model", "KSampler"),
            description="Takes the place of a workflow's model loader, so that ComfyUI's own samplers, schedulers and "
            "LoRA loaders run on the pool.",
            inputs=[h3_input()],
            outputs=[io.Model.Output("model", tooltip="For wherever Load Diffusion Model's output went.")],
        )

    @classmethod
    def execute(cls, h3: Handle) -> io.NodeOutput:
        return io.NodeOutput(pooled_model(h3))
