"""Qwen3-VL as H3's text encoder. transformers supplies the vision tower and the rotary positions."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...architecture import TextEncoderConfig
from ...errors import H3Error
from ...ops.rope import RoPE
from ...runtime.devices import QuantKernels
from ...weights.loader import Weights
from ...weights.offload import OffloadedBlocks
from ...weights.resident import Resident
from .language_model import DecoderLayer, offloaded_layers
from .tokenizer import PADDING, PICTURE, SPLICED, VIDEO, VISION_END, VISION_START, Prompt, Tokenizer
from .vision_inputs import vision_inputs

EMBEDDING = "language_model.embed_tokens"
# For each placeholder token, what transformers calls the patches that stand in for it, and their grids.
VISION_INPUTS = {PICTURE: ("pixel_values", "image_grid_thw"), VIDEO: ("pixel_values_videos", "video_grid_thw")}

NamedTensors = list[tuple[str, Tensor]]


def list_tensors(config: TextEncoderConfig, weights: Weights) -> None:
    """Ask for every tensor that `TextEncoder` loads, without importing transformers."""
    weights.linear(EMBEDDING, config.hidden, config.vocabulary)
    offloaded_layers(config, weights).measure()
    _vision_parameters(config, weights.at("visual"))


def _vision_parameters(config: TextEncoderConfig, weights: Weights) -> NamedTensors:
    """Load the vision tower's tensors, under the names that transformers gives them."""
    width = config.vision_hidden
    merged = width * config.vision_merge**2
    patch = (config.vision_patch_frames, config.vision_patch, config.vision_patch)
    layers: dict[str, tuple[int, ...]] = {"patch_embed.proj": (width, 3, *patch)}
    for index in range(config.vision_blocks):
        layers |= {
            f"blocks.{index}.norm1": (width,),
            f"blocks.{index}.attn.qkv": (3 * width, width),
            f"blocks.{index}.attn.proj": (width, width),
            f"blocks.{index}.norm2": (width,),
            f"blocks.{index}.mlp.linear_fc1": (config.vision_ffn, width),
            f"blocks.{index}.mlp.linear_fc2": (width, config.vision_ffn),
        }
    for name in ("merger", *(f"deepstack_merger_list.{index}" for index in range(len(config.deepstack_blocks)))):
        layers |= {
            f"{name}.norm": (width if name == "merger" else merged,),
            f"{name}.linear_fc1": (merged, merged),
            f"{name}.linear_fc2": (config.hidden, merged),
        }
    shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (config.vision_positions, width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return [(name, weights.tensor(name, *shape)) for name, shape in shapes.items()]


def resident_vision_tower(config: TextEncoderConfig, weights: Weights) -> Resident[NamedTensors]:
    return Resident(weights.at("visual"), lambda tower: _vision_parameters(config, tower))


def _empty_model(config: TextEncoderConfig, marks: dict[str, int]) -> Any:
    """Build transformers' model with real buffers, but parameters that take no memory."""
    from transformers import Qwen3VLConfig, Qwen3VLModel

    text = {
        "vocab_size": config.vocabulary,
        "hidden_size": config.hidden,
        "intermediate_size": config.ffn,
        "num_hidden_layers": 1,  # which never runs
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
        "attn_implementation": "sdpa",
    }
    hook: Any = nn.modules.module.register_module_parameter_registration_hook  # its annotation forbids a replacement
    with hook(lambda module, name, value: _weightless(value)):
        return Qwen3VLModel(Qwen3VLConfig(**settings)).eval()


def _weightless(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)


@dataclass(frozen=True)
class _VisionFeatures:
    """The vision tower's output for all pictures, or for all videos."""

    tokens: Tensor  # their places in the sequence
    embeddings: Tensor  # [tokens, hidden]
    deepstack: Sequence[Tensor]  # the same shape: one is added after each of the first layers


class TextEncoder:
    def __init__(
        self,
        config: TextEncoderConfig,
        weights: Weights,
        tokenizer: Tokenizer,
        layers: OffloadedBlocks[DecoderLayer],
        vision_tower: Resident[NamedTensors],
    ) -> None:
        self._config = config
        self._weights = weights
        self._tokenizer = tokenizer
        self._layers = layers
        self._vision_tower = vision_tower
        # Tokens are looked up in the file, so that only their rows are uploaded.
        on_host = replace(weights, device=torch.device("cpu"), quant_kernels=QuantKernels.NONE)
        self._embedding = on_host.matrix(EMBEDDING, config.hidden, config.vocabulary)
        self._model = _empty_model(config, tokenizer.marks)
        for module in self._model.visual.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(weights.device))

    def __call__(self, prompt: Prompt, shown: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """Return the states [L, hidden] and each token's modality [L], on the host.

        What is `shown` before the prompt is uint8 pictures [H, W, 3], videos [T, H, W, 3] at `SHOWN_FPS`, and None for
        sound, of which the model sees only the label.
        """
        inputs, presented = vision_inputs(self._config, shown)
        token_ids, modalities = self._tokenizer.present(prompt, presented)
        if max(token_ids) >= self._config.vocabulary:
            raise H3Error(
                "The tokenizer has more tokens than the text encoder. Use the two that were published together."
            )
        ids = torch.tensor(token_ids)
        spliced = ids == SPLICED
        ids[spliced] = self._tokenizer.marks[PADDING]  # so that they count as text when positions are assigned
        embedded = self._embedding.dense(ids)
        if vectors := [piece for piece in prompt if isinstance(piece, Tensor)]:
            embedded[spliced] = torch.cat(vectors).to(embedded.dtype)
        x = self._weights.place(embedded)
        vision = self._see(ids, inputs) if inputs else []
        for features in vision:
            x[features.tokens] = features.embeddings
        rope = self._rope(ids, inputs)
        for index in self._layers.prefetched():
            self._layers[index].update_(x, rope)
            for features in vision:
                if index < len(features.deepstack):
                    x[features.tokens] += features.deepstack[index]
        return x.cpu(), torch.tensor(modalities)

    def _see(self, ids: Tensor, inputs: dict[str, Tensor]) -> list[_VisionFeatures]:
        device = self._weights.device
        parameters = dict(self._vision_tower.get())
        vision = []
        for mark, (patches, grids) in VISION_INPUTS.items():
            if patches not in inputs:
                continue
            arguments = (self._weights.place(inputs[patches]), inputs[grids].to(device))
            output = torch.func.functional_call(self._model.visual, parameters, arguments)
            if not isinstance(output, tuple):  # transformers 4 returns this pair itself
                output = (output.pooler_output, output.deepstack_features)
            tokens = (ids == self._tokenizer.marks[mark]).nonzero()[:, 0]
            vision.append(_VisionFeatures(tokens.to(device), *output))
        self._weights.at("visual").forget()
        return vision

    def _rope(self, ids: Tensor, inputs: dict[str, Tensor]) -> RoPE:
        """Work out each token's position in time, height and width on the host, and upload its rotations."""
        arguments = {grids: inputs[grids] for _, grids in VISION_INPUTS.values() if grids in inputs}
        if "mm_token_type_ids" in inspect.signature(self._model.get_rope_index).parameters:  # not in transformers 4
            marks = self._tokenizer.marks
            arguments["mm_token_type_ids"] = ((ids == marks[PICTURE]) + 2 * (ids == marks[VIDEO]))[None]
        positions, _ = self._model.get_rope_index(ids[None], **arguments)
        tables = self._model.language_model.rotary_emb(torch.empty(0, dtype=self._weights.dtype), positions)
        cos, sin = (table[0, :, None, : self._config.head_dim // 2] for table in tables)  # the two halves are equal
        return RoPE(torch.stack((cos, -sin, sin, cos), dim=-1).unflatten(-1, (2, 2)).to(self._weights.device))
