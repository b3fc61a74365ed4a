"""Refusing the changes to a MODEL that the workers cannot apply.

A wrapper around the transformer runs in ComfyUI's process, so it works. A patch inside the transformer does not, except
for those of ComfyUI's own nodes that `stock_patches.py` recognises.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import comfy.context_windows

from ...h3_core.errors import H3Error
from ...h3_core.weights.lora.adapter import listed

log = logging.getLogger("h3_pool")

WRAPPER_KEY = "h3_pool"  # of the wrappers that we add ourselves
VIDEO_SHIFT_OPTION = "minimax_h3_sigma_shift_video"
AUDIO_SHIFT_OPTION = "minimax_h3_sigma_shift_audio"
REMOVE_NODE = "Remove the node that adds it, or use the stock model loader."
USE_PLAIN_LOADER = "For a LoRA, use ComfyUI's plain Load LoRA."

# The `transformer_options` that we apply, check one by one, or that act outside the transformer.
KNOWN_OPTIONS = {
    VIDEO_SHIFT_OPTION,
    AUDIO_SHIFT_OPTION,
    "patches",
    "patches_replace",
    "optimized_attention_override",
    "easycache",
    "wrappers",
    "callbacks",
}


def refusal(what: str, remedy: str = REMOVE_NODE) -> H3Error:
    return H3Error(f"The MODEL has {what}, which H3 Pool's workers cannot apply. {remedy}")


def function_names(patch: Any) -> Iterator[str]:
    """Yield the names of the functions in a nested patch, by which the user can recognise the node that added it."""
    if isinstance(patch, Mapping):
        patch = list(patch.values())
    if isinstance(patch, list | tuple):
        for item in patch:
            yield from function_names(item)
    elif patch is not None:
        yield getattr(patch, "__qualname__", type(patch).__name__)


def check_inputs(unused_inputs: Mapping[str, Any]) -> None:
    """Refuse a forward that sets an input that we ignore."""
    for key, value in unused_inputs.items():
        if value is not None:
            raise refusal("a ControlNet on its conditioning" if key == "control" else f"the input {key}")


def check_model(patcher: Any, cached: bool) -> None:
    """Refuse a MODEL with changes that the workers cannot apply. `cached` says that our step cache is on."""
    options = patcher.model_options.get("transformer_options", {})
    if "torch_compile_kwargs" in patcher.model_options:
        raise refusal("torch.compile")
    _check_context_windows(patcher)
    for key in patcher.object_patches:
        if key == "manual_cast_dtype":
            raise refusal("a compute precision", "Remove the node that adds it, and set dtype on H3 Pool's loader.")
        if key.startswith("diffusion_model"):
            raise refusal(f"a replacement for {key}")
    if patcher.injections:
        raise refusal(f"an injection ({listed(patcher.injections)})", USE_PLAIN_LOADER)
    if patcher.weight_wrapper_patches or any(patcher.hook_patches.values()):
        raise refusal("hooks on its weights", USE_PLAIN_LOADER)
    if cached and "easycache" in options:
        raise H3Error("EasyCache or LazyCache cannot be stacked on H3 Pool's cache. Use only one of them.")
    # An unknown option may be meant for a wrapper. Without one, only the transformer could have read it.
    if unknown := [key for key in options if key not in KNOWN_OPTIONS]:
        if not _has_other_wrappers(patcher, options):
            raise refusal(f"the option {listed(unknown)}")
        log.warning("The MODEL's options %s reach its wrappers, but not the transformer itself.", listed(unknown))


def _check_context_windows(patcher: Any) -> None:
    """Windows are cut outside the transformer, so they work wherever ComfyUI or another pack knows how to cut H3's."""
    is_stock = type(patcher.model_options.get("context_handler")) is comfy.context_windows.IndexListContextHandler
    if is_stock and not hasattr(patcher.model, "context_window_modality_dims"):
        raise H3Error(
            "The MODEL has context windows, but this version of ComfyUI cannot cut H3's video and sound into windows. "
            "Update ComfyUI, or remove the Context Windows node."
        )


def _has_other_wrappers(patcher: Any, options: Mapping[str, Any]) -> bool:
    if options.get("wrappers") or "model_function_wrapper" in patcher.model_options:
        return True
    return any(key != WRAPPER_KEY for wrappers in patcher.wrappers.values() for key in wrappers)
