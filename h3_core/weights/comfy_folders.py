"""Finding a set of single files in a folder laid out like ComfyUI's `models`."""

from collections.abc import Collection
from pathlib import Path

from ..architecture import Part
from ..errors import H3Error
from .key_maps import recognise
from .safetensors_file import read_header

# What ComfyUI's own templates use, as Comfy-Org publishes it.
DEFAULT_FILES = {
    Part.DIT: "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    Part.TEXT_ENCODER: "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    Part.VIDEO_VAE: "vae/minimax_h3_video_vae_int8_convrot.safetensors",
    Part.AUDIO_VAE: "vae/minimax_h3_audio_vae_fp32.safetensors",
}


def subfolder(part: Part) -> str:
    return DEFAULT_FILES[part].partition("/")[0]


def is_models_folder(folder: Path) -> bool:
    return (folder / subfolder(Part.DIT)).is_dir()


def find_set(models: Path, variant: str, given: Collection[Part]) -> dict[Part, Path]:
    """For each part that is not `given`: the default file, else the only one whose header is that part's."""
    wanted, other = ("ref2va", "fl2va") if variant == "ref2va" else ("fl2va", "ref2va")
    paths = {}
    for part in (part for part in Part if part not in given):
        default, folder = models / DEFAULT_FILES[part].replace("fl2va", wanted), models / subfolder(part)
        files = (file for file in sorted(folder.rglob("*.safetensors")) if other not in file.name.lower())
        found = [default] if default.exists() else [file for file in files if _holds(file, part)]
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise H3Error(f"{folder} has several of H3's {part.title} ({names}). Set {part.value} to the one you mean.")
        if found:
            paths[part] = found[0]
        elif part is Part.DIT:
            raise H3Error(f"{folder} has no {wanted} transformer of H3's. Run `h3-pool download --models {models}`.")
    return paths


def _holds(file: Path, part: Part) -> bool:
    try:
        naming = recognise(read_header(file).tensors)
    except H3Error:
        if "minimax_h3" in file.name.lower():
            raise
        return False  # some other model's broken file is not our business
    return naming is not None and naming.part is part
