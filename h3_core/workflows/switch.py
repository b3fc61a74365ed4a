"""Switching a workflow's H3 loaders to the pool's and back, for the command line and the canvas alike."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from .graph import Graph, Json, Node, read_graph
from .recognise import ANYTHING, H3_FILE, H3_IMAGE_NODE, feeding, upstream, wired_to_h3


@dataclass(frozen=True)
class Loader:
    """One of ComfyUI's loaders and the pool's twin, which takes the same inputs and then some of its own."""

    stock: str
    pooled: str
    inputs: tuple[str, ...]  # the stock loader's, in order; the first names the file


LOADERS = (
    Loader("UNETLoader", "H3PoolUNETLoader", ("unet_name", "weight_dtype")),
    Loader("CLIPLoader", "H3PoolCLIPLoader", ("clip_name", "type", "device")),
    Loader("VAELoader", "H3PoolVAELoader", ("vae_name",)),
)
BY_TYPE = {name: loader for loader in LOADERS for name in (loader.stock, loader.pooled)}
H3_CLIP_TYPE = "minimax"

OTHER_LOADER = re.compile(r"(unet|diffusion_?model|clip|vae).*loader", re.IGNORECASE)  # such as UnetLoaderGGUF
H3_IMAGE_FILE = re.compile(r"h3.?image(?!.?to.?video)", re.IGNORECASE)
THIRD_PARTY_VAE = re.compile(r"(?<![a-z])(taeh3|tae|sol|light(vae)?)(?![a-z])", re.IGNORECASE)
# The demo, a whole folder, a GGUF file, or an all-in-one checkpoint.
POOL_ONLY_CHOICE = re.compile(r"demo(_video|_audio)?|.*/|.*\.gguf|checkpoints/.*", re.IGNORECASE)
UNTOUCHED = ("auto", "off", "", 0, None)  # the values of the pool's settings that change nothing


@dataclass(frozen=True)
class Entry:
    """What became of one loader."""

    node: str
    type: str  # after the switch
    file: str
    remark: str = ""  # why it was left, or what it lost


@dataclass(frozen=True)
class Switched:
    """The new workflow, with the loaders that were switched and the H3 loaders that could not be."""

    workflow: Json
    switched: list[Entry]
    left: list[Entry]
    already: int  # the number of H3 loaders that were as wanted from the start


def switch_loaders(workflow: Any, back: bool = False) -> Switched:
    """Return a copy of a workflow whose H3 loaders are the pool's, or with `back` ComfyUI's own."""
    workflow = copy.deepcopy(workflow)
    graph = read_graph(workflow)
    files = {node.id: _file_of(graph, node) for node in graph.values() if node.type in BY_TYPE}
    named = {node_id for node_id, file in files.items() if H3_FILE.search(file)}
    h3_ids = wired_to_h3(graph, named)
    loaders = [graph[node_id] for node_id in files if node_id in h3_ids]
    candidates = [node for node in loaders if (node.type == BY_TYPE[node.type].pooled) == back]

    find_obstacle = _obstacle_to_stock if back else _obstacle_to_pool
    obstacles = {node.id: find_obstacle(graph, node, files[node.id]) for node in candidates}
    switchable = {node_id for node_id, obstacle in obstacles.items() if obstacle is None}
    switched, left = [], [] if back else _other_packs_loaders(graph)
    for node in candidates:
        obstacle = obstacles[node.id] or _obstacle_in_subgraph(graph, node, switchable)
        if obstacle:
            left.append(Entry(node.id, node.type, files[node.id], obstacle))
            continue
        loader = BY_TYPE[node.type]
        new_type = loader.stock if back else loader.pooled
        node.saved["class_type" if "class_type" in node.saved else "type"] = new_type
        remark = _drop_pool_settings(node.saved, loader) if back else ""
        switched.append(Entry(node.id, new_type, files[node.id], remark))
    return Switched(workflow, switched, left, already=len(loaders) - len(candidates))


def _setting(graph: Graph, node: Node, name: str) -> str:
    """Return the text in one of a loader's stock inputs. It is empty if another node computes it."""
    if name not in node.links:
        value = node.widget(name, BY_TYPE[node.type].inputs.index(name))
    elif feeder := graph.get(node.links[name].node):
        origin = [feeder, *upstream(graph, feeder, ANYTHING)][-1]
        value = origin.widget("value", 0) if origin.type.startswith("Primitive") else None
    else:
        value = None
    return value if isinstance(value, str) else ""


def _file_of(graph: Graph, node: Node) -> str:
    return _setting(graph, node, BY_TYPE[node.type].inputs[0])


def _obstacle_to_pool(graph: Graph, node: Node, file: str) -> str | None:
    image_nodes = [other for other in graph.values() if H3_IMAGE_NODE.match(other.type)]
    file_name = file.replace("\\", "/").rpartition("/")[2]
    if H3_IMAGE_FILE.search(file) or node.id in feeding(graph, image_nodes):
        return "H3-Image is a separate model, which the pool does not run."
    if node.type == "VAELoader" and THIRD_PARTY_VAE.search(file_name):
        return "The pool runs only H3's own VAEs, and this is a third party's."
    if node.type == "CLIPLoader" and _setting(graph, node, "type") not in (H3_CLIP_TYPE, ""):
        return f"Its type is not {H3_CLIP_TYPE}."
    return None


def _obstacle_to_stock(graph: Graph, node: Node, file: str) -> str | None:
    if POOL_ONLY_CHOICE.fullmatch(file):
        return "ComfyUI's own loader does not offer this choice. Choose a safetensors file that it lists first."
    slots = node.saved.get("inputs") or ()
    connected = [*node.links] if isinstance(slots, dict) else [slot["name"] for slot in slots if slot.get("link")]
    if settings := [name for name in connected if name not in BY_TYPE[node.type].inputs]:
        return f"ComfyUI's own loader has no input {settings[0]}. Disconnect that first."
    return None


def _obstacle_in_subgraph(graph: Graph, node: Node, switchable: set[str]) -> str | None:
    """All the uses of a subgraph share its loaders, so one switches only if it may in every use."""
    for other in graph.values():
        if other.saved is node.saved and other.id not in switchable:
            return f"It is the same node of a subgraph as {other.id}, which must stay. Unpack one of the two first."
    return None


def _other_packs_loaders(graph: Graph) -> list[Entry]:
    entries = []
    for node in graph.values():
        if node.type not in BY_TYPE and OTHER_LOADER.search(node.type):
            values = [*node.values.values(), node.widget("", 0)]
            files = [value for value in values if isinstance(value, str) and H3_FILE.search(value)]
            if files:
                remark = "Only ComfyUI's own loaders are switched. Replace this one with the pool's by hand."
                entries.append(Entry(node.id, node.type, files[0], remark))
    return entries


def _drop_pool_settings(saved: Json, loader: Loader) -> str:
    """Remove the inputs that the stock loader lacks, and return a remark about any that were set."""
    dropped: Json = {}
    for key in ("inputs", "widgets_values_named"):
        if isinstance(saved.get(key), dict):
            dropped |= {name: saved[key].pop(name) for name in list(saved[key]) if name not in loader.inputs}
    if isinstance(saved.get("inputs"), list):
        saved["inputs"] = [slot for slot in saved["inputs"] if slot["name"] in loader.inputs]
    lost = [f"{name}={value}" for name, value in dropped.items() if value not in UNTOUCHED]
    if isinstance(saved.get("widgets_values"), list):
        unnamed = saved["widgets_values"][len(loader.inputs) :]
        del saved["widgets_values"][len(loader.inputs) :]
        lost = lost or [str(value) for value in unnamed if value not in UNTOUCHED]
    return f"It lost the pool's settings: {'; '.join(lost)}." if lost else ""
