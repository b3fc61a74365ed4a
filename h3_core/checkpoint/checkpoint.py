"""The files that make up one H3, all checked from their headers before any worker starts."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import cast

from ..architecture import AudioVAEConfig, DiTConfig, Part, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error, one_of
from ..sampling.distillation import REFERENCES, DistillSpec
from ..weights import folders
from ..weights.component import QKV_LAYOUTS, Component, open_component
from .audit import audit
from .fasth3 import HEAD_LAYOUTS, read_recipe

log = logging.getLogger("h3_pool")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    components: dict[Part, Component]
    tokenizer: Path | None
    variant: str
    recipe: DistillSpec
    for_references: Callable[[], "Checkpoint"] | None = None  # opens the folder's other transformer

    @property
    def dit(self) -> DiTConfig:
        return cast(DiTConfig, self.components[Part.DIT].config)

    def need(self, part: Part) -> Component:
        if part not in self.components:
            raise H3Error(
                f"This needs H3's {part.title}, and the model comes without one. Set {part.value} to its file."
            )
        if part is Part.TEXT_ENCODER and self.tokenizer is None:
            raise H3Error(
                f"There is no tokenizer for {self.components[part].path}. Put MiniMax-H3's tokenizer folder beside it, "
                "or set tokenizer to that folder."
            )
        return self.components[part]


def as_path(name: str, value: PathLike) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not str(value) or "\0" in str(value):
        raise H3Error(f"{name} is {value!r}. Give the path of a file or folder.")
    return Path(os.path.abspath(Path(value).expanduser()))  # links stay: a hub cache links each file to a nameless blob


def open_checkpoint(
    model: PathLike,
    given: dict[Part, PathLike | None],
    tokenizer: PathLike | None = None,
    variant: str = "auto",
    qkv_layout: str = "auto",
    spare_tokenizer: Path | None = None,
    head_layout: str = "auto",
    *,
    second_transformer: bool = False,
) -> Checkpoint:
    """`given` replaces parts of the model folder, or supplies them for a single file.

    The spare tokenizer is the last resort.
    """
    one_of("qkv_layout", qkv_layout, QKV_LAYOUTS)
    one_of("head_layout", head_layout, HEAD_LAYOUTS)
    chosen = {part: as_path(part.value, path) for part, path in given.items() if path is not None}
    model = as_path("model", model)
    found = folders.find(model, one_of("variant", variant, folders.VARIANTS), chosen)
    paths = found.paths | chosen
    components = {}
    for part, path in paths.items():
        components[part] = open_component(part, path, qkv_layout if part is Part.DIT else "auto")
        audit(components[part])
    _check_fit(components)

    words = None
    if tokenizer is not None:
        if not folders.is_tokenizer(words := as_path("tokenizer", tokenizer)):
            raise H3Error(
                f"{words} has neither tokenizer.json nor vocab.json and merges.txt. Give MiniMax-H3's tokenizer folder."
            )
    elif Part.TEXT_ENCODER in paths:
        words = folders.find_tokenizer(paths[Part.TEXT_ENCODER], found.roots, spare_tokenizer)

    dit = components[Part.DIT]
    if second_transformer and cast(DiTConfig, dit.config).output_heads == 1:
        head_layout = "auto"  # it was given for the folder's first transformer, and this one has no PDD heads
    recipe = read_recipe(dit, found.shifts, head_layout)
    kind, reason = _variant(variant, dit, recipe, found.variant)
    log.info("H3 transformer %s: %s; %s (%s).", dit.path, dit.provenance, kind, reason)
    other = None
    if variant == "auto" and kind != "ref2va" and folders.has_reference_transformer(model):
        arguments = model, given, tokenizer, "ref2va", qkv_layout, spare_tokenizer, head_layout
        other = cache(partial(open_checkpoint, *arguments, second_transformer=True))
    return Checkpoint(components, words, kind, recipe, other)


def _variant(override: str, dit: Component, recipe: DistillSpec, by_folder: str | None) -> tuple[str, str]:
    by_name = next((kind for kind in ("ref2va", "fl2va") if kind in dit.path.name.lower()), None)
    if recipe.task == REFERENCES and override == "fl2va":
        raise H3Error(f"variant is fl2va, but {recipe.source} is a Ref2VA model. Use auto or ref2va.")
    clues = {
        "from variant": override,
        "from its contract": "ref2va" if recipe.task == REFERENCES else None,
        "from its metadata": dit.metadata.get("partition", "").lower(),
        "from the folder": by_folder,
        "from its file name": by_name,
        "assumed": "fl2va",
    }
    return next((clue, reason) for reason, clue in clues.items() if clue in ("fl2va", "ref2va") and clue)


def _check_fit(components: dict[Part, Component]) -> None:
    transformer = components[Part.DIT]
    dit = cast(DiTConfig, transformer.config)
    for component in components.values():
        match component.config:
            case TextEncoderConfig(hidden=width):
                gives, takes = width, dit.text_dim
            case VideoVAEConfig(mean=mean):
                gives, takes = len(mean), dit.video_channels
            case AudioVAEConfig(mean=mean):
                gives, takes = len(mean), dit.audio_channels
            case _:
                continue
        if gives != takes:
            raise H3Error(
                f"The {component.part.title} {component.path} has {gives} channels, but the transformer "
                f"{transformer.path} takes {takes}. Use files that were published together."
            )
