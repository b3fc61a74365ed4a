"""Fitting a queued graph to the demo model, so that any template runs once its `model` is set to `demo`.

A template names files for the real model. ComfyUI refuses a graph whose files are absent, before any node runs, and the
demo model could not use them if they were there.
"""

import logging
from pathlib import Path
from typing import Any

import folder_paths

from ...h3_core.architecture import PUBLISHED_DIT, Part
from ...h3_core.checkpoint import demo
from ...h3_core.weights.safetensors_file import read_header
from .graph import Node
from .model_files import AUTO, choices
from .part_files import PARTS, is_default
from .schema import tell

log = logging.getLogger("h3_pool")


def fit_to_demo(request: dict[str, Any]) -> dict[str, Any]:
    """Take the real model's files out of a request to /prompt, wherever they would go to the demo model."""
    graph = request.get("prompt", {})
    nodes = [Node(node_id, graph) for node_id in graph if "class_type" in graph[node_id]]  # ComfyUI reports the others
    # The drop-in loaders of the text encoder and the VAEs have no link to the transformer's.
    transformers = {node.inputs.get("unet_name") == demo.NAME for node in nodes if node.type == "H3PoolUNETLoader"}
    only_demo = transformers == {True}
    for node in nodes:
        match node.type:
            case "H3PoolLoad" if _is_demo(node):
                _use_demo_parts(node)
            case "H3PoolLora" if _leads_to_demo(node, "h3") and _is_for_real_model(node, "path", "loras"):
                _leave_out(node, node.inputs["path"], "h3")
            case "LoraLoaderModelOnly" | "LoraLoader" if _leads_to_demo(node, "model") and _is_for_real_model(
                node, "lora_name", "loras"
            ):
                _leave_out(node, node.inputs["lora_name"], "model", "clip")
            case "H3PoolControl" if _leads_to_demo(node, "h3") and _is_for_real_model(node, "file", "model_patches"):
                _replace(node, "file", demo.NAME)
            case "H3PoolCLIPLoader" if only_demo and isinstance(node.inputs.get("clip_name"), str):
                _replace(node, "clip_name", demo.NAME)
            case "H3PoolVAELoader" if only_demo and isinstance(name := node.inputs.get("vae_name"), str):
                part = Part.AUDIO_VAE if "audio" in name.lower() else Part.VIDEO_VAE
                if _demo_replaces(part, name):
                    _replace(node, "vae_name", "demo_audio" if part is Part.AUDIO_VAE else "demo_video")
    return request


def _is_demo(loader: Node) -> bool:
    widget = {"H3PoolLoad": "model", "H3PoolUNETLoader": "unet_name"}.get(loader.type)
    return widget is not None and loader.inputs.get(widget) == demo.NAME


def _leads_to_demo(node: Node, socket: str) -> bool:
    chain = node.chain(socket)
    return any(map(_is_demo, [*chain, *(chain[-1].chain("h3") if chain else ())]))  # also through Use H3 as MODEL


def _demo_replaces(part: Part, name: str) -> bool:
    """A real VAE does fit the demo, so one that the user has picked by hand stays."""
    return part is Part.TEXT_ENCODER or is_default(part, name) or name not in choices(part)


def _use_demo_parts(loader: Node) -> None:
    replaced = []
    for part in PARTS:
        name = loader.inputs.get(part.value, AUTO)
        if isinstance(name, str) and name != AUTO and _demo_replaces(part, name):
            loader.inputs[part.value] = AUTO
            replaced.append(part.title)
    if replaced:
        _say(loader, f"The demo uses its own {', '.join(replaced)}.")


def _is_for_real_model(node: Node, widget: str, folder: str) -> bool:
    """Return whether a widget names a file that is absent, or whose tensors have the real transformer's width."""
    name = node.inputs.get(widget)
    if not isinstance(name, str) or name == demo.NAME:
        return False
    if name not in folder_paths.get_filename_list(folder):
        return True
    header = read_header(Path(folder_paths.get_full_path_or_raise(folder, name)))
    return any(PUBLISHED_DIT.hidden in tensor.shape for tensor in header.tensors.values())


def _replace(node: Node, widget: str, name: str) -> None:
    if node.inputs[widget] != name:
        _say(node, f"{name} takes the place of {node.inputs[widget]}, because the model is the demo.")
        node.inputs[widget] = name


def _leave_out(node: Node, file: str, *sockets: str) -> None:
    """Link whatever takes this node's outputs to the nodes before it. `sockets` has the input for each output."""
    _say(node, f"{file} is left out, because the model is the demo.")
    for other in node.graph.values():
        for name, value in other.get("inputs", {}).items():
            for output, socket in enumerate(sockets):
                if value == [node.id, output] and socket in node.inputs:
                    other["inputs"][name] = node.inputs[socket]


def _say(node: Node, text: str) -> None:
    log.info("%s: %s", node.title, text)
    tell(node.id, text)
