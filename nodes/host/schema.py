"""What all the nodes share: their category and socket types, and a way to show text on a node."""

import re

from comfy_api.latest import io
from server import PromptServer

CATEGORY = "H3 Pool"
H3Socket = io.Custom("H3_POOL")
ConditionsSocket = io.Custom("H3_POOL_CONDITIONS")


def aliases(*words: str) -> list[str]:
    """Return the terms by which ComfyUI's search finds a node: the model's names, and these words for what it does."""
    return ["MiniMax", "MiniMax H3", "Hailuo", "multi GPU", *words, *(f"MiniMax {word}" for word in words)]


def h3_input() -> io.Input:
    return H3Socket.Input("h3", tooltip="From Load H3, or from a node that adds to it.")


def tell(node: str, text: str) -> None:
    """Show text on the node with this ID.

    The front end renders it as HTML and turns URLs into links, so characters that could start either are escaped.
    """
    escaped = re.sub(r"[&<>\[:]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)
    PromptServer.instance.send_progress_text(escaped, node)
