"""The files of the text encoder and the two VAEs that Load H3's widgets stand for."""

from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.errors import H3Error
from ...h3_core.weights import folders
from ...h3_core.weights.comfy_folders import DEFAULT_FILES
from ...h3_core.weights.component import open_component
from ...h3_core.weights.safetensors_file import file_stamp
from .model_files import AUTO, choices, path_of

PARTS = (Part.TEXT_ENCODER, Part.VIDEO_VAE, Part.AUDIO_VAE)


def part_files(inputs: dict[str, Any]) -> dict[Part, str | None]:
    """Return the file for each part, given Load H3's inputs.

    None means that the model's folder has its own, or that `auto` found none.
    """
    own = own_parts(inputs)
    files = {}
    for part in PARTS:
        name = inputs.get(part.value, AUTO)
        if name == AUTO and part not in own:
            found = candidates(part)
            name = found[0] if len(found) == 1 else AUTO
        files[part] = path_of(part, name)
    return files


def own_parts(inputs: dict[str, Any]) -> set[Part]:
    """Return the networks that the chosen model brings with it."""
    model = str(path_of(Part.DIT, inputs["model"]))
    if model == demo.NAME:
        return set(Part)
    return set(folders.find(Path(model), inputs.get("variant", AUTO)).paths)


def is_default(part: Part, name: str) -> bool:
    """Return whether a name from a loader's list is that of the default file, in whichever subfolder."""
    return PureWindowsPath(name).name == Path(DEFAULT_FILES[part]).name  # a Windows path may use either slash


def named_after_h3(part: Part) -> list[str]:
    """List the files in this part's folder that have H3 in their names. The two VAEs share a folder."""
    return [name for name in choices(part) if "minimax_h3" in name.lower().replace("-", "_")]


def candidates(part: Part) -> list[str]:
    """List the names that `auto` could take: the default file, else every file of this part that is named after H3."""
    names = named_after_h3(part)
    for name in names:
        if is_default(part, name) and problem_with(part, str(path_of(part, name))) is None:
            return [name]
    return [name for name in names if problem_with(part, str(path_of(part, name))) is None]


def problem_with(part: Part, path: str) -> str | None:
    """Say why a file does not open as this part, or return None if it does."""
    return _problem_with(part, path, file_stamp(Path(path)))


@lru_cache(maxsize=32)  # every queued prompt asks, so a header is read again only when the file's stamp changes
def _problem_with(part: Part, path: str, stamp: object) -> str | None:
    try:
        open_component(part, Path(path))
    except H3Error as error:
        return str(error)
    return None
