"""What the nodes' schemas share."""

import re

from comfy_api.latest import io
from server import PromptServer

CATEGORY = "H3 Pool"
H3Socket = io.Custom("H3_POOL")
ConditionsSocket = io.Custom("H3_POOL_CONDITIONS")


def h3_input() -> io.Input:
    return H3Socket.Input("h3", tooltip="From Load H3, or from a node that adds to it.")


def tell(node: str, text: str) -> None:
    """Show a line on a node. The front end takes it as HTML and makes links, so what could start either is escaped."""
    PromptServer.instance.send_progress_text(
        re.sub(r"[&<>\[:]|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", text), node
    )
