"""The CLIP: ComfyUI's own class, around a tokenizer that only notes the request and an encoder that sends it on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import comfy.sd
import torch
from torch import Tensor

from ...h3_core.errors import H3Error
from ...h3_core.inputs.embeddings import KEY
from ...h3_core.model.text_encoder.vision_inputs import SHOWN_FPS
from ..host.pooled_network import PooledNetwork
from .weightless import CPU, WeightlessModule, WeightlessPatcher

USE_STOCK_LOADER = "Use ComfyUI's own Load CLIP for this."


@dataclass(frozen=True)
class _Request:
    """What stands in for tokens. The workers make the real ones."""

    prompt: str
    shown: tuple[Tensor | None, ...]  # as `Stages.encode_prompt` takes them


class _Tokenizer:
    def tokenize_with_weights(
        self,
        text: str,
        return_word_ids: bool = False,
        images: Sequence[Tensor] = (),
        minimax_ref_items: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> dict[str, _Request]:
        """Take the arguments of ComfyUI's H3 tokenizer, which likewise ignores the options of other models."""
        if "picture_label" in options:
            raise H3Error(f"This prompt is for MiniMax-H3-Image, which H3 Pool does not run. {USE_STOCK_LOADER}")
        items = minimax_ref_items or [{"type": "image", "data": image} for image in images]
        unescaped = text.replace("\\(", "(").replace("\\)", ")")  # ComfyUI's way to write a literal parenthesis
        return {KEY: _Request(unescaped, tuple(map(_shown, items)))}


def _shown(item: Mapping[str, Any]) -> Tensor | None:
    """Turn one of ComfyUI's references into the uint8 picture or video that the text encoder sees."""
    if item["type"] == "audio":
        return None
    frames: Tensor = item["data"]
    timestamps = item.get("timestamps")
    if timestamps is not None and list(timestamps) != [index / SHOWN_FPS for index in range(len(frames))]:
        raise H3Error(
            f"This node shows the text encoder a video at other than {SHOWN_FPS} frames a second. {USE_STOCK_LOADER}"
        )
    pixels = frames[0] if item["type"] == "image" else frames
    return (pixels[..., :3].float().clamp(0, 1) * 255).round().to("cpu", torch.uint8)


class _TextEncoder(WeightlessModule):
    """The stand-in for Qwen3-VL, with its weights under the names that ComfyUI gives them."""

    def __init__(self, network: PooledNetwork) -> None:
        shapes = {
            f"{KEY}.transformer.{name.replace('language_model.', 'model.')}": stored.shape
            for name, stored in network.component.tensors.items()
        }
        super().__init__(shapes)
        self._network = network

    def reset_clip_options(self) -> None:
        pass  # none is ever set

    def set_clip_options(self, options: Mapping[str, Any]) -> None:
        if options.get("layer") is not None:
            raise H3Error("H3's text encoder always stops at its 50th layer here. Remove CLIP Set Last Layer.")

    def encode_token_weights(self, tokens: Mapping[str, Any]) -> tuple[Tensor, None, dict[str, Tensor]]:
        request = tokens.get(KEY)
        if not isinstance(request, _Request):
            raise H3Error(f"This node makes or changes the prompt's tokens itself. {USE_STOCK_LOADER}")
        with self._network.stages() as stages:
            states, tags = stages.encode_prompt(request.prompt, request.shown)
        return states[None].to(torch.float32, copy=True), None, {"minimax_token_tags": tags.to(torch.long, copy=True)}

    def generate(self, *arguments: object, **options: object) -> NoReturn:
        raise H3Error("H3's text encoder lacks the layers that write text. Give this node a language model's CLIP.")


class _EncoderPatcher(WeightlessPatcher):
    """Refuses changes to the text encoder's weights. Most LoRAs have none, and pass through Load LoRA as usual."""

    def add_patches(self, patches: Mapping[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0) -> Any:
        if (strength_patch, strength_model) != (0, 1):
            self._refuse_own(patches)
        return []

    def add_hook_patches(self, hook: Any, patches: Mapping[Any, Any], *arguments: Any, **options: Any) -> Any:
        self._refuse_own(patches)
        return []

    def _refuse_own(self, patches: Mapping[Any, Any]) -> None:
        if patches.keys() & self.model.state_dict().keys():
            raise H3Error(
                "This LoRA or merge changes the text encoder, which H3 Pool's workers cannot apply. Set strength_clip "
                "to 0, or use ComfyUI's own Load CLIP."
            )


def build_clip(network: PooledNetwork) -> Any:
    clip = comfy.sd.CLIP(no_init=True)
    clip.tokenizer = _Tokenizer()
    clip.cond_stage_model = _TextEncoder(network)
    clip.patcher = _EncoderPatcher(clip.cond_stage_model, CPU, CPU)
    clip.patcher.is_clip = True
    # The rest is as ComfyUI's constructor leaves it.
    clip.layer_idx = None
    clip.tokenizer_options = {}
    clip.use_clip_schedule = False
    clip.apply_hooks_to_conds = None
    return clip
