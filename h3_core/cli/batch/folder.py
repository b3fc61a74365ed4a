"""A batch's output folder: what each clip is called, and whether it is there already.

There is no list of finished jobs. A file appears only once it is whole, and its recipe says which clip it holds.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...engine.recipe import identity
from ...errors import H3Error, as_path
from ...media.formats import PNG
from ...media.output import Output
from ...media.tags import SAVED_AS, read_tag

SLUG_CHARACTERS = 40  # of up to 4 bytes each, which leaves a name well below the 255 that file systems take
SEED_FIELD = "{seed}"


@dataclass(frozen=True)
class Destination:
    """Where and how a line's clips are saved."""

    folder: Path
    name: str | None  # the line's own, in which {seed} stands for the seed
    suffix: str
    quality: str | None
    bit_depth: int | None

    def output(self, recipe: dict[str, Any]) -> Output:
        """Return the output of the clip with this recipe. Unless the line names it, no other clip has that name."""
        settings = recipe["settings"]
        if self.name is not None:
            return Output.of(self._named(self.name, settings["seed"]), self.quality, self.bit_depth)
        saved_as = Output.of(f"clip{self.suffix}", self.quality, self.bit_depth).settings
        digest = hashlib.sha256(f"{identity(recipe)} {saved_as}".encode()).hexdigest()[:8]
        slug = "-".join(re.findall(r"[^\W_]+", settings["prompt"].lower()))[:SLUG_CHARACTERS].rstrip("-")
        name = f"{slug or 'clip'}_seed{settings['seed']}_{digest}{self.suffix}"
        return Output.of(self.folder / name, self.quality, self.bit_depth)

    def _named(self, name: str, seed: int) -> Path:
        as_path("output", name)  # which refuses what is no path
        path = as_path("output", self.folder / name.replace(SEED_FIELD, str(seed)))
        if self.folder not in path.parents:
            raise H3Error(f"output is {name!r:.80}, which is outside the batch's folder. Give a name like cats.mp4.")
        return path if path.suffix else path.with_suffix(self.suffix)


def is_finished(output: Output, recipe: dict[str, Any]) -> bool:
    """Return whether the output holds this clip, or raise if it holds something else, which must not be overwritten."""
    frames = recipe["settings"]["frames"]
    first = output.first_file(frames)
    # A sequence's first frame is written last, so the others may be there without it.
    others = [output.sound_file, *map(output.frame_file, range(2, frames + 1))] if output.format is PNG else []
    if os.path.lexists(first):
        _require_same_clip(first, output, recipe)
        return True
    for file in filter(os.path.lexists, others):
        _require_same_clip(file, output, recipe)
    return False


def _require_same_clip(file: Path, output: Output, recipe: dict[str, Any]) -> None:
    found = read_tag(file)
    try:
        is_same = found is not None and identity(found) == identity(recipe)
    except (KeyError, TypeError, AttributeError):  # a recipe of another format
        is_same = False
    if not is_same or (found and file != output.sound_file and found.get(SAVED_AS) != output.settings):
        raise H3Error(f"{file} exists, and is not this clip at this quality. Move it, or give the job another output.")
