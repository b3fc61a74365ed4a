"""The model that a plan is for: the user's files, or a published set that need not be downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...architecture import (
    PRUNED_DIT,
    PUBLISHED_DIT,
    PUBLISHED_TEXT_ENCODER,
    PUBLISHED_VIDEO_VAE,
    Part,
)
from ...checkpoint import demo
from ...checkpoint.checkpoint import Checkpoint, open_checkpoint
from ...engine.workload import ModelSummary, networks_of
from ...errors import H3Error
from ...planner.network_time import Networks
from ...runtime.memory import GIB
from ...sampling.distillation import DistillSpec
from ...sampling.schedule import AUDIO_SHIFT, VIDEO_SHIFT
from ...weights.component import Component
from ...weights.key_maps import FusedOrder
from ...weights.variants import FL2VA, REF2VA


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


def open_model(model: str | None, files: dict[str, Any], has_references: bool, scratch: Path) -> Model:
    """Describe the model that `H3.load` would open with these file arguments, or a published set by its name.

    The demo model is written to `scratch`.
    """
    name = model or "bf16"
    if name in PUBLISHED_SETS and (model is None or not Path(name).exists()):
        if files:
            flag = next(iter(files)).replace("_", "-")
            raise H3Error(f"--{flag} goes with a --model that is a path. Give that, or leave it out.")
        return _published(name, REF2VA if has_references else FL2VA)

    parts: dict[Part, Any] = {part: files.get(part.value) for part in Part if part is not Part.DIT}
    settings = {key: value for key, value in files.items() if key not in {part.value for part in Part}}
    checkpoint = open_checkpoint(demo.build(scratch) if name == demo.NAME else name, parts, **settings)
    if has_references and checkpoint.for_references:
        checkpoint = checkpoint.for_references()
    file_bytes = sum(component.bytes_in() for component in checkpoint.components.values())
    return Model(ModelSummary.of(checkpoint), networks_of(checkpoint), file_bytes, checkpoint)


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
