"""H3's diffusion transformer, written over this rank's rows and this rank's slice of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..attention import sdpa
from ..geometry import PATCH
from ..memory import chunks
from ..parallel.ulysses import Project
from ..weights.reader import Weights
from ..weights.stack import Stack
from .heads import output_layers
from .layers import RMSNorm, Rotary, swiglu
from .modulation import Modulation
from .packing import Modality, Run

# Gives [rows, heads × D], and sparse attention also each tile's coarse result. It asks for q, k and v itself, so that
# it can free them as soon as they are sent.
AttentionFunction = Callable[[Project], tuple[Tensor, Tensor | None]]
# (rows, what runs some of the blocks on them in place, the number of blocks). The step cache leaves some out.
Traversal = Callable[[Tensor, Callable[[range], None], int], None]


def every_block(x: Tensor, run: Callable[[range], None], blocks: int) -> None:
    run(range(blocks))


@dataclass(frozen=True)
class Slice:
    """The part of each block's weights that a rank holds. Without tensor parallelism it is all of them."""

    heads: range
    ffn: range

    @staticmethod
    def whole(config: DiTConfig) -> "Slice":
        return Slice(range(config.heads), range(config.ffn))


@dataclass(frozen=True)
class Plan:
    """What stays the same for every step of a run, for this rank's rows."""

    fixed: Tensor  # [text and anchor rows, hidden], already embedded
    audio: range  # which of the clip's audio rows follow them
    video: range  # and which of its video rows
    runs: Sequence[Run]
    rotary: Rotary
    attention: AttentionFunction
    sum_slices: Callable[[Tensor], Tensor]
    tiles: Tensor | None = None  # of each row, under sparse attention


class Block:
    def __init__(self, config: DiTConfig, weights: Weights, held: Slice) -> None:
        inner = config.heads * config.head_dim
        hidden, head_dim = config.hidden, config.head_dim
        attention, mlp = weights.at("attn"), weights.at("mlp")
        held_channels = range(held.heads.start * head_dim, held.heads.stop * head_dim)
        self.norm1 = RMSNorm(weights.at("norm1"), hidden, config.norm_eps)
        self.qkv = attention.qkv("qkv_proj", hidden, config.heads, head_dim, keep=held.heads)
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
        self.down = mlp.linear("fc2", config.ffn, hidden, columns=held.ffn)

    def project(self, h: Tensor, rotary: Rotary | None = None) -> Sequence[Tensor]:
        q, k, v = self.qkv(h)
        for x, norm in ((q, self.q_norm), (k, self.k_norm)):
            for rows in chunks(len(x)):
                x[rows] = norm(x[rows]) if rotary is None else rotary.rotate_(norm(x[rows]), rows)
        return q, k, v

    def attend(self, x: Tensor, modulation: Tensor, plan: Plan) -> Tensor:
        def modulated() -> Tensor:
            return _modulate_(self.norm1(x), modulation, plan.runs)

        out, coarse = plan.attention(lambda: self.project(modulated(), plan.rotary))
        if coarse is not None and plan.tiles is not None and self.coarse_gate is not None:
            h = modulated()  # again, which is cheaper than holding the gate through attention or exchanging it
            for rows in chunks(len(h)):
                out[rows].addcmul_(self.coarse_gate(h[rows]), coarse[plan.tiles[rows]])
            del h
        return self.out(out)

    def feed_forward_(self, h: Tensor) -> Tensor:
        for rows in chunks(len(h)):
            h[rows] = swiglu(h[rows], self.gate, self.value, self.down)
        return h

    def update_(self, x: Tensor, modulation: Tensor, plan: Plan) -> None:
        """`x` [rows, hidden], in place."""
        first, second = modulation
        h = self.attend(x, first, plan)
        _add_gated_(x, plan.sum_slices(h), first, plan.runs)
        del h
        h = self.feed_forward_(_modulate_(self.norm2(x), second, plan.runs))
        _add_gated_(x, plan.sum_slices(h), second, plan.runs)


def _modulate_(h: Tensor, modulation: Tensor, runs: Sequence[Run]) -> Tensor:
    for rows, level, modality in runs:
        torch.addcmul(modulation[level, modality, 0], h[rows], modulation[level, modality, 1], out=h[rows])
    return h


def _add_gated_(x: Tensor, h: Tensor, modulation: Tensor, runs: Sequence[Run]) -> None:
    for rows, level, modality in runs:
        x[rows].addcmul_(h[rows], modulation[level, modality, 2])


def block_stack(config: DiTConfig, weights: Weights, held: Slice) -> Stack[Block]:
    return Stack(weights.at("blocks"), config.blocks, partial(Block, config, held=held))


class DiT:
    """The blocks outlast a run. The few other layers are small, and are read for each."""

    def __init__(
        self, config: DiTConfig, weights: Weights, blocks: Stack[Block], mix: tuple[Tensor, Tensor] | None = None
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
        """This rank's noisy rows, [.., 96] and [.., 32] in float32 -> their velocities, `clean − noise`."""
        lengths = [len(plan.fixed), len(audio), len(video)]
        x = plan.fixed.new_empty(sum(lengths), self.config.hidden)
        fixed, audio_rows, video_rows = x.split(lengths)
        fixed.copy_(plan.fixed)
        for own, latents, embed in ((audio_rows, audio, self.audio_in), (video_rows, video, self.video_in)):
            for rows in chunks(len(own)):
                own[rows] = embed(latents[rows])
        run = partial(self.blocks.run, lambda index, block: block.update_(x, modulation.of_block(index), plan))
        through(x, run, len(self.blocks))

        outputs = {Modality.VIDEO: self.video_out[head], Modality.AUDIO: self.audio_out[head]}
        velocities = {Modality.VIDEO: [video[:0]], Modality.AUDIO: [audio[:0]]}
        for rows, level, modality in plan.runs:
            if rows.start >= len(fixed):
                shift, scale = modulation.final[level].unbind(-2)
                h = torch.addcmul(shift, self.final_norm(x[rows]), scale).float()
                velocities[Modality(modality)].append(outputs[Modality(modality)](h))
        return torch.cat(velocities[Modality.VIDEO]), torch.cat(velocities[Modality.AUDIO])


class TextRefiner:
    """Brings the text encoder's states to the transformer's width. It runs once a run, so it is built and dropped."""

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        self._config, self._refiner = replace(config, gated=False), weights.at("token_refiner")
        self.project = weights.linear("condition_proj", config.text_dim, config.hidden, bias=True)
        self.norm = RMSNorm(self._refiner.at("final_norm"), config.hidden, config.final_norm_eps)

    def block(self, index: int) -> Block:
        return Block(self._config, self._refiner.at(f"blocks.{index}"), Slice.whole(self._config))

    def __call__(self, text: Tensor) -> Tensor:
        x = self.project(text)
        for index in range(self._config.refiner_blocks):
            block = self.block(index)
            q, k, v = block.project(block.norm1(x))
            x += block.out(sdpa.plain(q, k, v, False)[0].flatten(1))
            x += block.feed_forward_(block.norm2(x))
            del block  # before the next takes its room
            self._refiner.used()
        return self.norm(x)
