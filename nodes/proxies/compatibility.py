"""Refusing the changes to a MODEL that the workers cannot apply.

A wrapper around the transformer runs in ComfyUI's process, so it works. A patch inside the transformer does not.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ...h3_core.errors import H3Error
from ...h3_core.weights.lora.adapter import listed

log = logging.getLogger("h3_pool")

WRAPPER_KEY = "h3_pool"  # of the wrapper that we add ourselves
VIDEO_SHIFT_OPTION = "minimax_h3_sigma_shift_video"
AUDIO_SHIFT_OPTION = "minimax_h3_sigma_shift_audio"
REMOVE_NODE = "Remove the node that adds it, or use the stock model loader."
CHOOSE_ATTENTION = (
    "Remove the node that adds it: choose attention on Load H3, and use H3 Sparse Attention. FastH3's is built in."
)

# The `transformer_options` that work, because we apply them or they act outside the transformer.
SUPPORTED_OPTIONS = {VIDEO_SHIFT_OPTION, AUDIO_SHIFT_OPTION, "easycache", "wrappers", "callbacks"}
# The `transformer_options` that patch the inside of the transformer, each with the remedy to suggest.
PATCH_OPTIONS = {
    "patches": REMOVE_NODE,
    "patches_replace": CHOOSE_ATTENTION,
    "optimized_attention_override": CHOOSE_ATTENTION,
}
# The `model_options` that cannot work, with what messages call them.
UNSUPPORTED_MODEL_OPTIONS = {"torch_compile_kwargs": "torch.compile", "context_handler": "context windows"}


def refusal(what: str, remedy: str = REMOVE_NODE) -> H3Error:
    return H3Error(f"The MODEL has {what}, which H3 Pool's workers cannot apply. {remedy}")


def _function_names(patch: Any) -> Iterator[str]:
    """Yield the names of the functions in a nested patch, by which the user can recognise the node that added it."""
    if isinstance(patch, Mapping):
        patch = list(patch.values())
    if isinstance(patch, list | tuple):
        for item in patch:
            yield from _function_names(item)
    elif patch is not None:
        yield getattr(patch, "__qualname__", type(patch).__name__)


def check_call(options: Mapping[str, Any], unused_inputs: Mapping[str, Any]) -> None:
    """Refuse a forward whose `transformer_options` patch the transformer, or that sets an input that we ignore."""
    for key, remedy in PATCH_OPTIONS.items():
        if names := dict.fromkeys(_function_names(options.get(key))):
            raise refusal(f"a patch inside the transformer ({key}: {listed(names, 3)})", remedy)
    for key, value in unused_inputs.items():
        if value is not None:
            raise refusal("a ControlNet" if key == "control" else f"the input {key}")


def check_model(patcher: Any, cached: bool) -> None:
    """Refuse a MODEL with changes that the workers cannot apply. `cached` says that our step cache is on."""
    options = patcher.model_options.get("transformer_options", {})
    check_call(options, {})
    for key, what in UNSUPPORTED_MODEL_OPTIONS.items():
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
    # An unknown option may be meant for a wrapper. Without one, only the transformer could have read it.
    if unknown := [key for key in options if key not in SUPPORTED_OPTIONS and key not in PATCH_OPTIONS]:
        if not _has_other_wrappers(patcher, options):
            raise refusal(f"the option {listed(unknown)}")
        log.warning("The MODEL's options %s reach its wrappers, but not the transformer itself.", listed(unknown))


def _has_other_wrappers(patcher: Any, options: Mapping[str, Any]) -> bool:
    if options.get("wrappers") or "model_function_wrapper" in patcher.model_options:
        return True
    return any(key != WRAPPER_KEY for wrappers in patcher.wrappers.values() for key in wrappers)
