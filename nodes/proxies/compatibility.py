"""Which changes to a MODEL hold. What wraps the transformer runs in ComfyUI as ever; what reaches inside cannot."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ...h3_core.errors import H3Error
from ...h3_core.weights.lora.adapter import listed

log = logging.getLogger("h3_pool")

OURS = "h3_pool"  # the key of our own wrapper
SHIFTS = "minimax_h3_sigma_shift_video", "minimax_h3_sigma_shift_audio"
OUTSIDE = {*SHIFTS, "easycache", "wrappers", "callbacks"}  # among the transformer's options
REMOVE = "Remove the node that adds it, or use the stock model loader."
ATTENTION = "Remove the node that adds it: choose attention on Load H3, and FastH3's sparse attention is built in."
INSIDE = {"patches": REMOVE, "patches_replace": ATTENTION, "optimized_attention_override": ATTENTION}
MODEL_OPTIONS = {"torch_compile_kwargs": "torch.compile", "context_handler": "context windows"}


def refusal(what: str, remedy: str = REMOVE) -> H3Error:
    return H3Error(f"The MODEL has {what}, which H3 Pool's workers cannot apply. {remedy}")


def _names(value: Any) -> Iterator[str]:
    """Of the functions in a patch, by which its node can be recognised."""
    if isinstance(value, Mapping | list | tuple):
        for own in value.values() if isinstance(value, Mapping) else value:
            yield from _names(own)
    elif value is not None:
        yield getattr(value, "__qualname__", type(value).__name__)


def check_call(options: Mapping[str, Any], unknown: Mapping[str, Any]) -> None:
    """`unknown` holds the inputs of one forward that we have no use for."""
    for key, remedy in INSIDE.items():
        if names := dict.fromkeys(_names(options.get(key))):
            raise refusal(f"a patch inside the transformer ({key}: {listed(names, 3)})", remedy)
    for key, value in unknown.items():
        if value is not None:
            raise refusal("a ControlNet" if key == "control" else f"the input {key}")


def check_model(patcher: Any, cached: bool) -> None:
    options = patcher.model_options.get("transformer_options", {})
    check_call(options, {})
    for key, what in MODEL_OPTIONS.items():
        if key in patcher.model_options:
            raise refusal(what)
    for key in patcher.object_patches:
        if key == "manual_cast_dtype":
            raise refusal("a compute precision", "Remove the node that adds it, and set dtype on Load H3.")
        if key.startswith("diffusion_model"):
            raise refusal(f"a replacement for {key}")
    if patcher.injections:
        raise refusal(f"an injection ({listed(patcher.injections)})", "For a LoRA, use the plain loader or H3 LoRA.")
    if patcher.weight_wrapper_patches or any(patcher.hook_patches.values()):
        raise refusal("hooks on its weights", "For a LoRA, use the plain loader or H3 LoRA.")
    if cached and "easycache" in options:
        raise H3Error("EasyCache or LazyCache cannot be stacked on the Cache-DiT Accelerator. Remove one.")
    if unknown := [key for key in options if key not in OUTSIDE and key not in INSIDE]:
        wrapped = any(key != OURS for own in patcher.wrappers.values() for key in own) or options.get("wrappers")
        if not wrapped and "model_function_wrapper" not in patcher.model_options:
            raise refusal(f"the option {listed(unknown)}")
        log.warning("The MODEL's options %s reach its wrappers, but not the transformer itself.", listed(unknown))
