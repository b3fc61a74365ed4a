"""H3's diffusion transformer (DiT): one stream of text, audio and video tokens through blocks with AdaLN.

It is written once, over this rank's tokens and this rank's shard of the weights. One device is a mesh of size 1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..architecture import DiTConfig
from ..geometry import PATCH
from ..ops.rope import RoPE
from ..parallel.tensor_parallel import TPShard
from ..runtime.memory import chunks
from ..weights.loader import Weights
from ..weights.offload import OffloadedBlocks
from .adaln import Modulation
from .conditioning import Modality
from .feed_forward import FeedForward
from .forward_context import ForwardContext
from .gathered_input import GatheredInput
from .norm import RMSNorm
from .pdd_heads import output_layers

# The step cache: given the hidden states, it yields the runs of blocks to compute, and stands in for the others.
BlockSchedule = Callable[[Tensor], Iterable[range]]


class Steering(Protocol):
    """A ControlNet during one forward (see `controlnet.py`)."""

    def add_skip_(self, x: Tensor, dit_block: int) -> None: ...


OpenControl = Callable[[Tensor], Steering]  # it starts from the hidden states that enter the first block


class Attention:
    """Self-attention with QK-norm and RoPE."""

    def __init__(self, config: DiTConfig, weights: Weights, shard: TPShard) -> None:
        inner = config.heads * config.head_dim
        channels = range(shard.heads.start * config.head_dim, shard.heads.stop * config.head_dim)
        self.qkv = weights.qkv("qkv_proj", config.hidden, config.heads, config.head_dim, keep=shard.projected_heads)
        self.gathered_input = GatheredInput(self.qkv, shard.int8_input)
        self.q_norm = RMSNorm(weights.at("q_norm"), config.head_dim, config.qk_norm_eps)
        self.k_norm = RMSNorm(weights.at("k_norm"), config.head_dim, config.qk_norm_eps)
        self.out = weights.linear("out_proj", inner, config.hidden, columns=channels)
        # FastH3 has a gate for the coarse result of its sparse attention, in its checkpoint or in a LoRA.
        self.coarse_gate = (
            weights.linear("to_gate_compress", config.hidden, inner, rows=channels)
            if config.has_vsa_gates
            else weights.added("to_gate_compress", channels)
        )

    def __call__(self, h: Tensor, ctx: ForwardContext) -> Iterator[tuple[slice, Tensor]]:
        """Attend with `h` [tokens, hidden]. Yields the result a span of tokens at a time, as other ranks return it."""
        gate_input = None if self.coarse_gate is None else h
        qkv = self._project(h, ctx)
        del h  # each of these is large, and is freed as soon as it has been used
        results = ctx.attention.attend(qkv, ctx.position)
        del qkv
        for tokens, attended, coarse in results:
            if coarse is not None and self.coarse_gate is not None and gate_input is not None:
                attended.addcmul_(self.coarse_gate(gate_input[tokens]), coarse)
            yield tokens, self.out(attended)

    def _project(self, h: Tensor, ctx: ForwardContext) -> Sequence[Tensor]:
        """Return q, k and v, each [tokens, heads, D]."""
        if not ctx.attention.gathers_input:
            return self._norm_and_rotate_(self.qkv(h), ctx.rope, ctx)
        # Ulysses sends `h` instead of q, k and v, and this rank projects every rank's tokens for its own heads.
        projected = h.new_empty(len(ctx.rope), self.qkv.outputs)
        for tokens in self.gathered_input.project(h, projected, ctx):
            self._norm_and_rotate_(self.qkv.parts.split(projected[tokens]), ctx.rope[tokens], ctx)
        return self.qkv.parts.split(projected)

    def _norm_and_rotate_(self, qkv: Sequence[Tensor], rope: RoPE, ctx: ForwardContext) -> Sequence[Tensor]:
        q, k, _ = qkv
        ctx.ops.rms_rope_(q, k, self.q_norm.weight, self.k_norm.weight, self.q_norm.eps, rope)
        return qkv


class Block:
    """Attention and then a feed-forward layer. AdaLN shifts and scales the input of each, and gates its result."""

    def __init__(self, config: DiTConfig, weights: Weights, shard: TPShard) -> None:
        self.norm1 = RMSNorm(weights.at("norm1"), config.hidden, config.norm_eps)
        self.attn = Attention(config, weights.at("attn"), shard)
        self.norm2 = RMSNorm(weights.at("norm2"), config.hidden, config.norm_eps)
        self.mlp = FeedForward(
            weights.gate_and_value("mlp.fc1", config.hidden, config.ffn, keep=shard.ffn),
            weights.linear("mlp.fc2", config.ffn, config.hidden, columns=shard.ffn),
        )

    def __call__(self, x: Tensor, modulation: Tensor, ctx: ForwardContext) -> None:
        """Update `x` [tokens, hidden] in place."""
        ops = ctx.ops
        attn_modulation, mlp_modulation = modulation

        attended = self.attn(
            ops.rms_modulate(x, self.norm1.weight, self.norm1.eps, attn_modulation, ctx.adaln_index), ctx
        )
        # From here on, tokens do not depend on each other. So each span goes on while later ones still travel.
        for tokens, h in attended:
            adaln_index = ctx.adaln_index[tokens]
            ops.gated_add_(x[tokens], ctx.tp_all_reduce(h), attn_modulation, adaln_index)

            h = ops.rms_modulate(x[tokens], self.norm2.weight, self.norm2.eps, mlp_modulation, adaln_index)
            ops.gated_add_(x[tokens], ctx.tp_all_reduce(self.mlp(h, ops)), mlp_modulation, adaln_index)


def offloaded_blocks(config: DiTConfig, weights: Weights, shard: TPShard) -> OffloadedBlocks[Block]:
    return OffloadedBlocks(weights.at("blocks"), config.blocks, partial(Block, config, shard=shard))


class DiT:
    """The whole network. Its blocks outlast a run; the few other layers are small, and are read for each run."""

    def __init__(
        self,
        config: DiTConfig,
        weights: Weights,
        blocks: OffloadedBlocks[Block],
        pdd_mix: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`pdd_mix` weighs a PDD model's video heads and audio heads for each step."""
        self.config = config
        self.device = weights.device
        self.dtype = weights.dtype
        patch_values = config.video_channels * PATCH**2
        exact = weights.in_float32()  # the checkpoint keeps the layers that touch latents in float32
        video_mix, audio_mix = pdd_mix or (None, None)
        self.video_in = exact.linear("video_patch_proj", patch_values, config.hidden, bias=True)
        self.audio_in = exact.linear("audio_patch_proj", config.audio_channels, config.hidden, bias=True)
        self.blocks = blocks
        self.final_norm = RMSNorm(weights.at("final_layer.norm"), config.hidden, config.final_norm_eps)
        self.video_out = output_layers(config, weights, "video_out", patch_values, video_mix)
        self.audio_out = output_layers(config, weights, "audio_out", config.audio_channels, audio_mix)
        self._has_pdd_heads = pdd_mix is not None

    def __call__(
        self,
        video: Tensor,
        audio: Tensor,
        modulation: Modulation,
        ctx: ForwardContext,
        cache: BlockSchedule | None = None,
        controls: Sequence[OpenControl] = (),
    ) -> tuple[Tensor, Tensor]:
        """Predict the velocities, `clean − noise`, of this rank's noisy tokens: [.., 96] and [.., 32] in float32."""
        x = self._embed(video, audio, ctx)
        streams = [open_control(x) for open_control in controls]
        for run in cache(x) if cache else [range(len(self.blocks))]:
            for index in self.blocks.prefetched(run):
                self.blocks[index](x, modulation.of_block(index), ctx.at_block(index))
                for stream in streams:
                    stream.add_skip_(x, index)
        return self._final_layer(x, video, audio, modulation, ctx)

    def _embed(self, video: Tensor, audio: Tensor, ctx: ForwardContext) -> Tensor:
        """Return the hidden states, [conditions | audio | video]."""
        lengths = [len(ctx.conditions), len(audio), len(video)]
        x = ctx.conditions.new_empty(sum(lengths), self.config.hidden)
        condition_states, audio_states, video_states = x.split(lengths)
        condition_states.copy_(ctx.conditions)
        for states, latents, embed in ((audio_states, audio, self.audio_in), (video_states, video, self.video_in)):
            for tokens in chunks(len(states)):
                states[tokens] = embed(latents[tokens])
        return x

    def _final_layer(
        self, x: Tensor, video: Tensor, audio: Tensor, modulation: Modulation, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Normalise, modulate and project the clip's tokens. The conditions have no output."""
        head = ctx.position.step if self._has_pdd_heads else 0
        projections = {Modality.VIDEO: self.video_out[head], Modality.AUDIO: self.audio_out[head]}
        velocities = {Modality.VIDEO: [video[:0]], Modality.AUDIO: [audio[:0]]}  # a rank may have none of a stream
        for tokens, timestep, modality in ctx.adaln_index.runs:
            if tokens.start >= len(ctx.conditions):
                shift, scale = modulation.final[timestep].unbind(-2)
                h = torch.addcmul(shift, self.final_norm(x[tokens]), scale).float()
                velocities[Modality(modality)].append(projections[Modality(modality)](h))
        return torch.cat(velocities[Modality.VIDEO]), torch.cat(velocities[Modality.AUDIO])
