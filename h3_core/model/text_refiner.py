"""The token refiner: plain transformer blocks that bring the text encoder's states to the DiT's width."""

from dataclasses import replace

from torch import Tensor

from ..architecture import DiTConfig
from ..attention.backends import sdpa
from ..ops.reference import REFERENCE_OPS
from ..parallel.tensor_parallel import TPShard
from ..runtime.memory import chunks
from ..weights.loader import Weights
from .dit import Block
from .norm import RMSNorm


class TextRefiner:
    """Its blocks are the DiT's without AdaLN and RoPE. It runs once a run, so each is built and then dropped."""

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self._config = replace(config, has_vsa_gates=False)
        self._refiner = weights.at("token_refiner")
        self.project = weights.linear("condition_proj", config.text_dim, config.hidden, bias=True)
        self.norm = RMSNorm(self._refiner.at("final_norm"), config.hidden, config.final_norm_eps)

    def block(self, index: int) -> Block:
        return Block(self._config, self._refiner.at(f"blocks.{index}"), TPShard.whole(self._config))

    def __call__(self, text: Tensor) -> Tensor:
        x = self.project(text)
        for index in range(self._config.refiner_blocks):
            _refine_(x, self.block(index))
            self._refiner.used()
        return self.norm(x)


def _refine_(x: Tensor, block: Block) -> None:
    attn = block.attn
    q, k, v = attn.qkv(block.norm1(x))
    attended, _ = sdpa.plain(attn.q_norm(q), attn.k_norm(k), v, False)
    x += attn.out(attended.flatten(1))
    for tokens in chunks(len(x)):
        x[tokens] += block.mlp(block.norm2(x[tokens]), REFERENCE_OPS)
