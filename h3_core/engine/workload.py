"""Describing a checkpoint and a run to the planner."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch

from ..architecture import DiTConfig, Part, TextEncoderConfig, VideoVAEConfig
from ..attention.config import AttentionConfig
from ..attention.pattern import DENSE, Dense, Pattern, Segment, token_count
from ..attention.sparse.training_free import Windowed
from ..cache.config import CacheConfig
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.controlnet import config_of
from ..planner.network_time import Networks
from ..planner.workload import ControlNetWork, Workload
from ..weights.component import Component
from ..weights.lora.adapter import Adapter
from ..weights.lora.changes import LowRankChange

QKV_LAYERS = r"(?:control_)?blocks\.\d+\.attn\.qkv_proj"
BLOCK_LAYERS = r"(?:control_)?blocks\.\d+\.(attn|mlp)\."
DECODER_BLOCKS = r"decoder\.transformer_blocks\."
TEXT_LAYERS = r"language_model\.layers\."
SKIP_LAYERS = r"control_blocks\.\d+\.after_proj\."


@dataclass(frozen=True)
class RunSummary:
    """As much of a run as planning needs."""

    segments: Sequence[Segment]  # of its longest sequence
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    loras: Sequence[Adapter] = ()
    cache: CacheConfig | None = None
    sequences: int = 1  # each has a cache of its own
    controls: Sequence[
        tuple[Component, float]
    ] = ()  # each ControlNet's file, and the share of the steps that it acts in


@dataclass(frozen=True)
class ModelSummary:
    """As much of a DiT's file as planning needs."""

    dit: DiTConfig
    stored: torch.dtype
    weight_bytes: float  # per weight of its blocks, in the file
    int8: bool = False  # its QKV projections round their input to int8, on a device with the kernel

    @staticmethod
    def of(checkpoint: Checkpoint) -> "ModelSummary":
        """Summarise the transformer of a checkpoint from its header."""
        return ModelSummary._of_blocks(checkpoint.dit, checkpoint.components[Part.DIT])

    @staticmethod
    def _of_blocks(dit: DiTConfig, component: Component) -> "ModelSummary":
        weights = dit.blocks * dit.block_weights(dit.heads, dit.ffn)
        schemes = [scheme for name, scheme in component.schemes.items() if re.match(QKV_LAYERS, name)]
        int8 = bool(schemes) and all(scheme.rounds_input_to_int8 for scheme in schemes)
        return ModelSummary(dit, component.dtype, component.bytes_in(BLOCK_LAYERS) / weights, int8)

    def workload(self, value_bytes: int, run: RunSummary) -> Workload:
        """Describe a forward of this model in that run, whose activations have `value_bytes` each."""
        pattern = DENSE if run.attention.pattern.dense_reason(run.segments) else run.attention.pattern
        sparse_share = _mean_sparse_share(pattern)
        # A pattern's density is the mean over the run's dense and sparse calls.
        skipped = (1 - pattern.density(run.segments)) / sparse_share if sparse_share else 0.0
        return Workload(
            dit=self.dit,
            tokens=token_count(run.segments),
            value_bytes=value_bytes,
            weight_bytes=self.weight_bytes if self.weight_bytes < value_bytes else None,
            lora_bytes=sum(lora.bytes_in(BLOCK_LAYERS) for lora in run.loras),
            kept_states=run.cache.kept_states * run.sequences if run.cache else 0,
            gated=self.dit.has_vsa_gates or any(lora.has_vsa_gates for lora in run.loras),
            pattern=pattern,
            segments=tuple(run.segments),
            sparse_share=sparse_share,
            sparse_density=1 - skipped,
            int8=self.int8,
            qkv_lora_rank=_qkv_lora_rank(run.loras, self.dit.blocks),
            controlnets=tuple(self._controlnets(value_bytes, run)),
        )

    @staticmethod
    def _controlnets(value_bytes: int, run: RunSummary) -> Iterator[ControlNetWork]:
        """Describe each ControlNet's file once, however many of the run's controls share it."""
        attention = run.attention if run.attention.pattern.covers_controlnets else AttentionConfig()
        for file in {file.digest: file for file, _ in run.controls}.values():
            sizes = config_of(file).sizes
            shares = [share for other, share in run.controls if other.digest == file.digest]
            yield ControlNetWork(
                blocks=ModelSummary._of_blocks(sizes, file).workload(value_bytes, RunSummary(run.segments, attention)),
                skip_bytes=min(file.bytes_in(SKIP_LAYERS) // sizes.blocks, sizes.hidden**2 * value_bytes),
                streams=len(shares),
                passes=sum(shares),
                sequences=run.sequences,
            )


def networks_of(checkpoint: Checkpoint) -> Networks:
    """Summarise a checkpoint's text encoder and video VAE from their headers."""
    networks = Networks(None, 0, None, 0, decoder_int8=False)
    if encoder := checkpoint.components.get(Part.TEXT_ENCODER):
        config = cast(TextEncoderConfig, encoder.config)
        networks = replace(networks, text_encoder=config, text_layer_bytes=encoder.bytes_in(TEXT_LAYERS))
    if vae := checkpoint.components.get(Part.VIDEO_VAE):
        schemes = [scheme for layer, scheme in vae.schemes.items() if re.match(DECODER_BLOCKS, layer)]
        networks = replace(
            networks,
            video_vae=cast(VideoVAEConfig, vae.config),
            decoder_bytes=vae.bytes_in(DECODER_BLOCKS),
            decoder_int8=any(scheme.rounds_input_to_int8 for scheme in schemes),
        )
    return networks


def _mean_sparse_share(pattern: Pattern) -> float:
    """Return the share of a run's attention calls that are sparse."""
    if isinstance(pattern, Windowed):
        return pattern.sparse_share
    return 0.0 if isinstance(pattern, Dense) else 1.0


def sparse_shares(pattern: Pattern, sigmas: Sequence[float], blocks: int) -> list[float]:
    """Return, for the step at each sigma, the share of its blocks whose attention is sparse."""
    if not isinstance(pattern, Windowed):
        return [_mean_sparse_share(pattern)] * len(sigmas)
    share = 1 - len(pattern.config.dense_blocks) / blocks
    return [share if pattern.is_sparse_at(sigma) else 0.0 for sigma in sigmas]


def _qkv_lora_rank(loras: Sequence[Adapter], blocks: int) -> int | None:
    """Return the LoRAs' summed rank on a block's QKV projection, or None if one adds a full matrix to it."""
    changes = [change for lora in loras for change in lora.changes_in(QKV_LAYERS)]
    ranks = [change.down.shape[0] for change in changes if isinstance(change, LowRankChange)]
    return sum(ranks) // blocks if len(ranks) == len(changes) else None
