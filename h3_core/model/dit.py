"""H3's diffusion transformer, written over this rank's rows and this rank's slice of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..attention import sdpa
from ..geometry import PATCH
from ..weights.reader import Weights
from .layers import RMSNorm, Rotary, swiglu
from .modulation import Modulation
from .packing import Level, Run

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # three of [rows, heads, D] -> [rows, heads × D]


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


class Block:
    def __init__(self, config: DiTConfig, weights: Weights, held: Slice) -> None:
        hidden, head_dim = config.hidden, config.head_dim
        attention, mlp = weights.at("attn"), weights.at("mlp")
        held_channels = range(held.heads.start * head_dim, held.heads.stop * head_dim)
        self.norm1 = RMSNorm(weights.at("norm1"), hidden, config.norm_eps)
        self.qkv = attention.qkv("qkv_proj", hidden, config.heads, head_dim, keep=held.heads)
        self.q_norm = RMSNorm(attention.at("q_norm"), head_dim, config.qk_norm_eps)
        self.k_norm = RMSNorm(attention.at("k_norm"), head_dim, config.qk_norm_eps)
        self.out = attention.linear("out_proj", config.heads * head_dim, hidden, columns=held_channels)
        self.norm2 = RMSNorm(weights.at("norm2"), hidden, config.norm_eps)
        self.gate, self.value = mlp.gated("fc1", hidden, config.ffn, keep=held.ffn)
        self.down = mlp.linear("fc2", config.ffn, hidden, columns=held.ffn)

    def attend(self, x: Tensor, attention: AttentionFunction, rotary: Rotary | None = None) -> Tensor:
        q, k, v = self.qkv(x)
        q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = rotary.rotate_(q), rotary.rotate_(k)
        return self.out(attention(q, k, v))

    def feed_forward(self, x: Tensor) -> Tensor:
        return swiglu(x, self.gate, self.value, self.down)

    def update_(self, x: Tensor, modulation: Tensor, plan: Plan) -> None:
        """`x` [rows, hidden], in place."""
        first, second = modulation
        h = self.attend(_modulate_(self.norm1(x), first, plan.runs), plan.attention, plan.rotary)
        _add_gated_(x, plan.sum_slices(h), first, plan.runs)
        del h
        h = self.feed_forward(_modulate_(self.norm2(x), second, plan.runs))
        _add_gated_(x, plan.sum_slices(h), second, plan.runs)


def _modulate_(h: Tensor, modulation: Tensor, runs: Sequence[Run]) -> Tensor:
    for rows, level, modality in runs:
        shift, scale, _ = modulation[level, modality]
        torch.addcmul(shift, h[rows], scale, out=h[rows])
    return h


def _add_gated_(x: Tensor, h: Tensor, modulation: Tensor, runs: Sequence[Run]) -> None:
    for rows, level, modality in runs:
        x[rows].addcmul_(h[rows], modulation[level, modality, 2])


class DiT:
    def __init__(self, config: DiTConfig, weights: Weights, held: Slice) -> None:
        self.config, self.device, self.dtype = config, weights.device, weights.dtype
        hidden, patch = config.hidden, config.video_channels * PATCH**2
        exact = weights.in_float32()  # the checkpoint keeps what touches latents in float32
        self.video_in = exact.linear("video_patch_proj", patch, hidden, bias=True)
        self.audio_in = exact.linear("audio_patch_proj", config.audio_channels, hidden, bias=True)
        self.blocks = [Block(config, weights.at(f"blocks.{index}"), held) for index in range(config.blocks)]
        self.final_norm = RMSNorm(weights.at("final_layer.norm"), hidden, config.final_norm_eps)
        self.video_out = exact.linear("final_layer.video_out", hidden, patch, bias=True)
        self.audio_out = exact.linear("final_layer.audio_out", hidden, config.audio_channels, bias=True)

    def __call__(self, video: Tensor, audio: Tensor, modulation: Modulation, plan: Plan) -> tuple[Tensor, Tensor]:
        """This rank's noisy rows, [.., 96] and [.., 32] in float32 -> their velocities, `clean − noise`."""
        x = torch.cat((plan.fixed, self.audio_in(audio).to(self.dtype), self.video_in(video).to(self.dtype)))
        for block, rows in zip(self.blocks, modulation.blocks, strict=True):
            block.update_(x, rows, plan)

        def finish(h: Tensor, level: Level) -> Tensor:
            shift, scale = modulation.final[level]
            return torch.addcmul(shift, self.final_norm(h), scale).float()

        _, audio, video = x.split([len(plan.fixed), len(audio), len(video)])
        return self.video_out(finish(video, Level.VIDEO)), self.audio_out(finish(audio, Level.AUDIO))


class TextRefiner:
    """Brings the text encoder's states to the transformer's width. It runs once a run, so it is built and dropped."""

    def __init__(self, config: DiTConfig, weights: Weights) -> None:
        refiner = weights.at("token_refiner")
        self.project = weights.linear("condition_proj", config.text_dim, config.hidden, bias=True)
        self.blocks = [
            Block(config, refiner.at(f"blocks.{i}"), Slice.whole(config)) for i in range(config.refiner_blocks)
        ]
        self.norm = RMSNorm(refiner.at("final_norm"), config.hidden, config.final_norm_eps)

    def __call__(self, text: Tensor) -> Tensor:
        x = self.project(text)
        for block in self.blocks:
            x += block.attend(block.norm1(x), lambda q, k, v: sdpa.plain(q, k, v, False)[0].flatten(1))
            x += block.feed_forward(block.norm2(x))
        return self.norm(x)
