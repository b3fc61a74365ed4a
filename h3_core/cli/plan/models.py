"""The model that a plan is for: the user's files, or a published set that need not be downloaded."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from ...architecture import (
    PRUNED_DIT,
    PUBLISHED_DIT,
    PUBLISHED_TEXT_ENCODER,
    PUBLISHED_VIDEO_VAE,
    Part,
    TextEncoderConfig,
    VideoVAEConfig,
)
from ...checkpoint import demo
from ...checkpoint.checkpoint import Checkpoint, open_checkpoint
from ...engine.workload import ModelSummary
from ...errors import H3Error
from ...planner.network_time import Networks
from ...pool.scratch import Scratch
from ...runtime.memory import GIB
from ...sampling.distillation import DistillSpec
from ...sampling.schedule import AUDIO_SHIFT, VIDEO_SHIFT
from ...weights.component import Component
from ...weights.key_maps import FusedOrder
from ...weights.quant.schemes import INT8
from ...weights.variants import FL2VA, REF2VA

DECODER_BLOCKS = r"decoder\.transformer_blocks\."
TEXT_LAYERS = r"language_model\.layers\."


@dataclass(frozen=True)
class FileSet:
    """The sizes of a transformer and the files that go with it."""

    transformer: ModelSummary
    networks: Networks
    file_bytes: int


PUBLISHED_SETS = {
    "bf16": FileSet(
        ModelSummary(PUBLISHED_DIT, torch.bfloat16, weight_bytes=2),
        Networks(PUBLISHED_TEXT_ENCODER, int(45.411 * GIB), PUBLISHED_VIDEO_VAE, int(4.502 * GIB), decoder_int8=False),
        int(115.111 * GIB),
    ),
    "default": FileSet(
        ModelSummary(PRUNED_DIT, torch.bfloat16, weight_bytes=1.0006, int8=True),
        Networks(PUBLISHED_TEXT_ENCODER, int(12.776 * GIB), PUBLISHED_VIDEO_VAE, int(2.258 * GIB), decoder_int8=True),
        int(37.321 * GIB),
    ),
}


@dataclass(frozen=True)
class Model(FileSet):
    """A set of files, with the checkpoint against which a run's settings are resolved."""

    checkpoint: Checkpoint


def open_model(model: str | None, files: dict[str, Any], has_references: bool) -> Model:
    """Describe the model that `H3.load` would open with these file arguments, or a published set by its name."""
    name = model or "bf16"
    if name in PUBLISHED_SETS and (model is None or not Path(name).exists()):
        if files:
            flag = next(iter(files)).replace("_", "-")
            raise H3Error(f"--{flag} goes with a --model that is a path. Give that, or leave it out.")
        return _published(name, REF2VA if has_references else FL2VA)

    parts: dict[Part, Any] = {part: files.get(part.value) for part in Part if part is not Part.DIT}
    settings = {key: value for key, value in files.items() if key not in {part.value for part in Part}}
    with Scratch() as scratch:
        checkpoint = open_checkpoint(demo.build(scratch) if name == demo.NAME else name, parts, **settings)
    if has_references and checkpoint.for_references:
        checkpoint = checkpoint.for_references()
    file_bytes = sum(component.bytes_in() for component in checkpoint.components.values())
    return Model(ModelSummary.of(checkpoint), _networks(checkpoint), file_bytes, checkpoint)


def _published(name: str, variant: str) -> Model:
    """Its checkpoint has the transformer's sizes and no tensors. That is all that settings and LoRAs are checked by."""
    published = PUBLISHED_SETS[name]
    transformer = Component(
        part=Part.DIT,
        path=Path(name),
        config=published.transformer.dit,
        tensors={},
        schemes={},
        metadata={},
        qkv=FusedOrder.STACKED,
        swiglu_order=FusedOrder.STACKED,
        provenance="published",
        digest="",
        stamps={},
    )
    recipe = DistillSpec("MiniMax-H3", video_shift=VIDEO_SHIFT, audio_shift=AUDIO_SHIFT)
    checkpoint = Checkpoint({Part.DIT: transformer}, None, variant, recipe)
    return Model(published.transformer, published.networks, published.file_bytes, checkpoint)


def _networks(checkpoint: Checkpoint) -> Networks:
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
            decoder_int8=any(scheme.format == INT8 and not scheme.full_precision for scheme in schemes),
        )
    return networks
