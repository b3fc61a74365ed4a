"""Checking, before any sampling, what the rest of the running graph will need: its model files and its outputs."""

import secrets
from collections.abc import Iterator
from pathlib import Path

import comfy.model_management
import folder_paths
import torch
from comfy_execution.utils import get_executing_context

from ...h3_core.architecture import Part
from ...h3_core.engine.preflight import check_memory
from ...h3_core.errors import H3Error
from ...h3_core.geometry import ClipShape
from ...h3_core.weights.comfy_folders import DEFAULT_FILES
from .graph import Node, nodes_that_will_run
from .loader_files import VIDEO_DECODERS, swapped_vaes, vae_loader_problems
from .model_files import path_of
from .part_files import PARTS, candidates, is_default, named_after_h3, own_parts, part_files, problem_with

# The nodes that write to ComfyUI's output folder under their `filename_prefix`.
SAVERS = (
    *("SaveVideo", "SaveWEBM", "SaveAnimatedWEBP", "SaveAnimatedPNG", "SaveImage", "SaveImageAdvanced"),
    *("SaveAudio", "SaveAudioMP3", "SaveAudioOpus", "SaveAudioAdvanced", "H3PoolSaveLatents"),
)
# The nodes that take a whole clip at an input called neither `latent` nor `latent_image`. Others may cut it there.
LATENT_INPUTS = dict.fromkeys(VIDEO_DECODERS, "samples") | {"LTXVSeparateAVLatent": "av_latent"}
STILL_SOURCES = ("EmptyLatentImage", "H3PoolLoadLatents")  # the latent that these give may be a still's


def check_graph() -> None:
    """Raise one H3Error that lists everything that a node of the running graph will find missing."""
    nodes = nodes_that_will_run()
    problems = [*_file_problems(nodes), *vae_loader_problems(nodes), *swapped_vaes(nodes), *_output_problems(nodes)]
    if problems:
        raise H3Error("\n".join(problems))


def check_room_to_decode(shape: ClipShape, clips: int) -> None:
    """Raise if the running node's latent goes on to a decoder, and its frames will not fit in RAM."""
    context, memory = get_executing_context(), comfy.model_management
    # ComfyUI's flags can make its own decoders keep their frames on the card, or in half the room.
    as_usual = (memory.intermediate_device().type, memory.intermediate_dtype()) == ("cpu", torch.float32)
    decoders = ("H3PoolDecode", *(VIDEO_DECODERS if as_usual else ()))
    decoded = [source.id for node in nodes_that_will_run() if node.type in decoders for source in _latent_sources(node)]
    if context is not None and context.node_id in decoded:
        check_memory(ClipShape(shape.width, shape.height, shape.frames * clips))


def _latent_sources(node: Node) -> Iterator[Node]:
    """Yield the nodes through which a clip comes to this one, the nearest first."""
    while source := node.source(LATENT_INPUTS.get(node.type, "latent")) or node.source("latent_image"):
        yield source
        node = source


def _file_problems(nodes: list[Node]) -> Iterator[str]:
    for loader in nodes:
        if loader.type != "H3PoolLoad" or any(loader.is_linked(name) for name in ("model", "variant")):
            continue
        users: dict[Part, Node] = {}
        for node in nodes:
            if node.loader() == loader:
                users |= dict.fromkeys(_parts_needed(node), node)
        # A name that comes over a link is not known yet. Load H3 checks that file when it runs.
        widgets = {name: value for name, value in loader.inputs.items() if not loader.is_linked(name)}
        files, own = part_files(widgets), own_parts(widgets)
        for part in PARTS:
            if part not in users or loader.is_linked(part.value):
                continue
            if (file := files[part]) is not None:
                if problem := problem_with(part, file):
                    yield f"{loader.title}: {problem}"
            elif part not in own:
                yield f"{users[part].title} needs H3's {part.title}. {_remedy(part, loader)}"


def _remedy(part: Part, loader: Node) -> str:
    choose = f"Set {part.value} on {loader.title}, among its advanced settings,"
    if several := candidates(part):
        return f"{choose} to one of {', '.join(several)}."
    for name in named_after_h3(part):
        if is_default(part, name):
            return f"auto cannot take the default file. {problem_with(part, str(path_of(part, name)))}"
    return f"{choose} to its file, or download models/{DEFAULT_FILES[part]}, which auto takes."


def _parts_needed(node: Node) -> set[Part]:
    """Return the networks, besides the transformer, that a node is sure to use."""
    both_vaes = {Part.VIDEO_VAE, Part.AUDIO_VAE}
    match node.type:
        case "H3PoolTextEncode":
            return {Part.TEXT_ENCODER}.union(*map(_vaes_for_media, node.chain("conditions")))
        case "H3PoolEncode":
            return _vaes_for_media(node)
        case "H3PoolUpscale" | "H3PoolControl":
            return {Part.VIDEO_VAE}
        case "H3PoolDecode":
            return {Part.VIDEO_VAE} if _may_be_still(node) else both_vaes
        case "H3PoolFilm":
            return {Part.TEXT_ENCODER, *both_vaes}
    return set()


def _may_be_still(decode: Node) -> bool:
    """Return whether the latent that reaches a node may be a still's, which has no sound to decode."""
    return any(node.inputs.get("still") or node.type in STILL_SOURCES for node in _latent_sources(decode))


def _vaes_for_media(node: Node) -> set[Part]:
    """Return the VAEs that encode what is linked to a node. Whether a video has sound is not known yet."""
    vaes = {"image": Part.VIDEO_VAE, "video": Part.VIDEO_VAE, "audio": Part.AUDIO_VAE}
    return {vae for name, vae in vaes.items() if node.is_linked(name)}


def _output_problems(nodes: list[Node]) -> Iterator[str]:
    output = folder_paths.get_output_directory()
    for node in nodes:
        prefix = node.inputs.get("filename_prefix")
        # The folder of a prefix with the clip's size in it is not known yet.
        if node.type not in SAVERS or not isinstance(prefix, str) or "%width%" in prefix or "%height%" in prefix:
            continue
        try:
            folder, name, *_ = folder_paths.get_save_image_path(prefix, output)
            # On Windows, `tempfile` would go on trying other names in a folder that it may not write to.
            trial = Path(folder, f"{name}_{secrets.token_hex(4)}")
            try:
                trial.write_bytes(b"H3")
            finally:
                trial.unlink(missing_ok=True)
        except Exception as error:  # ComfyUI raises a bare Exception for a prefix that leaves its output folder
            yield f"{node.title} cannot write to {output}. Change its filename_prefix, or make room there. {error}"
