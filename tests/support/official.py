"""ComfyUI's own H3 templates, from the package that ships them."""

import json
from importlib.resources import files

import pytest

from h3_core.workflows.graph import read_graph
from h3_core.workflows.switch import switch_loaders

NAMES = (
    "video_minimax_h3_t2v",
    "video_minimax_h3_i2v",
    "video_minimax_h3_r2v",
    "video_minimax_h3_i2v_continuation",
    "video_minimax_h3_multiframe_reference",
    "video_minimax_h3_fun_controlnet_union",
    "video_fastvideo_fasth3_t2v",
    "video_fastvideo_fasth3_i2v",
    "video_fasth3_ominiref_r2v",
    "image_minimax_h3_t2i",
)
BROWSER_ONLY_WIDGETS = ("control_after_generate", "fixed", "upload")
RUNS = 0  # a node's mode when it is neither muted nor bypassed


def folder():
    return files(pytest.importorskip("comfyui_workflow_templates_json")) / "templates"


def ui(name):
    return json.loads((folder() / f"{name}.json").read_bytes())


def api(name):
    """The template in API form. These templates also save their widgets by name, so that takes no browser."""
    nodes = [node for node in read_graph(ui(name)).values() if node.type != "MarkdownNote"]
    nodes = {node.id: node for node in nodes if node.saved["mode"] == RUNS}
    graph = {}
    for node in nodes.values():
        widgets = node.saved.get("widgets_values_named", {})
        widgets = {name: value for name, value in widgets.items() if name not in BROWSER_ONLY_WIDGETS}
        links = {name: list(output) for name, output in node.links.items() if output.node in nodes}
        graph[node.id] = {"class_type": node.type, "inputs": widgets | node.values | links}
    return graph


def pooled(name):
    return switch_loaders(api(name)).workflow
