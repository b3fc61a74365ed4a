"""The files in ComfyUI's model folders. A name from a workflow is accepted only if it is on these lists."""

from pathlib import Path

import comfy.model_management
import folder_paths

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.errors import H3Error
from ...h3_core.weights.comfy_folders import subfolder
from ...h3_core.weights.folders import is_release_folder
from ...h3_core.weights.safetensors_file import file_stamp

AUTO = "auto"

Stamp = tuple[str, tuple[int, int] | None]  # a path and its `file_stamp`


def _listed(folder: str) -> list[str]:
    return [name for name in folder_paths.get_filename_list(folder) if name.lower().endswith(".safetensors")]


def _files(part: Part) -> list[str]:
    return _listed(subfolder(part))


def _model_folders() -> dict[str, str]:
    """Return the paths of whole MiniMax-H3 folders, up to two levels down, by names that end in a slash."""
    roots = folder_paths.get_folder_paths("diffusers") + folder_paths.get_folder_paths(subfolder(Part.DIT))
    paths: dict[str, str] = {}
    for root in map(Path, roots):
        for folder in sorted([*root.glob("*/"), *root.glob("*/*/")]):
            if is_release_folder(folder):
                paths.setdefault(f"{folder.relative_to(root).as_posix()}/", str(folder))
    return paths


def choices(part: Part) -> list[str]:
    """List the names that a loader offers for one of the networks."""
    return [*_model_folders(), *_files(part), demo.NAME] if part is Part.DIT else [AUTO, *_files(part)]


def path_of(part: Part, name: str) -> str | None:
    """Return the path for one of `choices(part)`. `auto` gives None, and the demo's name is returned as it is."""
    if name not in choices(part):
        raise H3Error(
            f"{name} is not in ComfyUI's models/{subfolder(part)}. Put it there and refresh, or choose another "
            f"{part.title}."
        )
    if name in _files(part):
        return str(folder_paths.get_full_path_or_raise(subfolder(part), name))
    return None if name == AUTO else _model_folders().get(name, name)


def lora_choices() -> list[str]:
    return _listed("loras")


def lora_path(name: str) -> str:
    if name not in lora_choices():
        raise H3Error(f"{name} is not in ComfyUI's models/loras. Put it there and refresh, or choose another LoRA.")
    return str(folder_paths.get_full_path_or_raise("loras", name))


def stamps(*paths: str | None) -> tuple[Stamp, ...]:
    """Fingerprint the files at these paths, so that ComfyUI's cache drops its results when one is replaced."""
    files: list[Path] = []
    for name in paths:
        if name is not None and name != demo.NAME:
            path = Path(name)
            files += sorted(path.rglob("*")) if path.is_dir() else [path]
    return tuple((str(file), file_stamp(file)) for file in files if file.suffix.lower() in (".safetensors", ".json"))


def host_tokenizer() -> Path:
    """Return the folder of Qwen's vocabulary that ComfyUI ships. A single-file text encoder comes without one."""
    return Path(comfy.model_management.__file__).parent / "text_encoders" / "qwen25_tokenizer"
