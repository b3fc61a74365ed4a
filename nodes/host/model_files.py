"""The files in ComfyUI's model folders. A name from a workflow is accepted only if it is on these lists."""

import functools
from collections.abc import Callable
from pathlib import Path

import comfy.model_management
import folder_paths

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.errors import H3Error
from ...h3_core.weights.comfy_folders import subfolder
from ...h3_core.weights.files import SUFFIXES, is_main_file
from ...h3_core.weights.folders import is_release_folder
from ...h3_core.weights.gguf_text_encoder import vision_files_beside
from ...h3_core.weights.key_maps import networks_in
from ...h3_core.weights.safetensors_file import file_stamp, read_header

AUTO = "auto"
CHECKPOINTS = "checkpoints"

Stamp = tuple[str, tuple[int, int] | None]  # a path and its `file_stamp`


def _listed(folder: str) -> list[str]:
    return [name for name in folder_paths.get_filename_list(folder) if name.lower().endswith(".safetensors")]


def _gguf_files(folder: str) -> list[str]:
    """List a folder's GGUF files, which ComfyUI's own lists leave out."""
    searches = (folder_paths.recursive_search(root, [".git"]) for root in folder_paths.get_folder_paths(folder))
    return [name for names, _ in searches for name in names if name.lower().endswith(".gguf") and is_main_file(name)]


@functools.cache
def _parts_in(path: Path, stamp: object) -> tuple[Part, ...]:
    try:
        return tuple(networks_in(read_header(path).tensors))
    except H3Error:
        return ()  # a broken checkpoint of some other model must not keep the menus from being filled


def _files(part: Part) -> dict[str, tuple[str, str]]:
    """Return each file's folder and its name there, by the name that a loader offers.

    All-in-one checkpoints are among them if they hold this network of H3's.
    """
    folder = subfolder(part)
    files = {name: (folder, name) for name in sorted({*_listed(folder), *_gguf_files(folder)})}
    for name in _listed(CHECKPOINTS):
        path = folder_paths.get_full_path(CHECKPOINTS, name)
        if path is not None and part in _parts_in(Path(path), file_stamp(Path(path))):
            files.setdefault(f"{CHECKPOINTS}/{name}", (CHECKPOINTS, name))
    return files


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
    if place := _files(part).get(name):
        return str(folder_paths.get_full_path_or_raise(*place))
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
            files += vision_files_beside(path) if path.suffix.lower() == ".gguf" else []
    return tuple((str(file), file_stamp(file)) for file in files if file.suffix.lower() in (*SUFFIXES, ".json"))


def fingerprint(find: Callable[[str], str | None], name: str | None) -> object:
    """Return what makes ComfyUI run a node again when the file that `find` gives for a name has been replaced.

    A name that comes over a link is None here.
    """
    try:
        return None if name is None else stamps(find(name))
    except H3Error:
        return None  # running the node reports it


def host_tokenizer() -> Path:
    """Return the folder of Qwen's vocabulary that ComfyUI ships. A single-file text encoder comes without one."""
    return Path(comfy.model_management.__file__).parent / "text_encoders" / "qwen25_tokenizer"
