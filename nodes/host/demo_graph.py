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
    for node in [Node(node_id, graph) for node_id in graph]:
        if node.type == "H3PoolLoad" and _is_demo(node):
            _use_demo_parts(node)
        elif node.type == "H3PoolLora" and _is_demo(node.loader()) and _is_for_real_model(node, "path", "loras"):
            _say(node, f"{node.inputs['path']} is left out, because the model is the demo.")
            _bypass(node)
        elif (
            node.type == "H3PoolControl"
            and _is_demo(node.loader())
            and _is_for_real_model(node, "file", "model_patches")
        ):
            _say(node, "The demo uses its own ControlNet.")
            node.inputs["file"] = demo.NAME
    return request


def _is_demo(loader: Node | None) -> bool:
    return loader is not None and loader.inputs.get("model") == demo.NAME


def _use_demo_parts(loader: Node) -> None:
    replaced = []
    for part in PARTS:
        name = loader.inputs.get(part.value, AUTO)
        if name == AUTO or loader.is_linked(part.value):
            continue
        # A real VAE does fit the demo, so one that the user has picked by hand stays.
        if part is Part.TEXT_ENCODER or is_default(part, name) or name not in choices(part):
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


def _bypass(node: Node) -> None:
    """Link whatever takes this node's `h3` to the node before it."""
    for other in node.graph.values():
        for name, value in other["inputs"].items():
            if value == [node.id, 0]:
                other["inputs"][name] = node.inputs["h3"]


def _say(node: Node, text: str) -> None:
    log.info("%s: %s", node.title, text)
    tell(node.id, text)
