"""The text encoder or a VAE, opened without a transformer."""

from collections.abc import Mapping
from pathlib import Path

from ..architecture import Part
from ..errors import PathLike, as_path
from ..sampling.distillation import DistillSpec
from ..weights import folders
from ..weights.component import open_component
from ..weights.variants import FL2VA
from .audit import audit
from .checkpoint import Checkpoint


def open_parts(paths: Mapping[Part, PathLike], spare_tokenizer: Path | None = None) -> Checkpoint:
    """Check the networks' files from their headers. The result can encode and decode, but not sample.

    `spare_tokenizer` is used for a text encoder that has none beside it.
    """
    components = {part: open_component(part, as_path(part.value, path)) for part, path in paths.items()}
    for component in components.values():
        audit(component)
    tokenizer = None
    if encoder := components.get(Part.TEXT_ENCODER):
        tokenizer = folders.find_tokenizer(encoder.path, (), spare_tokenizer)
    return Checkpoint(components, tokenizer, FL2VA, DistillSpec("no transformer"))
