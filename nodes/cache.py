"""Cache-DiT Accelerator."""

from dataclasses import replace

from comfy_api.latest import io

from ..h3_core.cache.config import MAX_BLOCKS, MAX_ORDER, PRESETS, CacheConfig
from ..h3_core.errors import H3Error
from ..h3_core.sampling.schedule import MAX_STEPS
from .host.handle import Handle
from .host.schema import CATEGORY, H3Socket, h3_input

PRESET = -1  # in place of a setting, since 0 means something for most of them


def _count(name: str, most: int, tooltip: str) -> io.Input:
    tooltip += " -1 is the preset's."
    return io.Int.Input(name, default=PRESET, min=PRESET, max=most, optional=True, advanced=True, tooltip=tooltip)


class CacheDiT(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        published = "; ".join(f"{name}: {preset.published}" for name, preset in PRESETS.items())
        return io.Schema(
            node_id="H3PoolCacheDiT",
            display_name="Cache-DiT Accelerator",
            category=CATEGORY,
            description="Skips most of the transformer in steps that change little. It trades fidelity for speed, and "
            "gains little with a few-step model. After a run it shows which steps were computed.",
            inputs=[
                h3_input(),
                io.Combo.Input(
                    "preset",
                    list(PRESETS),
                    default="balanced",
                    optional=True,
                    tooltip=f"As published for 50 steps, without the audio check. {published}.",
                ),
                _count("fn", MAX_BLOCKS, "First blocks, which always run and show how much a step changes."),
                _count("bn", MAX_BLOCKS, "Last blocks, which always run."),
                _count("warmup", MAX_STEPS, "First steps, which are always computed."),
                io.Float.Input(
                    "threshold",
                    default=PRESET,
                    min=PRESET,
                    max=1.0,
                    step=0.01,
                    round=0.001,
                    optional=True,
                    advanced=True,
                    tooltip="A step that changes less than this is reused. 0 never reuses. -1 is the preset's.",
                ),
                _count("max_consecutive", MAX_STEPS, "The most steps that are reused in a row."),
                _count(
                    "taylor_order", MAX_ORDER, "0 repeats the last result; 1 or 2 extrapolate it, with more memory."
                ),
                io.String.Input(
                    "mask",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Fixes the steps: 1 to compute and 0 to reuse, one for each, like 1111010101.",
                ),
                io.Boolean.Input(
                    "audio_check",
                    default=True,
                    optional=True,
                    tooltip="Reuse a step only if the sound also changed little. It is 1% of the tokens, so it would "
                    "otherwise go unnoticed. Fixed steps, from a mask or static, are not checked.",
                ),
            ],
            outputs=[H3Socket.Output("h3", tooltip="For Parallel Sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, h3: Handle, preset: str = "balanced", mask: str = "", audio_check: bool = True, **numbers: float
    ) -> io.NodeOutput:
        if h3.cache is not None:
            raise H3Error("This model already has a Cache-DiT Accelerator, and two cannot be stacked. Remove one.")
        given = {name: value for name, value in numbers.items() if value != PRESET}
        config = CacheConfig.preset(preset).changed(**given, mask=mask.strip() or None, audio_check=audio_check)
        return io.NodeOutput(replace(h3, cache=config, cache_node=cls.hidden.unique_id))
