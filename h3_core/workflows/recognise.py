"""Telling which of a workflow's nodes belong to H3, from the names of their files and from their wiring.

A name is not enough, because people rename files and fine-tunes have names of their own. Nor is a text encoder's type:
MiniMax Music's is also `minimax`. The API form has no socket types, so the wiring is followed by the inputs' names.
"""

import re
from collections.abc import Iterator

from .graph import Graph, Node

H3_FILE = re.compile(r"(minimax|fast).?h3|(?<![a-z0-9])(mm)?h3(?![a-z0-9])", re.IGNORECASE)
H3_NODE = re.compile(r"(Empty)?MiniMaxH3|H3Pool")
H3_IMAGE_NODE = re.compile(r"(Empty)?MiniMaxH3Image(?!To|And)")  # MiniMax-H3-Image is a separate model

# The names of the inputs that carry each kind of value.
MODEL = re.compile(r"model\d?|guider")
CLIP = re.compile(r"clip")
VAE = re.compile(r"(\w+_)?vae")
CONDITIONING = re.compile(r"conditioning(_\w+)?|positive")
LATENT = re.compile(r"samples|(\w+_)?latent(_image)?")
ANYTHING = re.compile(r"|on_true|on_false|any_\d+|input\d*")  # those of reroutes and switches


def upstream(graph: Graph, node: Node, inputs: re.Pattern[str], stop_at_samplers: bool = False) -> list[Node]:
    """Return the nodes that one kind of value passes through on its way into `node`."""
    found: dict[str, Node] = {}
    waiting = [node]
    while waiting:
        for feeder in _feeders(graph, waiting.pop(), inputs):
            if feeder.id not in found:
                found[feeder.id] = feeder
                if not (stop_at_samplers and _takes_model(feeder)):
                    waiting.append(feeder)
    return list(found.values())


def _feeders(graph: Graph, node: Node, inputs: re.Pattern[str]) -> Iterator[Node]:
    for name, output in node.links.items():
        wanted = inputs.fullmatch(name) or ANYTHING.fullmatch(name) or node.type == "SetNode"
        if wanted and output.node in graph:
            yield graph[output.node]
    if node.type == "GetNode":  # KJNodes joins a Get to the Set of the same name without a link
        name = node.widget("Constant", 0)
        yield from (
            other for other in graph.values() if other.type == "SetNode" and other.widget("Constant", 0) == name
        )


def _takes_model(node: Node) -> bool:
    return any(MODEL.fullmatch(name) for name in node.links)


def feeding(graph: Graph, nodes: list[Node]) -> set[str]:
    """Return the IDs of everything that gives one of these nodes a model, a text encoder or a VAE."""
    return {feeder.id for node in nodes for kind in (MODEL, CLIP, VAE) for feeder in upstream(graph, node, kind)}


def wired_to_h3(graph: Graph, named: set[str]) -> set[str]:
    """Return the IDs of the nodes that work for H3. `named` has those of the loaders whose files' names say so."""
    h3_nodes = [node for node in graph.values() if H3_NODE.match(node.type)]
    found = named | {node.id for node in h3_nodes} | feeding(graph, h3_nodes)

    def reaches_h3(node: Node, inputs: re.Pattern[str]) -> bool:
        return any(feeder.id in found for feeder in upstream(graph, node, inputs, stop_at_samplers=True))

    def samples_h3(node: Node) -> bool:
        chain = [node, *upstream(graph, node, MODEL)]
        prompts = [prompt for link in chain for prompt in upstream(graph, link, CONDITIONING)]
        if any(prompt.id in found or reaches_h3(prompt, CLIP) for prompt in prompts):
            return True
        return any(link.id in found for link in chain)

    # A sampler whose model or prompt is H3's makes both of them H3's.
    samplers = [node for node in graph.values() if _takes_model(node) and any(map(LATENT.fullmatch, node.links))]
    samplers = [sampler for sampler in samplers if samples_h3(sampler)]
    users = list(samplers)
    for sampler in samplers:
        for link in (sampler, *upstream(graph, sampler, MODEL)):
            users += upstream(graph, link, CONDITIONING)
        sources = upstream(graph, sampler, LATENT, stop_at_samplers=True)
        users += [source for source in sources if not _takes_model(source)]
    found |= {sampler.id for sampler in samplers}

    # So is the VAE that decodes what such a sampler made.
    users += [node for node in graph.values() if not _takes_model(node) and reaches_h3(node, LATENT)]
    return found | feeding(graph, users)
