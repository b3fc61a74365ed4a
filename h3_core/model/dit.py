"""H3's diffusion transformer, written over this rank's tokens and this rank's slice of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..attention.backends import sdpa
from ..geometry import PATCH
from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import REFERENCE_OPS, Ops
from ..ops.rope import RoPE
from ..parallel.attention import ShardedAttention
from ..parallel.layout import INT8_INPUT, Layout
from ..runtime.memory import chunks
from ..weights.loader import Weights
from ..weights.offload import OffloadedBlocks
from ..weights.quant.int8_input import Int8Activations
from .adaln import Modulation
from .conditioning import Modality
from .norm import RMSNorm
from .pdd_heads import output_layers

# (tokens, what runs some of the blocks on them in place, the number of blocks). The step cache leaves some out.
Traversal = Callable[[Tensor, Callable[[range], None], int], None]


def every_block(x: Tensor, run: Callable[[range], None], blocks: int) -> None:
    run(range(blocks))


@dataclass(frozen=True)
class TPShard:
    """The part of each block's weights that a rank holds. Without tensor parallelism it is all of them."""

    heads: range
    ffn: range
    projected: range  # the heads among those whose q, k and v it projects
    rounded: bool = False  # their input arrives in int8, wherever they round it

    @staticmethod
    def whole(config: DiTConfig) -> "TPShard":
        return TPShard(range(config.heads), range(config.ffn), range(config.heads))

    @staticmethod
    def of(layout: Layout, rank: int, config: DiTConfig) -> "TPShard":
        heads, projected = layout.heads(rank, config.heads), layout.projected_heads(rank, config.heads)
        return TPShard(heads, layout.ffn(rank, config.ffn), projected, layout.exchange == INT8_INPUT)


@dataclass(frozen=True)
class Plan:
    """What stays the same for every step of a run, for this rank's tokens."""

    fixed: Tensor  # [text and anchor tokens, hidden], already embedded
    audio: range  # which of the clip's audio tokens follow them
    video: range  # and which of its video tokens
    adaln_index: AdaLNIndex
    rope: RoPE  # of the tokens that this rank projects
    attention: ShardedAttention
    tp_all_reduce: Callable[[Tensor], Tensor]
    ops: Ops = REFERENCE_OPS
    tiles: Tensor | None = None  # of each token, under sparse attention


class Block:
    def __init__(self, config: DiTConfig, weights: Weights, held: TPShard) -> None:
        inner = config.heads * config.head_dim
        hidden, head_dim = config.hidden, config.head_dim
        attention, mlp = weights.at("attn"), weights.at("mlp")
        held_channels = range(held.heads.start * head_dim, held.heads.stop * head_dim)
        self.norm1 = RMSNorm(weights.at("norm1"), hidden, config.norm_eps)
        self.qkv = attention.qkv("qkv_proj", hidden, config.heads, head_dim, keep=held.projected)
        self.rounds_input = held.rounded
        self.q_norm = RMSNorm(attention.at("q_norm"), head_dim, config.qk_norm_eps)
        self.k_norm = RMSNorm(attention.at("k_norm"), head_dim, config.qk_norm_eps)
        self.out = attention.linear("out_proj", inner, hidden, columns=held_channels)
        self.coarse_gate = (
            attention.linear("to_gate_compress", hidden, inner, rows=held_channels)
            if config.gated
            else attention.added("to_gate_compress", held_channels)
        )
        self.norm2 = RMSNorm(weights.at("norm2"), hidden, config.norm_eps)
        self.gate, self.value = mlp.gated("fc1", hidden, config.ffn, keep=held.ffn)
        self.width = len(held.ffn)
        self.down = mlp.linear("fc2", config.ffn, hidden, columns=held.ffn)

    def feed_forward_(self, h: Tensor, ops: Ops = REFERENCE_OPS) -> Tensor:
        for tokens in chunks(len(h)):
            h[tokens] = self.down(ops.swiglu(h[tokens], self.gate, self.value, self.width))
        return h

    def update_(self, x: Tensor, modulation: Tensor, plan: Plan) -> None:
        """`x` [tokens, hidden], in place."""
        (first, second), fused, adaln_index = modulation, plan.ops, plan.adaln_index
        projection = _Projection(self, x, first, plan)
        h, coarse = plan.attention(projection)
        if coarse is not None:
            projection.add_coarse_(h, coarse)
        h = self.out(h)
        fused.gated_add_(x, plan.tp_all_reduce(h), first, adaln_index)
        del h
        h = self.feed_forward_(fused.rms_modulate(x, self.norm2.weight, self.norm2.eps, second, adaln_index), fused)
        fused.gated_add_(x, plan.tp_all_reduce(h), second, adaln_index)


class _Projection:
    """From a block's tokens to q, k and v, in the two parts between which Ulysses may exchange."""

    def __init__(self, block: Block, x: Tensor, modulation: Tensor, plan: Plan) -> None:
        self._block, self._plan, self._dtype = block, plan, x.dtype
        self._rms_modulate = partial(plan.ops.rms_modulate, x, block.norm1.weight, block.norm1.eps, modulation)
        self._rounded = Int8Activations.of(block.qkv) if block.rounds_input else None

    def input(self) -> Tensor:
        h = self._rms_modulate(self._plan.adaln_index)
        return h if self._rounded is None else self._rounded.pack(h)

    def qkv(self, h: Tensor, start: int, room: Tensor | None = None) -> Sequence[Tensor]:
        block, tokens = self._block, slice(start, start + len(h))
        own = None if room is None else room[:, tokens]
        q, k, v = block.qkv(h, own) if self._rounded is None else self._rounded(h, self._dtype, own)
        weights = block.q_norm.weight, block.k_norm.weight
        self._plan.ops.rms_rope_(q, k, *weights, block.q_norm.eps, self._plan.rope[tokens])
        return (q, k, v) if room is None else block.qkv.split(room)

    def room(self, tokens: int) -> Tensor:
        return self._block.qkv.room(tokens, self._dtype, self._plan.fixed.device)

    def add_coarse_(self, out: Tensor, coarse: Tensor) -> None:
        """Modulating again is cheaper than holding the gate through attention or exchanging it."""
        if (gate := self._block.coarse_gate) is not None and (tiles := self._plan.tiles) is not None:
            h = self._rms_modulate(self._plan.adaln_index)
            for tokens in chunks(len(h)):
                out[tokens].addcmul_(gate(h[tokens]), coarse[tiles[tokens]])


def offloaded_blocks(config: DiTConfig, weights: Weights, held: TPShard) -> OffloadedBlocks[Block]:
    return OffloadedBlocks(weights.at("blocks"), config.blocks, partial(Block, config, held=held))


class DiT:
    """The blocks outlast a run. The few other layers are small, and are read for each."""

    def __init__(
        self,
        config: DiTConfig,
        weights: Weights,
        blocks: OffloadedBlocks[Block],
        mix: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`mix` weighs a PDD model's video heads and audio heads for each step."""
        self.config, self.device, self.dtype = config, weights.device, weights.dtype
        hidden, patch = config.hidden, config.video_channels * PATCH**2
        exact = weights.in_float32()  # the checkpoint keeps what touches latents in float32
        self.video_in = exact.linear("video_patch_proj", patch, hidden, bias=True)
        self.audio_in = exact.linear("audio_patch_proj", config.audio_channels, hidden, bias=True)
        self.blocks = blocks
        self.final_norm = RMSNorm(weights.at("final_layer.norm"), hidden, config.final_norm_eps)
        self.video_out = output_layers(config, weights, "video_out", patch, mix[0] if mix else None)
        self.audio_out = output_layers(config, weights, "audio_out", config.audio_channels, mix[1] if mix else None)

    def __call__(
        self,
        video: Tensor,
        audio: Tensor,
        modulation: Modulation,
        plan: Plan,
        through: Traversal = every_block,
        head: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """This rank's noisy tokens, [.., 96] and [.., 32] in float32 -> their velocities, `clean − noise`."""
        lengths = [len(plan.fixed), len(audio), len(video)]
        x = plan.fixed.new_empty(sum(lengths), self.config.hidden)
        fixed, audio_tokens, video_tokens = x.split(lengths)
        fixed.copy_(plan.fixed)
        for own, latents, embed in ((audio_tokens, audio, self.audio_in), (video_tokens, video, self.video_in)):
            for tokens in chunks(len(own)):
                own[tokens] = embed(latents[tokens])

        def update(index: int, block: Block) -> None:
            block.update_(x, modulation.of_block(index), plan)

        through(x, partial(self.blocks.run, update), len(self.blocks))

        outputs = {Modality.VIDEO: self.video_out[head], Modality.AUDIO: self.audio_out[head]}
        velocities = {Modality.VIDEO: [video[:0]], Modality.AUDIO: [audio[:0]]}
        for tokens, level, modality in plan.adaln_index.runs:
            if tokens.start >= len(fixed):
                shift, scale = modulation.final[level].unbind(-2)
                h = torch.addcmul(shift, self.final_norm(x[tokens]), scale).float()
                velocities[Modality(modality)].append(outputs[Modality(modality)](h))
        return torch.cat(velocities[Modality.VIDEO]), torch.cat(velocities[Modality.AUDIO])


class TextRefiner:
    """Brings the text encoder's states to the transformer's width. It runs once a run, so it is built and dropped."""

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self._config, self._refiner = replace(config, gated=False), weights.at("token_refiner")
        self.project = weights.linear("condition_proj", config.text_dim, config.hidden, bias=True)
        self.norm = RMSNorm(self._refiner.at("final_norm"), config.hidden, config.final_norm_eps)

    def block(self, index: int) -> Block:
        return Block(self._config, self._refiner.at(f"blocks.{index}"), TPShard.whole(self._config))

    def __call__(self, text: Tensor) -> Tensor:
        x = self.project(text)
        for index in range(self._config.refiner_blocks):
            block = self.block(index)
            q, k, v = block.qkv(block.norm1(x))
            x += block.out(sdpa.plain(block.q_norm(q), block.k_norm(k), v, False)[0].flatten(1))
            x += block.feed_forward_(block.norm2(x))
            del block  # before the next takes its room
            self._refiner.used()
        return self.norm(x)
