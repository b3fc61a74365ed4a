"""The Cache-DiT Accelerator node, which adds either cache, Cache-DiT or Spectrum, to a model."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..h3_core.cache.config import MAX_BLOCKS, MAX_ORDER, PRESETS, CacheConfig
from ..h3_core.errors import H3Error
from ..h3_core.sampling.schedule import MAX_STEPS
from .host.handle import Handle
from .host.schema import CATEGORY, H3Socket, aliases, h3_input

FROM_PRESET = -1  # leaves a setting as the preset has it; 0 cannot, since it is a real value for most of them


def _whole_setting(name: str, most: int, tooltip: str) -> io.Input:
    return io.Int.Input(name, max=most, **_setting_options(tooltip))


def _fractional_setting(name: str, most: float, step: float, tooltip: str) -> io.Input:
    return io.Float.Input(name, max=most, step=step, round=0.001, **_setting_options(tooltip))


def _setting_options(tooltip: str) -> dict[str, Any]:
    tooltip += " -1 is the preset's."
    return {"default": FROM_PRESET, "min": FROM_PRESET, "optional": True, "advanced": True, "tooltip": tooltip}


class CacheDiT(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        published = "; ".join(f"{name}: {preset.published}" for name, preset in PRESETS.items())
        return io.Schema(
            node_id="H3PoolCacheDiT",
            display_name="Cache-DiT Accelerator",
            category=CATEGORY,
            search_aliases=aliases("cache", "spectrum", "speed up"),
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
                _whole_setting("fn", MAX_BLOCKS, "First blocks, which always run and show how much a step changes."),
                _whole_setting("bn", MAX_BLOCKS, "Last blocks, which always run."),
                _whole_setting("warmup", MAX_STEPS, "First steps, which are always computed."),
                _fractional_setting(
                    "threshold", 1.0, 0.01, "A step that changes less than this is reused. 0 never reuses."
                ),
                _whole_setting("max_consecutive", MAX_STEPS, "The most steps that are reused in a row."),
                _whole_setting(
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
                    "otherwise go unnoticed. Fixed steps, from a mask, static or spectrum, are not checked.",
                ),
                _fractional_setting(
                    "window", MAX_STEPS, 0.25, "For spectrum: after the warm-up, one step in this many is computed."
                ),
                _fractional_setting(
                    "window_growth", MAX_STEPS, 0.25, "For spectrum: added to the window after each computed step."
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
        given = {name: value for name, value in numbers.items() if value != FROM_PRESET}
        if not audio_check:  # the widget is on unless the user has changed it
            given["audio_check"] = False
        config = CacheConfig.preset(preset).changed(**given, mask=mask.strip() or None)
        return io.NodeOutput(replace(h3, cache=config, cache_node=cls.hidden.unique_id))
