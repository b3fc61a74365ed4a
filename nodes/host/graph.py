"""Reading the graph that ComfyUI is running, or is about to queue, in its API form."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

import nodes as comfy_nodes  # ComfyUI's nodes.py, not this pack's folder of that name


@dataclass(frozen=True)
class Node:
    """One node of a graph. An input is a widget's value, or a link: [the source's ID, the index of its output]."""

    id: str
    graph: dict[str, Any]

    @property
    def type(self) -> str:
        return str(self.graph[self.id]["class_type"])

    @property
    def inputs(self) -> dict[str, Any]:
        inputs: dict[str, Any] = self.graph[self.id]["inputs"]
        return inputs

    @property
    def title(self) -> str:
        """The node as the canvas labels it, like "Save Video (#5)"."""
        names = comfy_nodes.NODE_DISPLAY_NAME_MAPPINGS
        title = self.graph[self.id].get("_meta", {}).get("title") or names.get(self.type, self.type)
        return f"{title} (#{self.id})"

    def is_linked(self, name: str) -> bool:
        return bool(is_link(self.inputs.get(name)))

    def source(self, name: str) -> "Node | None":
        """Return the node that is linked to this input, if any is."""
        if self.is_linked(name) and self.inputs[name][0] in self.graph:
            return Node(self.inputs[name][0], self.graph)
        return None

    def chain(self, name: str) -> list["Node"]:
        """List the nodes that hand a value on to this one through inputs called `name`, the nearest first."""
        chain: dict[str, Node] = {}
        node = self.source(name)
        while node is not None and node.id not in chain:  # a graph that ComfyUI has not validated may have a cycle
            chain[node.id] = node
            node = node.source(name)
        return list(chain.values())

    def with_sources(self) -> dict[str, Any]:
        """Return the part of the graph that decides this node's result: each node's type and inputs, by its ID."""
        nodes = _with_ancestors([self], lambda node: filter(None, map(node.source, node.inputs)))
        return {node.id: {"class_type": node.type, "inputs": node.inputs} for node in nodes}

    def loader(self) -> "Node | None":
        """Return the Load H3 that this node's `h3` comes from, or None if it passes a node such as a switch."""
        chain = self.chain("h3")
        return chain[-1] if chain and chain[-1].type == "H3PoolLoad" else None


def nodes_that_will_run() -> list[Node]:
    """List the nodes that the running prompt is sure to need, whether they have run yet or not."""
    graph, outputs = _running_graph()
    return _with_ancestors((Node(output, graph) for output in sorted(outputs)), _certain_sources)


def running_node() -> Node | None:
    """Return the node that is calling, unless it is in no queued graph, like one that a loop has added."""
    context, (graph, _) = get_executing_context(), _running_graph()
    return Node(context.node_id, graph) if context and context.node_id in graph else None


def _running_graph() -> tuple[dict[str, Any], list[str]]:
    """Return the running prompt's graph, and the IDs of the outputs that it asks for."""
    context = get_executing_context()
    if context is None:
        return {}, []  # a script is using our MODEL, with no server
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    for _, prompt_id, graph, _, outputs, *_ in running:
        if prompt_id == context.prompt_id:
            return graph, outputs
    return {}, []  # another program runs the nodes, without ComfyUI's queue


def _with_ancestors(outputs: Iterable[Node], sources_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found: dict[str, Node] = {}
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node.id not in found:
            found[node.id] = node
            waiting += sources_of(node)
    return list(found.values())


def _certain_sources(node: Node) -> Iterator[Node]:
    """Yield the nodes linked to this one, except to its lazy inputs: a switch may never ask for those."""
    declared = comfy_nodes.NODE_CLASS_MAPPINGS[node.type].INPUT_TYPES()
    specs = declared.get("required", {}) | declared.get("optional", {})
    for name in node.inputs:
        is_lazy = any(isinstance(options, dict) and options.get("lazy") for options in specs.get(name, ()))
        if not is_lazy and (source := node.source(name)):
            yield source
