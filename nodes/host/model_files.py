"""What ComfyUI's model folders offer. A name from a workflow counts only if it is on these lists."""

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

Stamp = tuple[str, tuple[int, int] | None]


def _listed(folder: str) -> list[str]:
    return [name for name in folder_paths.get_filename_list(folder) if name.lower().endswith(".safetensors")]


def _files(part: Part) -> list[str]:
    return _listed(subfolder(part))


def _model_folders() -> dict[str, str]:
    """Whole MiniMax-H3 folders, up to two levels down. Their names end in a slash."""
    found: dict[str, str] = {}
    for root in map(
        Path, folder_paths.get_folder_paths("diffusers") + folder_paths.get_folder_paths(subfolder(Part.DIT))
    ):
        for folder in sorted([*root.glob("*/"), *root.glob("*/*/")]):
            if is_release_folder(folder):
                found.setdefault(f"{folder.relative_to(root).as_posix()}/", str(folder))
    return found


def choices(part: Part) -> list[str]:
    return [*_model_folders(), *_files(part), demo.NAME] if part is Part.DIT else [AUTO, *_files(part)]


def path_of(part: Part, name: str) -> str | None:
    """None for `auto`."""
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
    """Change when a file is replaced, so that ComfyUI's cache does not keep what was made from the old one."""
    given = [Path(path) for path in paths if path is not None and path != demo.NAME]
    files = [file for path in given for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    return tuple((str(file), file_stamp(file)) for file in files if file.suffix.lower() in (".safetensors", ".json"))


def host_tokenizer() -> Path:
    """Qwen's vocabulary as ComfyUI ships it, for a single-file text encoder."""
    return Path(comfy.model_management.__file__).parent / "text_encoders" / "qwen25_tokenizer"
