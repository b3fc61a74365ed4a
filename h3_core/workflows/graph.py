"""A saved workflow as one flat graph, whichever form it was saved in.

The API form is flat already. The UI form keeps each subgraph once, as a definition, and may use it many times. Here
every use has its own nodes, under the IDs that ComfyUI gives them in a run: "105:6" is node 6 inside node 105.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import H3Error

Json = dict[str, Any]

# Inside a subgraph, links to and from its edge carry these node IDs.
SUBGRAPH_INPUTS = "-10"
SUBGRAPH_OUTPUTS = "-20"

# The fields of a link, in the order in which the UI form may store them as a list.
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot")


class Output(NamedTuple):
    """One output of a node."""

    node: str
    slot: int


class Promoted(NamedTuple):
    """The value of a widget that a subgraph shows on its outside. It overrides the value saved inside."""

    value: Any


@dataclass(frozen=True)
class Node:
    """One node of the flat graph."""

    id: str
    type: str
    saved: Json  # its entry in the workflow, which all the uses of a subgraph share
    links: dict[str, Output] = field(default_factory=dict)  # by input name
    values: Json = field(default_factory=dict)  # by input name; in the UI form, only the promoted ones

    def widget(self, name: str, position: int) -> Any:
        """Return a widget's value, or None if it has none. The UI form saves widgets by position."""
        if name in self.values:
            return self.values[name]
        saved = self.saved.get("widgets_values")
        return saved[position] if isinstance(saved, list) and position < len(saved) else None


Graph = dict[str, Node]


def read_graph(workflow: Any) -> Graph:
    """Flatten a workflow in UI form or API form, or the body of a request to ComfyUI's `/prompt`."""
    if not isinstance(workflow, dict):
        raise _not_a_workflow()
    try:
        if isinstance(workflow.get("nodes"), list):
            return _read_ui_form(workflow)
        return _read_api_form(workflow)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise H3Error(
            f"The workflow is damaged ({type(error).__name__}: {error}). Open it in ComfyUI and save it again."
        ) from error


def _not_a_workflow() -> H3Error:
    return H3Error("This is not a ComfyUI workflow. Save one with Export or Export (API) in ComfyUI's File menu.")


def _read_api_form(workflow: Json) -> Graph:
    if isinstance(workflow.get("prompt"), dict) and "class_type" not in workflow["prompt"]:
        workflow = workflow["prompt"]
    graph = {}
    for node_id, saved in workflow.items():
        if not isinstance(saved, dict) or "class_type" not in saved:
            continue
        node = graph[node_id] = Node(node_id, str(saved["class_type"]), saved)
        for name, value in saved["inputs"].items():
            if isinstance(value, list) and len(value) == 2:
                node.links[name] = Output(str(value[0]), value[1])
            else:
                node.values[name] = value
    if not graph:
        raise _not_a_workflow()
    return graph


def _read_ui_form(workflow: Json) -> Graph:
    return _Scope(workflow, _definitions(workflow)).flatten()


def _definitions(body: Json) -> dict[str, Json]:
    """Return the subgraphs defined at any depth, by ID, which is the type of a node that uses one."""
    found: dict[str, Json] = {}
    for subgraph in (body.get("definitions") or {}).get("subgraphs") or ():
        found |= {subgraph["id"]: subgraph} | _definitions(subgraph)
    return found


def _id_text(node_id: str | float) -> str:
    """Spell a node's ID as the browser does, for which 6, 6.0 and "6" are the same node."""
    return str(node_id).removesuffix(".0")


class _Link(NamedTuple):
    origin: str
    origin_slot: int
    target: str
    target_slot: int


def _read_links(body: Json) -> dict[Any, _Link]:
    links = {}
    for saved in filter(None, body.get("links") or ()):
        fields = saved if isinstance(saved, list) else [saved[name] for name in LINK_FIELDS]
        links[fields[0]] = _Link(_id_text(fields[1]), int(fields[2]), _id_text(fields[3]), int(fields[4]))
    return links


class _Scope:
    """The top level of a workflow in UI form, or one use of a subgraph, which `host` stands for in `outer`."""

    def __init__(
        self, body: Json, definitions: dict[str, Json], outer: "_Scope | None" = None, host: Json | None = None
    ) -> None:
        self.body = body
        self.outer = outer
        self.host = host or {}
        self.prefix: str = f"{outer.prefix}{_id_text(self.host['id'])}:" if outer else ""
        self.enclosing: list[str] = [*outer.enclosing, body["id"]] if outer else []
        self.nodes = {_id_text(saved["id"]): saved for saved in body["nodes"]}
        self.links = _read_links(body)
        self.inner: dict[str, _Scope] = {}
        for node_id, saved in self.nodes.items():
            if saved["type"] in self.enclosing:
                raise H3Error(f"The subgraph of node {self.prefix}{node_id} contains itself. Remove that node.")
            if saved["type"] in definitions:
                self.inner[node_id] = _Scope(definitions[saved["type"]], definitions, self, saved)

    def flatten(self) -> Graph:
        graph: Graph = {}
        for node_id, saved in self.nodes.items():
            if node_id in self.inner:
                graph |= self.inner[node_id].flatten()
                continue
            node = Node(self.prefix + node_id, str(saved["type"]), saved)
            for slot in saved.get("inputs") or ():
                source = self._follow(slot.get("link"))
                if isinstance(source, Output):
                    node.links[str(slot["name"])] = source
                elif isinstance(source, Promoted):
                    node.values[str(slot["name"])] = source.value
            graph[node.id] = node
        return graph

    def _follow(self, link_id: int | None) -> Output | Promoted | None:
        """Follow a link backwards, across the edges of subgraphs, to what feeds it."""
        link = self.links.get(link_id)
        if link is None:
            return None
        origin, slot = link.origin, link.origin_slot
        if origin == SUBGRAPH_INPUTS:
            return self._from_outside(slot)
        if origin in self.inner:
            return self.inner[origin]._from_inside(slot)
        return Output(self.prefix + origin, slot)

    def _from_inside(self, slot: int) -> Output | Promoted | None:
        for link_id, link in self.links.items():
            if (link.target, link.target_slot) == (SUBGRAPH_OUTPUTS, slot):
                return self._follow(link_id)
        return None

    def _from_outside(self, slot: int) -> Output | Promoted | None:
        name = self.body["inputs"][slot]["name"]
        for host_slot in self.host.get("inputs") or ():
            if self.outer and host_slot["name"] == name and (source := self.outer._follow(host_slot.get("link"))):
                return source
        value = dict(zip(self._promoted_names(), self.host.get("widgets_values") or (), strict=False)).get(name)
        return None if value is None else Promoted(value)

    def _promoted_names(self) -> list[str | None]:
        """Name the values that the subgraph's node saves by position."""
        # Older front ends list them as [node, widget]. Node -1 is the subgraph's own input; other values stay inside.
        if proxies := (self.host.get("properties") or {}).get("proxyWidgets"):
            return [proxy[1] if str(proxy[0]) == "-1" else None for proxy in proxies]
        return [entry["name"] for slot, entry in enumerate(self.body["inputs"]) if self._feeds_widget(slot)]

    def _feeds_widget(self, slot: int) -> bool:
        """Tell whether one of the subgraph's inputs leads to a widget, and so is a widget on the outside too."""
        link_ids = {
            link_id
            for link_id, link in self.links.items()
            if (link.origin, link.origin_slot) == (SUBGRAPH_INPUTS, slot)
        }
        slots = (entry for saved in self.nodes.values() for entry in saved.get("inputs") or ())
        return any("widget" in entry and entry.get("link") in link_ids for entry in slots)
