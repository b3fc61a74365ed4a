"""Files of latents in ComfyUI's output and input folders."""

from pathlib import Path
from typing import Any

import folder_paths

from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape
from ...h3_core.latents import LatentsFile
from . import convert
from .media import to_audio

SUFFIX = ".safetensors"
FOLDER = "latents"  # in ComfyUI's output folder
SOUNDTRACK = "soundtrack"  # the name of the tensor that holds a soundtrack's own samples
SOUNDTRACK_RATE = "soundtrack_rate"  # the key of their rate, in the file's metadata


def choices() -> dict[str, Path]:
    """Return the files that Load H3 Latents offers, by name. ComfyUI marks a name in its output folder as here."""
    inputs, outputs = Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory())
    saved = {name_of(path): path for path in sorted((outputs / FOLDER).rglob(f"*{SUFFIX}"))}
    return saved | {path.name: path for path in sorted(inputs.glob(f"*{SUFFIX}"))}


def name_of(saved: Path) -> str:
    return f"{saved.relative_to(folder_paths.get_output_directory()).as_posix()} [output]"


def path_of(name: str) -> Path:
    if (path := choices().get(name)) is None:
        raise H3Error(f"{name} is not in ComfyUI's input or output/{FOLDER} folder. Put it there and refresh.")
    return path


def as_files(latent: dict[str, Any], notes: dict[str, str]) -> list[LatentsFile]:
    """Return what the file for each clip of a LATENT holds."""
    files = []
    for clip in convert.clips_of(convert.from_latent(latent)):
        ClipShape.of(clip)
        if (audio := convert.soundtrack_of(latent, clip)) is None:
            files.append(LatentsFile(clip, notes, {}))
        else:
            rate = {SOUNDTRACK_RATE: str(audio["sample_rate"])}
            files.append(LatentsFile(clip, notes | rate, {SOUNDTRACK: audio["waveform"][0]}))
    return files


def as_latent(file: LatentsFile) -> dict[str, Any]:
    ClipShape.of(file.latents)
    latent = convert.to_latent(file.latents)
    if SOUNDTRACK not in file.extras:
        return latent
    return convert.with_soundtrack(latent, to_audio(file.extras[SOUNDTRACK][None], int(file.notes[SOUNDTRACK_RATE])))
