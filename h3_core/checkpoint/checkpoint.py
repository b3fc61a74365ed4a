"""The files that make up one H3, all checked from their headers before any worker starts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import cast

from ..architecture import AudioVAEConfig, DiTConfig, Part, TextEncoderConfig, VideoVAEConfig
from ..errors import H3Error, one_of
from ..errors import PathLike as PathLike
from ..errors import as_path as as_path
from ..sampling.distillation import REFERENCES, DistillSpec
from ..weights import folders
from ..weights.component import QKV_LAYOUTS, Component, open_component
from ..weights.variants import FL2VA, REF2VA, variant_from_name, variants_in_name
from .audit import audit
from .fasth3 import HEAD_LAYOUTS, read_recipe, recipe_notices

log = logging.getLogger("h3_pool")


@dataclass(frozen=True)
class Checkpoint:
    """The networks of one H3 on disk. Only the transformer is sure to be among them."""

    components: dict[Part, Component]
    tokenizer: Path | None
    variant: str  # FL2VA or REF2VA
    recipe: DistillSpec  # the sampling settings that the transformer was trained for
    # If the folder also has a Ref2VA transformer and the variant was left open, this opens the checkpoint with that.
    for_references: Callable[[], "Checkpoint"] | None = None
    notices: tuple[str, ...] = ()  # warnings about what had to be guessed, each saying what to set

    @property
    def dit(self) -> DiTConfig:
        return cast(DiTConfig, self.components[Part.DIT].config)

    def need(self, part: Part) -> Component:
        """Return a component, or raise an error that tells the user how to supply it."""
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
    """Find and check H3's networks, without loading their weights.

    The paths in `given` replace parts of the `model` folder, or supply them if `model` is a single file.
    `spare_tokenizer` is used if no other is given or found. `second_transformer` marks the call that
    `Checkpoint.for_references` makes.
    """
    one_of("qkv_layout", qkv_layout, QKV_LAYOUTS)
    one_of("head_layout", head_layout, HEAD_LAYOUTS)
    given_paths = {part: as_path(part.value, path) for part, path in given.items() if path is not None}
    model = as_path("model", model)
    contents = folders.find(model, one_of("variant", variant, folders.VARIANTS), given_paths)
    paths = contents.paths | given_paths
    components = {}
    for part, path in paths.items():
        components[part] = open_component(part, path, qkv_layout if part is Part.DIT else "auto")
        audit(components[part])
    _check_channels_match(components)

    tokenizer_folder = None
    if tokenizer is not None:
        tokenizer_folder = _given_tokenizer(tokenizer)
    elif Part.TEXT_ENCODER in paths:
        tokenizer_folder = folders.find_tokenizer(paths[Part.TEXT_ENCODER], contents.roots, spare_tokenizer)

    dit = components[Part.DIT]
    if second_transformer and cast(DiTConfig, dit.config).output_heads == 1:
        head_layout = "auto"  # it was given for the folder's first transformer, and this one has no PDD heads
    spec = read_recipe(dit, contents.shifts, head_layout)
    dit_variant, reason = _decide_variant(variant, dit, spec, contents.variant)
    log.info("H3 transformer %s: %s; %s (%s).", dit.path, dit.provenance, dit_variant, reason)
    for_references = None
    if variant == "auto" and dit_variant != REF2VA and folders.has_reference_transformer(model):
        arguments = model, given, tokenizer, REF2VA, qkv_layout, spare_tokenizer, head_layout
        for_references = cache(partial(open_checkpoint, *arguments, second_transformer=True))
    notices = [notice for component in components.values() for notice in component.notices]
    notices += _variant_notices(variant, dit, dit_variant) + recipe_notices(dit, spec, head_layout)
    for notice in notices:
        log.warning("%s", notice)
    return Checkpoint(components, tokenizer_folder, dit_variant, spec, for_references, tuple(notices))


def _given_tokenizer(tokenizer: PathLike) -> Path:
    folder = as_path("tokenizer", tokenizer)
    if not folders.is_tokenizer(folder):
        raise H3Error(
            f"{folder} has neither tokenizer.json nor vocab.json and merges.txt. Give MiniMax-H3's tokenizer folder."
        )
    return folder


def _decide_variant(override: str, dit: Component, spec: DistillSpec, by_folder: str | None) -> tuple[str, str]:
    """Return whether the transformer is FL2VA or Ref2VA, and for the log, which clue decided."""
    if spec.task == REFERENCES and override == FL2VA:
        raise H3Error(f"variant is fl2va, but {spec.source} is a Ref2VA model. Use auto or ref2va.")
    clues = {  # the strongest first
        "from variant": override,
        "from its contract": REF2VA if spec.task == REFERENCES else None,
        "from its metadata": dit.metadata.get("partition", "").lower(),
        "from the folder": by_folder,
        "from its file name": variant_from_name(dit.path.name),
    }
    for reason, clue in clues.items():
        if clue is not None and clue in (FL2VA, REF2VA):
            return clue, reason
    return FL2VA, "assumed"


def _variant_notices(override: str, dit: Component, variant: str) -> list[str]:
    """Warn if the file's name says the other variant. A merge keeps the metadata of only one of its sources."""
    named = variants_in_name(dit.path.name)
    if override != "auto" or not named or variant in named:
        return []
    return [
        f"{dit.path.name} is named as {named[0]}, but its metadata says {variant}, which is used. If the name is "
        f"right, set variant to {named[0]}."
    ]


def _check_channels_match(components: dict[Part, Component]) -> None:
    """Raise unless the text encoder and the VAEs produce as many channels as the transformer takes."""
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
