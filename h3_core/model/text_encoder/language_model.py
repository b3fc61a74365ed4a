"""The decoder layers of Qwen3-VL's language model. They stay quantised, and stream like the transformer's blocks."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...architecture import TextEncoderConfig
from ...ops.rope import RoPE
from ...runtime.devices import QuantKernels
from ...runtime.memory import chunks
from ...weights.loader import Weights
from ...weights.offload import OffloadedBlocks
from ..norm import RMSNorm


class DecoderLayer:
    def __init__(self, config: TextEncoderConfig, weights: Weights) -> None:
        self.head_dim = config.head_dim
        hidden = config.hidden
        query_width = config.heads * config.head_dim
        key_width = config.kv_heads * config.head_dim
        self.attention_norm = RMSNorm(weights.at("input_layernorm"), hidden, config.norm_eps)
        self.q = weights.linear("self_attn.q_proj", hidden, query_width)
        self.k = weights.linear("self_attn.k_proj", hidden, key_width)
        self.v = weights.linear("self_attn.v_proj", hidden, key_width)
        self.out = weights.linear("self_attn.o_proj", query_width, hidden)
        self.q_norm = RMSNorm(weights.at("self_attn.q_norm"), config.head_dim, config.norm_eps)
        self.k_norm = RMSNorm(weights.at("self_attn.k_norm"), config.head_dim, config.norm_eps)
        self.mlp_norm = RMSNorm(weights.at("post_attention_layernorm"), hidden, config.norm_eps)
        self.gate = weights.linear("mlp.gate_proj", hidden, config.ffn)
        self.up = weights.linear("mlp.up_proj", hidden, config.ffn)
        self.down = weights.linear("mlp.down_proj", config.ffn, hidden)

    def update_(self, x: Tensor, rope: RoPE) -> None:
        """Run the layer on `x` [tokens, hidden], in place."""
        x += self.out(self._attend(self.attention_norm(x), rope))
        for tokens in chunks(len(x)):
            h = self.mlp_norm(x[tokens])
            x[tokens].add_(self.down(F.silu(self.gate(h), inplace=True).mul_(self.up(h))))

    def _attend(self, h: Tensor, rope: RoPE) -> Tensor:
        q, k, v = (projection(h).unflatten(1, (-1, self.head_dim)) for projection in (self.q, self.k, self.v))
        q = rope.rotate_(self.q_norm(q))
        k = rope.rotate_(self.k_norm(k))
        # Each query head gets its own copy of k and v, which costs little beside the matmuls. SDPA in torch 2.11
        # gives grouped heads to its math kernel on Windows and in float32, and that one stores every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out[0].transpose(0, 1).flatten(1)


def offloaded_layers(config: TextEncoderConfig, weights: Weights) -> OffloadedBlocks[DecoderLayer]:
    """As in ComfyUI, a quantised matrix is dequantised for each use, and the activations are never quantised."""
    weights = replace(weights, quant_kernels=weights.quant_kernels & (QuantKernels.UNPACK | QuantKernels.ARITHMETIC))
    return OffloadedBlocks(weights.at("language_model.layers"), config.layers, partial(DecoderLayer, config))
