"""The Use H3 as MODEL node, which lets ComfyUI's stock samplers run the DiT on the pool."""

from comfy_api.latest import io

from ..h3_core.engine.params import SamplingParams
from ..h3_core.errors import H3Error
from .host.handle import Handle, engine
from .host.schema import CATEGORY, h3_input


class UseAsModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolModel",
            display_name="Use H3 as MODEL",
            category=CATEGORY,
            description="Takes the place of a workflow's model loader, so that ComfyUI's own samplers, schedulers and "
            "LoRA loaders run on the pool.",
            inputs=[h3_input()],
            outputs=[io.Model.Output("model", tooltip="For wherever Load Diffusion Model's output went.")],
        )

    @classmethod
    def execute(cls, h3: Handle) -> io.NodeOutput:
        sampling = engine(h3).sampling(SamplingParams(loras=h3.loras, external_sampler=True))
        shifts = sampling.schedule.video_shift, sampling.schedule.audio_shift
        try:
            # Imported here, so that a change in ComfyUI's internals can break only this node.
            from .proxies.model_patcher import build

            return io.NodeOutput(build(h3, sampling.checkpoint.dit, shifts))
        except Exception as error:
            raise H3Error(
                f"This version of ComfyUI runs H3 in a way that Use H3 as MODEL does not know ({error!r}). Update H3 "
                "Pool, or use Parallel Sampler: it and the other nodes are not affected."
            ) from error
