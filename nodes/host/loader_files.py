"""The files behind the names on the drop-in loaders' lists."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.errors import H3Error
from ...h3_core.weights.key_maps import networks_in
from ...h3_core.weights.safetensors_file import read_tensors
from .graph import Node
from .model_files import AUTO, choices, path_of, stamps
from .part_files import problem_with

DEMO_VAES = {"demo_video": Part.VIDEO_VAE, "demo_audio": Part.AUDIO_VAE}


def file_names(part: Part) -> list[str]:
    return [name for name in choices(part) if name != AUTO]


def file_path(part: Part, name: str) -> str:
    """Return the path for a name on a loader's list, or the demo's name for one of the demo's networks."""
    return demo.NAME if name == demo.NAME or name in DEMO_VAES else str(path_of(part, name))


def fingerprint(part: Part, name: str | None) -> object:
    """Make ComfyUI load again when the file has been replaced. A name that comes over a link is None here."""
    try:
        return None if name is None else stamps(file_path(part, name))
    except H3Error:
        return None  # running the node reports it


def vae_file(name: str) -> tuple[Part, str]:
    """Return which VAE a name stands for, and its path. A file with neither counts as the video VAE."""
    path = file_path(Part.VIDEO_VAE, name)  # the two VAEs share a folder
    if name in DEMO_VAES:
        return DEMO_VAES[name], path
    networks = networks_in(read_tensors(Path(path)).tensors)
    is_audio = Part.AUDIO_VAE in networks and Part.VIDEO_VAE not in networks
    return Part.AUDIO_VAE if is_audio else Part.VIDEO_VAE, path


def vae_loader_problems(nodes: Iterable[Node]) -> Iterator[str]:
    """Say what is wrong with each VAE loader's file. ComfyUI may not run a decoder's loader until after sampling."""
    for loader in nodes:
        name = loader.inputs.get("vae_name")
        if loader.type != "H3PoolVAELoader" or not isinstance(name, str) or name in DEMO_VAES:
            continue
        try:
            problem = problem_with(*vae_file(name))
        except H3Error as error:
            problem = str(error)
        if problem:
            yield f"{loader.title}: {problem}"
