"""Finding a set of single files in a folder laid out like ComfyUI's `models`."""

import logging
from collections.abc import Collection
from pathlib import Path

from ..architecture import PUBLISHED_DIT, Part
from ..errors import H3Error
from .files import SUFFIXES, is_main_file, read_weights
from .gguf_text_encoder import language_model_width
from .key_maps import networks_in
from .safetensors_file import Stored
from .variants import FL2VA, REF2VA, variants_in_name

log = logging.getLogger("h3_pool")

# The files that ComfyUI's own templates use, under the names that Comfy-Org publishes them with.
DEFAULT_FILES = {
    Part.DIT: "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    Part.TEXT_ENCODER: "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    Part.VIDEO_VAE: "vae/minimax_h3_video_vae_int8_convrot.safetensors",
    Part.AUDIO_VAE: "vae/minimax_h3_audio_vae_fp32.safetensors",
}


def subfolder(part: Part) -> str:
    """Return the name of the folder in which ComfyUI keeps this kind of network."""
    return DEFAULT_FILES[part].partition("/")[0]


def is_models_folder(folder: Path) -> bool:
    return (folder / subfolder(Part.DIT)).is_dir()


def find_set(models: Path, variant: str, given: Collection[Part]) -> dict[Part, Path]:
    """Find a file for each part that is not `given`: the default file, else the only one that holds that network.

    A missing transformer is an error. Any other missing part is left out of the result.
    """
    wanted = REF2VA if variant == REF2VA else FL2VA
    paths = {}
    for part in Part:
        if part in given:
            continue
        folder = models / subfolder(part)
        candidates = _candidates(models, part, wanted)
        if len(candidates) > 1:
            names = ", ".join(file.name for file in candidates)
            raise H3Error(f"{folder} has several of H3's {part.title} ({names}). Set {part.value} to the one you mean.")
        if candidates:
            paths[part] = candidates[0]
        elif part is Part.DIT:
            raise H3Error(f"{folder} has no {wanted} transformer of H3's. Run `h3-pool download --models {models}`.")
    return paths


def _candidates(models: Path, part: Part, variant: str) -> list[Path]:
    """List the default file if it exists, else every file of this part that is not named after the other variant."""
    default = models / DEFAULT_FILES[part].replace(FL2VA, variant)
    if default.exists():
        return [default]
    other_variant = FL2VA if variant == REF2VA else REF2VA
    unreadable: list[H3Error] = []
    other_sizes: list[Path] = []
    for suffix in SUFFIXES:  # a GGUF file counts only where there is no safetensors file
        files = sorted((models / subfolder(part)).rglob(f"*{suffix}"))
        files = [file for file in files if other_variant not in variants_in_name(file.name) and is_main_file(file.name)]
        found = {file: tensors for file in files if part in networks_in(tensors := _tensors_of(file, unreadable))}
        if likely := [file for file, tensors in found.items() if not _is_smaller_qwen(tensors)]:
            return likely
        other_sizes = other_sizes or list(found)
    for problem in unreadable:  # one of them may be the file that the user means
        log.warning("H3's %s was not found, and one file had to be passed over: %s", part.title, problem)
    return other_sizes


def _tensors_of(file: Path, unreadable: list[H3Error]) -> dict[str, Stored]:
    """Return a file's tensors. If it cannot be read, add the reason to `unreadable`."""
    try:
        return read_weights(file).tensors
    except H3Error as error:
        if "minimax_h3" in file.name.lower().replace("-", "_"):
            raise
        unreadable.append(error)  # a broken file of some other model must not stop H3 from loading
        return {}


def _is_smaller_qwen(tensors: dict[str, Stored]) -> bool:
    """Return whether these are of a language model that is narrower than H3's. Other image models use such ones."""
    width = language_model_width(tensors)
    return width is not None and width < PUBLISHED_DIT.text_dim
