"""The files behind the names on the drop-in loaders' lists."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...h3_core.architecture import Part
from ...h3_core.checkpoint import demo
from ...h3_core.errors import H3Error
from ...h3_core.weights.key_maps import networks_in
from ...h3_core.weights.safetensors_file import read_tensors
from .graph import Node
from .model_files import AUTO, choices, path_of
from .part_files import named_after_h3, problem_with

DEMO_VAES = {"demo_video": Part.VIDEO_VAE, "demo_audio": Part.AUDIO_VAE}
# ComfyUI's own nodes.
VIDEO_DECODERS = ("VAEDecode", "VAEDecodeTiled")
AUDIO_DECODERS = ("VAEDecodeAudio", "VAEDecodeAudioTiled", "LTXVAudioVAEDecode")


def file_names(part: Part) -> list[str]:
    return [name for name in choices(part) if name != AUTO]


def file_path(part: Part, name: str) -> str:
    """Return the path for a name on a loader's list, or the demo's name for one of the demo's networks."""
    return demo.NAME if name == demo.NAME or name in DEMO_VAES else str(path_of(part, name))


def vae_file(name: str) -> tuple[Part, str]:
    """Return which VAE a name stands for, and its path. A file with neither counts as the video VAE."""
    part = Part.AUDIO_VAE if _vaes_in(name) == {Part.AUDIO_VAE} else Part.VIDEO_VAE
    return part, file_path(part, name)


def _vaes_in(name: str) -> set[Part]:
    if name in DEMO_VAES:
        return {DEMO_VAES[name]}
    path = Path(file_path(Part.VIDEO_VAE, name))  # the two VAEs share a folder
    return set(networks_in(read_tensors(path).tensors)) & set(DEMO_VAES.values())


def vae_loader_problems(nodes: Iterable[Node]) -> Iterator[str]:
    """Say what is wrong with each VAE loader's file. ComfyUI may not run a decoder's loader until after sampling."""
    for loader in nodes:
        name = _h3_vae_name(loader)
        if name is None or name in DEMO_VAES:
            continue
        try:
            part, path = vae_file(name)
            # Of a file on ComfyUI's loader we ask only that it is whole, since ComfyUI may know forms that we do not.
            problem = problem_with(part, path) if loader.type == "H3PoolVAELoader" else None
        except H3Error as error:
            problem = str(error)
        if problem:
            yield f"{loader.title}: {problem}"


def swapped_vaes(nodes: Iterable[Node]) -> Iterator[str]:
    """Name each of ComfyUI's decoders that is given H3's VAE for the other stream."""
    for decoder in nodes:
        if decoder.type not in (*VIDEO_DECODERS, *AUDIO_DECODERS):
            continue
        is_for_video = decoder.type in VIDEO_DECODERS
        wanted, other = (Part.VIDEO_VAE, Part.AUDIO_VAE) if is_for_video else (Part.AUDIO_VAE, Part.VIDEO_VAE)
        loader = decoder.source("vae") or decoder.source("audio_vae")
        name = _h3_vae_name(loader) if loader else None
        with suppress(H3Error):  # `vae_loader_problems` reports a file that cannot be read
            if name is not None and _vaes_in(name) == {other}:
                yield f"{decoder.title} is given {name}, which is H3's {other.title}. Connect the {wanted.title}."


def _h3_vae_name(loader: Node) -> str | None:
    """Return the name that a node loads as one of H3's VAEs. ComfyUI's loader may also load another model's."""
    name = loader.inputs.get("vae_name")
    if not isinstance(name, str):
        return None
    is_h3s = name.endswith(".safetensors") and name in named_after_h3(Part.VIDEO_VAE)
    return name if loader.type == "H3PoolVAELoader" or (loader.type == "VAELoader" and is_h3s) else None
