"""Files of latents in ComfyUI's output and input folders."""

from pathlib import Path
from typing import Any

import folder_paths

from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape
from ...h3_core.latents import Latents, LatentsFile
from . import convert
from .media import to_audio

SUFFIX = ".safetensors"
FOLDER = "latents"  # in ComfyUI's output folder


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
        audio = convert.soundtrack_of(latent, clip)
        soundtrack = None if audio is None else (audio["waveform"][0], int(audio["sample_rate"]))
        files.append(LatentsFile(clip.with_soundtrack(soundtrack), notes, {}))
    return files


def as_latent(latents: Latents) -> dict[str, Any]:
    ClipShape.of(latents)
    latent = convert.to_latent(latents)
    if latents.soundtrack is None:
        return latent
    waveform, rate = latents.soundtrack
    return convert.with_soundtrack(latent, to_audio(waveform[None], rate))
