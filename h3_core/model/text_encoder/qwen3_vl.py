"""Qwen3-VL, run through transformers, one layer on the device at a time: it is larger than the transformer itself."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...architecture import TextEncoderConfig
from ...errors import H3Error
from ...runtime.devices import QuantKernels
from ...weights.loader import Weights
from .tokenizer import PICTURE, VIDEO, VISION_END, VISION_START, Tokenizer
from .vision_inputs import vision_inputs


def list_tensors(config: TextEncoderConfig, weights: Weights) -> None:
    """Ask for every tensor that `TextEncoder` loads.

    Stated here so that checking a file need not import transformers.
    """
    hidden, vision, merged = config.hidden, config.vision_hidden, config.vision_hidden * config.vision_merge**2

    def weight(name: str, *shape: int) -> None:
        if len(shape) == 2:  # it may be quantised
            weights.linear(name, shape[1], shape[0])
        else:
            weights.stored(f"{name}.weight", *shape)

    def with_bias(name: str, *shape: int) -> None:
        weight(f"visual.{name}", *shape)
        weights.stored(f"visual.{name}.bias", shape[0])

    weight("language_model.embed_tokens", config.vocabulary, hidden)
    inner, shared = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (inner, hidden),
        "self_attn.k_proj": (shared, hidden),
        "self_attn.v_proj": (shared, hidden),
        "self_attn.o_proj": (hidden, inner),
        "self_attn.q_norm": (config.head_dim,),
        "self_attn.k_norm": (config.head_dim,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (config.ffn, hidden),
        "mlp.up_proj": (config.ffn, hidden),
        "mlp.down_proj": (hidden, config.ffn),
    }
    for index in range(config.layers):
        for name, shape in layer.items():
            weight(f"language_model.layers.{index}.{name}", *shape)

    weight("visual.pos_embed", config.vision_positions, vision)
    with_bias("patch_embed.proj", vision, 3, config.vision_patch_frames, config.vision_patch, config.vision_patch)
    for index in range(config.vision_blocks):
        with_bias(f"blocks.{index}.norm1", vision)
        with_bias(f"blocks.{index}.attn.qkv", 3 * vision, vision)
        with_bias(f"blocks.{index}.attn.proj", vision, vision)
        with_bias(f"blocks.{index}.norm2", vision)
        with_bias(f"blocks.{index}.mlp.linear_fc1", config.vision_ffn, vision)
        with_bias(f"blocks.{index}.mlp.linear_fc2", vision, config.vision_ffn)
    mergers = {"merger": vision} | {
        f"deepstack_merger_list.{index}": merged for index in range(len(config.deepstack_blocks))
    }
    for name, normed in mergers.items():
        with_bias(f"{name}.norm", normed)
        with_bias(f"{name}.linear_fc1", merged, merged)
        with_bias(f"{name}.linear_fc2", hidden, merged)


def _empty_model(config: TextEncoderConfig, marks: dict[str, int]) -> Any:
    """transformers' model with real buffers, but parameters that take no memory."""
    from transformers import Qwen3VLConfig, Qwen3VLModel

    text = {
        "vocab_size": config.vocabulary,
        "hidden_size": config.hidden,
        "intermediate_size": config.ffn,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": {
            "rope_type": "default",
            "mrope_interleaved": True,
            "mrope_section": list(config.rope_sections),
        },
    }
    vision = {
        "depth": config.vision_blocks,
        "hidden_size": config.vision_hidden,
        "intermediate_size": config.vision_ffn,
        "num_heads": config.vision_heads,
        "num_position_embeddings": config.vision_positions,
        "out_hidden_size": config.hidden,
        "patch_size": config.vision_patch,
        "temporal_patch_size": config.vision_patch_frames,
        "spatial_merge_size": config.vision_merge,
        "deepstack_visual_indexes": list(config.deepstack_blocks),
    }
    settings: dict[str, Any] = {
        "text_config": text,
        "vision_config": vision,
        "image_token_id": marks[PICTURE],
        "video_token_id": marks[VIDEO],
        "vision_start_token_id": marks[VISION_START],
        "vision_end_token_id": marks[VISION_END],
        "attn_implementation": "sdpa",  # it is causal, which Laser cannot do
    }
    hook: Any = nn.modules.module.register_module_parameter_registration_hook  # its annotation forbids a replacement
    with hook(lambda module, name, value: _weightless(value)):
        return Qwen3VLModel(Qwen3VLConfig(**settings)).eval()


def _weightless(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)


def _fill(module: nn.Module, weights: Weights) -> None:
    """A quantised layer travels as it is stored, and is dequantised on the device for its one use."""
    tensors = {name: weights.tensor(name, *parameter.shape) for name, parameter in module.named_parameters()}
    module.load_state_dict(tensors, strict=False, assign=True)


def _empty(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict(
        {name: _weightless(value) for name, value in module.named_parameters()}, strict=False, assign=True
    )
    weights.used()


class _HostEmbedding(nn.Module):
    """Looks tokens up in the file, so that only their rows travel."""

    def __init__(self, config: TextEncoderConfig, weights: Weights) -> None:
        super().__init__()
        self._weights, on_host = weights, replace(weights, device=torch.device("cpu"), quant_kernels=QuantKernels.NONE)
        self._table = on_host.matrix("language_model.embed_tokens", config.hidden, config.vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self._weights.place(self._table.dense(ids.cpu()))


class TextEncoder:
    def __init__(self, config: TextEncoderConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self._config, self._weights, self._tokenizer = config, weights, tokenizer
        self.model = _empty_model(config, tokenizer.marks)
        language = self.model.language_model
        language.embed_tokens, language.norm = _HostEmbedding(config, weights), nn.Identity()
        for index, layer in enumerate(language.layers):
            own = weights.at(f"language_model.layers.{index}")
            layer.register_forward_pre_hook(lambda module, inputs, own=own: _fill(module, own))
            layer.register_forward_hook(lambda module, inputs, output, own=own: _empty(module, own), always_call=True)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(weights.device))

    def __call__(self, prompt: str, shown: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """Gives the states [L, hidden] and each token's modality [L], on the host.

        What is `shown` before the prompt is uint8 pictures [H, W, 3], videos [T, H, W, 3] at `SHOWN_FPS`, and None for
        sound, of which it sees only the label.
        """
        inputs, presented = vision_inputs(self._config, shown)
        seeing, marks = bool(inputs), self._tokenizer.marks
        ids, tags = self._tokenizer.present(prompt, presented)
        if max(ids) >= self._config.vocabulary:
            raise H3Error(
                "The tokenizer has more tokens than the text encoder. Use the two that were published together."
            )
        tokens = inputs["input_ids"] = torch.tensor([ids])
        if "mm_token_type_ids" in inspect.signature(self.model.forward).parameters:  # transformers 4 has none
            inputs["mm_token_type_ids"] = (tokens == marks[PICTURE]) + 2 * (tokens == marks[VIDEO])
        try:
            if seeing:
                _fill(self.model.visual, self._weights.at("visual"))
            inputs = {name: value.to(self._weights.device) for name, value in inputs.items()}
            states = self.model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False)
        finally:
            _empty(self.model.visual, self._weights.at("visual"))
        return states.last_hidden_state[0].cpu(), torch.tensor(tags)
